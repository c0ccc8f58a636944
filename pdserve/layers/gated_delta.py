"""The gated delta net."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.ssm import Decay, GatedNorm
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class GatedDeltaNet(Sublayer):
    state_spec: StateSpec
    v_conv: ProjectedConv
    kq_conv: ProjectedConv  # and queries
    dt_beta_proj: PackedWeight  # and strengths
    decay: Decay
    gate_proj: PackedWeight
    norm: GatedNorm  # of each head
    out_proj: PackedWeight

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.state_spec, self.v_conv.state_spec, self.kq_conv.state_spec

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels = step.kernels
        inputs = (self.v_conv(step, x), self.kq_conv(step, x), kernels.linear(x, self.dt_beta_proj))
        read = kernels.ssm.gated_delta(*inputs, self.decay, step.cache(self.state_spec), step.batch)
        gated = kernels.ssm.gated_norm(read, kernels.linear(x, self.gate_proj), self.norm)
        return kernels.linear(gated, self.out_proj, residual=onto)
