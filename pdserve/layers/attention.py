"""Multi-head and grouped-query attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import QueryScale
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class Attention(Sublayer):
    """Causal self-attention for this rank's heads, in full, within a sliding window or within a chunk."""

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
    qk_norm_over_heads: bool = False  # each of `qk_norms` spans the heads of all ranks, as in MiniMax-M2
    value_norm: Norm | None = None  # of each value head
    query_scale: QueryScale | None = None
    chunked: bool = False  # the window starts at a multiple of its size, as in Llama 4
    kv_layer: int | None = None  # an earlier layer whose KV cache this one reads. `qkv_proj` then gives queries alone.

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (self.state_spec,) if self.kv_layer is None else ()

    @property
    def needs_all_rows(self) -> bool:
        return True

    @property
    def qkv_widths(self) -> list[int]:
        """How many of `qkv_proj`'s outputs are queries, keys and values."""
        q_width = self.o_proj.in_features
        kv_width = (self.qkv_proj.out_features - q_width) // 2
        return [q_width, kv_width, kv_width]

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        if self.kv_layer is None:
            kv_cache = written_cache = ctx.cache(self.state_spec)
        else:
            kv_cache = ctx.cache(self.state_spec, self.kv_layer)
            written_cache = kv_cache[:, :0]
        window = self.state_spec.window
        batch = ctx.batch.windowed if window else ctx.batch
        cos_sin = ctx.cos_sin(self.rope) if self.rope else None

        # The new keys and values go into the cache first, so attention reads old and new tokens alike from there.
        qkv = kernels.linear(x, self.qkv_proj)
        mean_squares = self._qk_mean_squares(ctx, qkv) if self.qk_norm_over_heads else None
        q = kernels.write_kv(
            qkv, written_cache, batch, cos_sin, self.qk_norms, self.value_norm, self.query_scale, mean_squares
        )
        gate = kernels.linear(x, self.gate_proj) if self.gate_proj else None
        attended = kernels.attention(
            q, kv_cache, batch, self.scale, window, self.sinks, self.softcap, gate, self.chunked
        )
        return kernels.linear(attended, self.o_proj, residual=residual)

    def _qk_mean_squares(self, ctx: ForwardContext, qkv: Tensor) -> Tensor:
        """Over the heads of all ranks. It is the mean of the ranks' means, since every head has as many copies."""
        tp_group = ctx.parallel.tp_group
        q_width, k_width, _ = self.qkv_widths
        share = ctx.kernels.qk_mean_squares(qkv, q_width, k_width, 1 / tp_group.size)
        return tp_group.all_reduce(ctx.kernels, share)
