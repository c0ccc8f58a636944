"""The input of a recurrence: a projection, and a short causal convolution of it."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Packed
from pdserve.kernels.recurrent import Filter
from pdserve.layers.decoder import Pass
from pdserve.state.layout import State


@dataclass(frozen=True)
class Convolution:
    tail: State
    projection: Packed
    taps: Filter

    def __call__(self, step: Pass, x: Tensor) -> Tensor:
        projected = step.kernels.linear(x, self.projection)
        return step.kernels.recurrent.convolve(projected, self.taps, step.kept(self.tail), step.batch)
