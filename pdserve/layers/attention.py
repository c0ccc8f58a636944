"""Attention over paged keys and values."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class Attention(Sublayer):
    state_spec: StateSpec
    qkv_proj: PackedWeight
    o_proj: PackedWeight
    scale: float
    rope: RotaryEmbedding | None = None
    qk_norms: tuple[Norm, Norm] | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    gate_proj: PackedWeight | None = None

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (self.state_spec,)

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, pages, window = step.kernels, step.cache(self.state_spec), self.state_spec.window
        batch = step.batch.windowed if window else step.batch
        rotation = step.cos_sin(self.rope) if self.rope else None
        q = kernels.write_kv(kernels.linear(x, self.qkv_proj), pages, batch, rotation, self.qk_norms)
        gate = kernels.linear(x, self.gate_proj) if self.gate_proj else None
        mixed = kernels.attention(q, pages, batch, self.scale, window, self.sinks, self.softcap, gate)
        return kernels.linear(mixed, self.o_proj, residual=onto)
