"""Attention over paged keys and values."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Norm, Packed
from pdserve.layers.decoder import Part, Pass
from pdserve.layers.rope import Rope
from pdserve.state.layout import State


@dataclass(frozen=True)
class Attention(Part):
    state: State
    qkv: Packed
    out: Packed
    scale: float
    rope: Rope | None = None
    head_norms: tuple[Norm, Norm] | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    gate: Packed | None = None

    @property
    def states(self) -> tuple[State, ...]:
        return (self.state,)

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, pages, window = step.kernels, step.kept(self.state), self.state.window
        batch = step.batch.windowed if window else step.batch
        rotation = step.rotation(self.rope) if self.rope else None
        q = kernels.write_kv(kernels.linear(x, self.qkv), pages, batch, rotation, self.head_norms)
        gate = kernels.linear(x, self.gate) if self.gate else None
        mixed = kernels.attention(q, pages, batch, self.scale, window, self.sinks, self.softcap, gate)
        return kernels.linear(mixed, self.out, residual=onto)
