"""Multi-head and grouped-query attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class Attention(Sublayer):
    """Causal self-attention for this rank's heads, in full or within a sliding window."""

    state_spec: StateSpec  # the layer's KV cache, and its window if it has one
    qkv_proj: PackedWeight
    o_proj: PackedWeight
    scale: float  # of the scores
    rope: RotaryEmbedding | None = None
    qk_norms: tuple[Norm, Norm] | None = None  # of each query head and each key head, before RoPE
    sinks: Tensor | None = None  # gpt-oss's attention sinks, one for each head
    softcap: float | None = None
    gate_proj: PackedWeight | None = None  # Qwen3-Next's sigmoid gate on the output
    kv_scales: tuple[float, float] | None = None  # the checkpoint's, until `fp8_cache.py` folds them into the weights

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (self.state_spec,)

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        kv_cache = ctx.cache(self.state_spec)
        window = self.state_spec.window
        batch = ctx.batch.windowed if window else ctx.batch
        cos_sin = ctx.cos_sin(self.rope) if self.rope else None

        # The new keys and values go into the cache first, so attention reads old and new tokens alike from there.
        qkv = kernels.linear(x, self.qkv_proj)
        q = kernels.write_kv(qkv, kv_cache, batch, cos_sin, self.qk_norms)
        gate = kernels.linear(x, self.gate_proj) if self.gate_proj else None
        attended = kernels.attention(q, kv_cache, batch, self.scale, window, self.sinks, self.softcap, gate)
        return kernels.linear(attended, self.o_proj, residual=residual)
