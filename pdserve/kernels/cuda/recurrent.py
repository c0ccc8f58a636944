"""The recurrent kernels in Triton."""

import torch
from torch import Tensor

from pdserve.kernels.cuda import convolve, gated_norm
from pdserve.kernels.cuda.recurrence import Recurrence, advance
from pdserve.kernels.cuda.scan import scan
from pdserve.kernels.cuda.target import Target
from pdserve.kernels.interface import Batch
from pdserve.kernels.recurrent import Decay, Filter, GatedNorm, RecurrentKernels


class TritonRecurrent(RecurrentKernels):
    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        self.target, self.dtype = target, dtype

    def convolve(self, x: Tensor, taps: Filter, tails: Tensor, batch: Batch) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        if len(x):
            convolve.convolve(self.target, x, taps, tails, batch, out)
        return out

    def mamba(
        self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, skip: Tensor, pages: Tensor, batch: Batch
    ) -> Tensor:
        return self._read(Recurrence(values, keys, steps, decay, skip, pages), batch)

    def delta(self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, pages: Tensor, batch: Batch) -> Tensor:
        return self._read(Recurrence(values, keys, steps, decay, None, pages), batch)

    def squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, groups: int) -> Tensor:
        out = x.new_empty(len(x), groups, dtype=torch.float32)
        if len(x):
            gated_norm.squares(self.target, x, gate, norm, group, out)
        return out

    def gate(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        if len(x):
            gated_norm.gate(self.target, x, gate, norm, squares, group, out)
        return out

    def _read(self, recurrence: Recurrence, batch: Batch) -> Tensor:
        """A sequence of one token goes the same way, and gives the same bits, whatever else is in the batch."""
        out = torch.empty_like(recurrence.values, dtype=self.dtype)
        rows, sequences = len(out), len(batch.states)
        if rows > sequences:
            scan(self.target, recurrence, batch, out)
        if rows == 1 or sequences > 1:
            advance(self.target, recurrence, batch, out)
        return out
