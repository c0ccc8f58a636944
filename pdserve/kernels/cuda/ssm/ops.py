"""The SSM kernels in Triton."""

import torch
from torch import Tensor

from pdserve.kernels.cuda.ssm import conv1d, gated_norm
from pdserve.kernels.cuda.ssm.decode import SSMInputs, decode_step
from pdserve.kernels.cuda.ssm.scan import chunked_scan
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm, SSMKernels


class TritonSSM(SSMKernels):
    may_have_prompts = True
    """False if each sequence of the coming step has one token and any drafts, so that the scan has nothing to do."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self.target = target
        self.dtype = dtype

    def causal_conv1d(self, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        if len(x):
            conv1d.causal_conv1d(self.target, x, conv, conv_state, batch, out)
        return out

    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        dt: Tensor,
        decay: DecayParams,
        skip: Tensor,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        return self._recur(SSMInputs(values, keys, dt, decay, skip, state), batch)

    def gated_delta(
        self, values: Tensor, keys: Tensor, dt: Tensor, decay: DecayParams, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return self._recur(SSMInputs(values, keys, dt, decay, None, state), batch)

    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, num_groups: int) -> Tensor:
        out = x.new_empty(len(x), num_groups, dtype=torch.float32)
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

    def _recur(self, inputs: SSMInputs, batch: ForwardBatch) -> Tensor:
        """Runs a recurrence. A decode takes the same kernel, and gives the same bits, in any batch and with drafts."""
        out = torch.empty_like(inputs.values, dtype=self.dtype)
        rows = len(out)
        if rows > len(batch.state_pages) and self.may_have_prompts:
            chunked_scan(self.target, inputs, batch, out)
        if rows:
            decode_step(self.target, inputs, batch, out)
        return out
