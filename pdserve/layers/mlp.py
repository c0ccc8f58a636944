"""A dense MLP."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer


@dataclass(frozen=True)
class MLP(Sublayer):
    up_proj: PackedWeight
    down_proj: PackedWeight

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        return step.kernels.linear(step.kernels.linear(x, self.up_proj), self.down_proj, residual=onto)
