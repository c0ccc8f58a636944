"""The gated delta net."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Packed
from pdserve.kernels.recurrent import Decay, GatedNorm
from pdserve.layers.convolution import Convolution
from pdserve.layers.decoder import Part, Pass
from pdserve.state.layout import State


@dataclass(frozen=True)
class DeltaNet(Part):
    state: State
    values: Convolution
    keys: Convolution  # and queries
    steps: Packed  # and strengths
    decay: Decay
    gate: Packed
    norm: GatedNorm  # of each head
    out: Packed

    @property
    def states(self) -> tuple[State, ...]:
        return self.state, self.values.tail, self.keys.tail

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels = step.kernels
        inputs = (self.values(step, x), self.keys(step, x), kernels.linear(x, self.steps))
        read = kernels.recurrent.delta(*inputs, self.decay, step.kept(self.state), step.batch)
        gated = kernels.recurrent.gate(read, kernels.linear(x, self.gate), self.norm)
        return kernels.linear(gated, self.out, residual=onto)
