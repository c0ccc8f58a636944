"""A model's step, recorded once at full capacity and replayed for every batch."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence, Sized

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.cpu.library import KernelLibrary, Program
from pdserve.kernels.interface import BatchLimits, ForwardBatch, ForwardFn, LayerDone, ReplayableForward


class RecordedForward(ReplayableForward):
    def __init__(self, library: KernelLibrary, forward: ForwardFn, limits: BatchLimits) -> None:
        self._forward = forward  # keeps alive the weights and the pool, whose addresses the program holds
        self.program = Program(library)
        # The three capacities and their multiples differ, so that a tensor's length tells which live count it follows.
        sequences, outputs = limits.max_seqs, limits.max_seqs + max(1, limits.max_prompt_logprob_rows)
        tokens = max(limits.max_tokens, outputs + 1)
        while math.gcd(tokens, outputs) > 1:
            tokens += 1
        self._tokens, self._sequences, self._outputs = ctypes.c_int64(), ctypes.c_int64(), ctypes.c_int64()
        self.counts = {tokens: self._tokens, sequences: self._sequences, outputs: self._outputs}
        sizes = [tokens, tokens, tokens, sequences + 1, sequences, sequences, limits.max_pages, outputs]
        sizes += [tokens, sequences, limits.max_pages, sequences, sequences, sequences]
        self.batch = ForwardBatch(*(torch.zeros(size, dtype=torch.int32) for size in sizes))
        self._inputs = [tensor.numpy() for tensor in self.batch]
        self._spare: dict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._pauses: list[tuple[int, int | Callable[[], None]]] = []  # for a finished layer, or a call
        self.logits = torch.empty(0)
        self._views: dict[
            int, Tensor
        ] = {}  # of its first rows. After a step, any call into torch finds the caches cold.

    def empty(self, rows: int, width: int) -> Tensor:
        """An activation buffer. Once the model lets go of it, later calls in the recording reuse it."""
        spare = self._spare[rows * width]
        memory = spare.pop() if spare else torch.empty(rows * width).numpy()
        loan = memory.reshape(rows, width)
        weakref.finalize(loan, spare.append, memory)
        return torch.from_numpy(loan)

    def mark(self, layer: int) -> None:
        self._pauses.append((len(self.program), layer))

    def outside(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        out, given, made = self.empty(rows, width), self.counts[len(x)], self.counts.setdefault(rows, ctypes.c_int64())
        source, target = _unowned(x), _unowned(out)

        def call() -> None:
            result = function(source[: given.value])
            target[: len(result)], made.value = result, len(result)

        self._pauses.append((len(self.program), call))
        return out

    def load(self, columns: Sequence[Sized]) -> ForwardBatch:
        for buffer, column in zip(self._inputs, columns, strict=True):
            if len(column):
                buffer[: len(column)] = column
        tokens, _, _, _, lengths, _, _, outputs, *_ = map(len, columns)
        self._tokens.value, self._sequences.value, self._outputs.value = tokens, lengths, outputs
        return self.batch

    def __call__(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor:
        if batch is not self.batch:
            self.load([tensor.numpy() for tensor in batch])
        start = 0
        for stop, pause in self._pauses:
            if callable(pause):
                self.program.run(start, start := stop)
                pause()
            elif layer_done is not None:
                self.program.run(start, start := stop)
                layer_done(pause)
        self.program.run(start, len(self.program))
        if (outputs := self._outputs.value) not in self._views:
            self._views[outputs] = self.logits[:outputs]
        return self._views[outputs]


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the recording keeps alive, without keeping the buffer from being reused."""
    if not tensor.numel():
        return torch.empty_like(tensor)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
