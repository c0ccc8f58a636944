"""The gated delta net, which is Qwen3-Next's linear attention."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.ssm import DecayParams, GatedNorm
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class GatedDeltaNet(Sublayer):
    """This rank's heads of a gated delta net. `kernels/ssm.py` defines the recurrence."""

    state_spec: StateSpec  # a matrix for each head
    v_conv: ProjectedConv
    kq_conv: ProjectedConv
    dt_beta_proj: PackedWeight
    decay: DecayParams
    gate_proj: PackedWeight
    norm: GatedNorm  # of each head
    out_proj: PackedWeight

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.state_spec, self.v_conv.state_spec, self.kq_conv.state_spec

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        values = self.v_conv(ctx, x)
        keys = self.kq_conv(ctx, x)
        dt_beta = kernels.linear(x, self.dt_beta_proj)
        y = kernels.ssm.gated_delta(values, keys, dt_beta, self.decay, ctx.cache(self.state_spec), ctx.batch)
        gate = kernels.linear(x, self.gate_proj)
        y = kernels.ssm.gated_norm(y, gate, self.norm)
        return kernels.linear(y, self.out_proj, residual=residual)
