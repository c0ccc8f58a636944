"""Mamba-2."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Packed
from pdserve.kernels.recurrent import Decay, GatedNorm
from pdserve.layers.convolution import Convolution
from pdserve.layers.decoder import Part, Pass
from pdserve.state.layout import State, heads_of


@dataclass(frozen=True)
class Mamba(Part):
    state: State
    values: Convolution  # x
    keys: Convolution  # B and C
    steps: Packed
    decay: Decay
    skip: Tensor
    gate: Packed
    norm: GatedNorm | None
    out: Packed

    @property
    def states(self) -> tuple[State, ...]:
        return self.state, self.values.tail, self.keys.tail

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, ranks, groups = step.kernels, step.place.tensor, self.keys.tail.heads
        inputs = (self.values(step, x), self.keys(step, x), kernels.linear(x, self.steps))
        read = kernels.recurrent.mamba(*inputs, self.decay, self.skip, step.kept(self.state), step.batch)
        gate, squares, group = kernels.linear(x, self.gate), None, heads_of(groups, ranks.rank, ranks.size).start
        if self.norm is not None and ranks.size > groups:
            squares = ranks.sum(kernels, kernels.recurrent.squares(read, gate, self.norm, group, groups))
        return kernels.linear(kernels.recurrent.gate(read, gate, self.norm, squares, group), self.out, residual=onto)
