"""The dense feed-forward sublayer."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.weights import PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer


@dataclass(frozen=True)
class MLP(Sublayer):
    """A column-parallel projection and a row-parallel one. The activation, and any gate, are fused into the first."""

    up_proj: PackedWeight
    down_proj: PackedWeight

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        activated = ctx.kernels.linear(x, self.up_proj)
        return ctx.kernels.linear(activated, self.down_proj, residual=residual)
