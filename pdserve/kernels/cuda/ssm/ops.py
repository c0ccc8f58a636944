"""The recurrent kernels in Triton."""

import torch
from torch import Tensor

from pdserve.kernels.cuda.ssm import conv1d, gated_norm
from pdserve.kernels.cuda.ssm.decode import SSMInputs, decode_step
from pdserve.kernels.cuda.ssm.scan import chunked_scan
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.interface import ForwardBatch
from pdserve.kernels.ssm import ConvWeight, Decay, GatedNorm, SSMKernels


class TritonSSM(SSMKernels):
    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self.target, self.dtype = target, dtype

    def causal_conv1d(self, x: Tensor, taps: ConvWeight, tails: Tensor, batch: ForwardBatch) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        if len(x):
            conv1d.causal_conv1d(self.target, x, taps, tails, batch, out)
        return out

    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        steps: Tensor,
        decay: Decay,
        skip: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        return self._read(SSMInputs(values, keys, steps, decay, skip, pages), batch)

    def gated_delta(
        self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, pages: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return self._read(SSMInputs(values, keys, steps, decay, None, pages), batch)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, groups: int) -> Tensor:
        out = x.new_empty(len(x), groups, dtype=torch.float32)
        if len(x):
            gated_norm.squares(self.target, x, gate, norm, group, out)
        return out

    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        if len(x):
            gated_norm.gate(self.target, x, gate, norm, squares, group, out)
        return out

    def _read(self, recurrence: SSMInputs, batch: ForwardBatch) -> Tensor:
        """A sequence of one token goes the same way, and gives the same bits, whatever else is in the batch."""
        out = torch.empty_like(recurrence.values, dtype=self.dtype)
        rows, sequences = len(out), len(batch.state_pages)
        if rows > sequences:
            chunked_scan(self.target, recurrence, batch, out)
        if rows == 1 or sequences > 1:
            decode_step(self.target, recurrence, batch, out)
        return out
