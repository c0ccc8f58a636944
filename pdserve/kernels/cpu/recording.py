"""A forward pass that is recorded once and replayed for every batch: the CPU's counterpart of a CUDA graph.

The pass is recorded on buffers of the largest size. Each kernel call reads its number of rows through a pointer, so a
replay only fills the inputs and sets three counts, and then computes no more rows than the batch has.
"""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.cpu.library import Argument, KernelLibrary, Program
from pdserve.kernels.forward_batch import ForwardBatch, column_lengths
from pdserve.kernels.interface import BatchLimits, ForwardFn, LayerDone, ReplayableForward


class RecordedForward(ReplayableForward):
    """The kernel calls of one forward pass, and the points between them at which a replay returns to Python."""

    def __init__(self, library: KernelLibrary, forward: ForwardFn, limits: BatchLimits) -> None:
        self._forward = forward  # keeps alive the weights and the pool, whose addresses the program holds
        self._program = Program(library)

        # The three capacities and their multiples are made to differ, so that a tensor's length tells whether it has
        # a row for each token, for each sequence or for each row of logits.
        max_seqs = limits.max_seqs
        max_logits = max_seqs + max(1, limits.max_prompt_logprob_rows + limits.max_draft_tokens)
        max_tokens = max(limits.max_tokens, max_logits + 1)
        while math.gcd(max_tokens, max_logits) > 1:
            max_tokens += 1
        self._num_tokens = ctypes.c_int64()
        self._num_seqs = ctypes.c_int64()
        self._num_logits = ctypes.c_int64()
        self._count_for_capacity = {
            max_tokens: self._num_tokens,
            max_seqs: self._num_seqs,
            max_logits: self._num_logits,
        }

        lengths = column_lengths(tokens=max_tokens, seqs=max_seqs, pages=limits.max_pages, logits=max_logits)
        self.batch = ForwardBatch(*(torch.zeros(length, dtype=torch.int32) for length in lengths))
        self._input_buffers = [tensor.numpy() for tensor in self.batch]
        self._free_buffers: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by their size
        # After so many calls, either a layer is done or a host call is due.
        self._pauses: list[tuple[int, int | Callable[[], None]]] = []
        self.logits = torch.empty(0)
        # Views of its first rows are kept, since after a step any call into torch finds the processor's caches cold.
        self._logits_views: dict[int, Tensor] = {}

    def empty(self, rows: int, width: int) -> Tensor:
        """An activation buffer. Once the model lets go of it, later calls in the recording reuse its memory."""
        free = self._free_buffers[rows * width]
        memory = free.pop() if free else torch.empty(rows * width).numpy()
        loan = memory.reshape(rows, width)
        weakref.finalize(loan, free.append, memory)
        return torch.from_numpy(loan)

    def add_call(self, kernel: str, capacity: int, *arguments: Argument) -> None:
        """Records a kernel call. On a replay, the batch's real count takes the place of `capacity`."""
        self._program.add(kernel, self._count_for_capacity[capacity], *arguments)

    def add_layer_done(self, layer: int) -> None:
        """Records that the calls so far complete this layer's state."""
        self._pauses.append((len(self._program), layer))

    def add_host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        """Records a `Kernels.host_call`. Its result's length becomes the count of the kernels that take that."""
        out = self.empty(rows, width)
        input_count = self._count_for_capacity[len(x)]
        output_count = self._count_for_capacity.setdefault(rows, ctypes.c_int64())
        source = _unowned(x)
        target = _unowned(out)

        def call() -> None:
            result = function(source[: input_count.value])
            target[: len(result)] = result
            output_count.value = len(result)

        self._pauses.append((len(self._program), call))
        return out

    def load(self, columns: ForwardBatch[Any]) -> ForwardBatch:
        for buffer, column in zip(self._input_buffers, columns, strict=True):
            if len(column):
                buffer[: len(column)] = column
        self._num_tokens.value = len(columns.input_ids)
        self._num_seqs.value = len(columns.seq_lens)
        self._num_logits.value = len(columns.logits_indices)
        return self.batch

    def __call__(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor:
        """Replays the pass. With one rank and no `layer_done`, that is a single call into C++."""
        if batch is not self.batch:
            self.load(ForwardBatch(*(tensor.numpy() for tensor in batch)))
        start = 0
        for stop, pause in self._pauses:
            if callable(pause):
                self._program.run(start, stop)
                start = stop
                pause()
            elif layer_done is not None:
                self._program.run(start, stop)
                start = stop
                layer_done(pause)
        self._program.run(start, len(self._program))

        num_logits = self._num_logits.value
        if num_logits not in self._logits_views:
            self._logits_views[num_logits] = self.logits[:num_logits]
        return self._logits_views[num_logits]


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the recording keeps alive, without keeping the buffer from being reused."""
    if not tensor.numel():
        return torch.empty_like(tensor)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
