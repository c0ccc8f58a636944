"""The Mamba-2 mixer."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.ssm import DecayParams, GatedNorm
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.conv import ProjectedConv
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.state.layout import StateSpec, heads_of_rank


@dataclass(frozen=True)
class Mamba2(Sublayer):
    """This rank's heads of a Mamba-2 mixer. `kernels/ssm.py` defines the recurrence."""

    state_spec: StateSpec  # the SSM state: a matrix for each head
    x_conv: ProjectedConv
    bc_conv: ProjectedConv
    dt_proj: PackedWeight
    decay: DecayParams
    skip: Tensor  # D
    gate_proj: PackedWeight
    norm: GatedNorm | None
    out_proj: PackedWeight

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.state_spec, self.x_conv.state_spec, self.bc_conv.state_spec

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        values = self.x_conv(ctx, x)
        keys = self.bc_conv(ctx, x)
        dt = kernels.linear(x, self.dt_proj)
        y = kernels.ssm.mamba(values, keys, dt, self.decay, self.skip, ctx.cache(self.state_spec), ctx.batch)
        y = self._gated_norm(ctx, y, kernels.linear(x, self.gate_proj))
        return kernels.linear(y, self.out_proj, residual=residual)

    def _gated_norm(self, ctx: ForwardContext, y: Tensor, gate: Tensor) -> Tensor:
        """Gates `y` and norms each group of heads. Ranks that split a group first add up their sums of squares."""
        kernels = ctx.kernels
        tp_group = ctx.parallel.tp_group
        num_groups = self.bc_conv.state_spec.heads
        group = heads_of_rank(num_groups, tp_group.rank, tp_group.size).start
        squares = None
        if self.norm is not None and tp_group.size > num_groups:
            local_squares = kernels.ssm.sum_squares(y, gate, self.norm, group, num_groups)
            squares = tp_group.all_reduce(kernels, local_squares)
        return kernels.ssm.gated_norm(y, gate, self.norm, squares, group)
