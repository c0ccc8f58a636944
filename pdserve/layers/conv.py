"""The input stage of Mamba-2 and the gated delta net: a projection, and then a short causal convolution."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.ssm import ConvWeight
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.decoder import ForwardContext
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class ProjectedConv:
    """SiLU(conv1d(in_proj(x))), which goes on from the inputs that earlier steps left in the conv state."""

    state_spec: StateSpec  # the conv state: a sequence's last few inputs
    in_proj: PackedWeight
    conv: ConvWeight

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        projected = ctx.kernels.linear(x, self.in_proj)
        return ctx.kernels.ssm.causal_conv1d(projected, self.conv, ctx.cache(self.state_spec), ctx.batch)
