"""Mamba-2."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.ssm import Decay, GatedNorm
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.state.layout import StateSpec, heads_of_rank


@dataclass(frozen=True)
class Mamba2(Sublayer):
    state_spec: StateSpec
    x_conv: ProjectedConv  # x
    bc_conv: ProjectedConv  # B and C
    dt_proj: PackedWeight
    decay: Decay
    skip: Tensor
    gate_proj: PackedWeight
    norm: GatedNorm | None
    out_proj: PackedWeight

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.state_spec, self.x_conv.state_spec, self.bc_conv.state_spec

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, ranks, groups = step.kernels, step.parallel.tp_group, self.bc_conv.state_spec.heads
        inputs = (self.x_conv(step, x), self.bc_conv(step, x), kernels.linear(x, self.dt_proj))
        read = kernels.ssm.mamba(*inputs, self.decay, self.skip, step.cache(self.state_spec), step.batch)
        gate, squares, group = (
            kernels.linear(x, self.gate_proj),
            None,
            heads_of_rank(groups, ranks.rank, ranks.size).start,
        )
        if self.norm is not None and ranks.size > groups:
            squares = ranks.all_reduce(kernels, kernels.ssm.sum_squares(read, gate, self.norm, group, groups))
        return kernels.linear(
            kernels.ssm.gated_norm(read, gate, self.norm, squares, group), self.out_proj, residual=onto
        )
