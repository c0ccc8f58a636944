"""The input of a recurrence: a projection, and a short causal convolution of it."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.ssm import ConvWeight
from pdserve.layers.decoder import ForwardContext
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class ProjectedConv:
    state_spec: StateSpec
    in_proj: PackedWeight
    conv: ConvWeight

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        projected = step.kernels.linear(x, self.in_proj)
        return step.kernels.ssm.causal_conv1d(projected, self.conv, step.cache(self.state_spec), step.batch)
