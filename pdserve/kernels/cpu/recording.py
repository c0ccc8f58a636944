"""A model's step, recorded once at full capacity and replayed for every batch."""

import ctypes
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.cpu.library import Library, Program
from pdserve.kernels.interface import Batch, Forward, LayerDone, Limits


class Recording:
    def __init__(self, library: Library, forward: Forward, limits: Limits) -> None:
        self._forward = forward  # keeps alive the weights and the pool, whose addresses the program holds
        self.program = Program(library)
        # The three capacities differ, so that a tensor's length tells which live count it follows.
        sequences, outputs, tokens = limits.sequences, limits.sequences + 1, max(limits.tokens, limits.sequences + 2)
        self._tokens, self._sequences, self._outputs = ctypes.c_int64(), ctypes.c_int64(), ctypes.c_int64()
        self.counts = {tokens: self._tokens, sequences: self._sequences, outputs: self._outputs}
        sizes = (tokens, tokens, tokens, sequences + 1, sequences, sequences, limits.pages, outputs)
        self.batch = Batch(*(torch.zeros(size, dtype=torch.int32) for size in sizes))
        self._inputs = [tensor.numpy() for tensor in self.batch]
        self._spare: dict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._layer_ends: list[tuple[int, int]] = []
        self.logits = torch.empty(0)

    def empty(self, rows: int, width: int) -> Tensor:
        """An activation buffer. Once the model lets go of it, later calls in the recording reuse it."""
        spare = self._spare[rows * width]
        memory = spare.pop() if spare else torch.empty(rows * width).numpy()
        loan = memory.reshape(rows, width)
        weakref.finalize(loan, spare.append, memory)
        return torch.from_numpy(loan)

    def mark(self, layer: int) -> None:
        self._layer_ends.append((layer, len(self.program)))

    def __call__(self, batch: Batch, layer_done: LayerDone | None) -> Tensor:
        values = [tensor.numpy() for tensor in batch]
        for buffer, value in zip(self._inputs, values, strict=True):
            buffer[: len(value)] = value
        self._tokens.value, self._sequences.value = batch.tokens.numel(), batch.lengths.numel()
        self._outputs.value = batch.outputs.numel()
        start = 0
        if layer_done is not None:
            for layer, stop in self._layer_ends:
                self.program.run(start, stop)
                layer_done(layer)
                start = stop
        self.program.run(start, len(self.program))
        return self.logits[: self._outputs.value]
