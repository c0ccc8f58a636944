"""A dense MLP."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Packed
from pdserve.layers.decoder import Part, Pass


@dataclass(frozen=True)
class Mlp(Part):
    up: Packed
    down: Packed

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        return step.kernels.linear(step.kernels.linear(x, self.up), self.down, residual=onto)
