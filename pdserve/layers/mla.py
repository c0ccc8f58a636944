"""DeepSeek's multi-head latent attention (MLA), and the indexer that makes it sparse."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class Indexer:
    """Chooses the `top_k` earlier tokens that each row attends to, from a small key cache of its own.

    Every tensor-parallel rank holds all of it and gives it the same input, and so chooses the same tokens.
    """

    state_spec: StateSpec
    q_proj: PackedWeight
    k_proj: PackedWeight
    k_norm: Norm
    weights_proj: PackedWeight
    interleaved: bool  # see `RopeSlice`
    top_k: int

    def __call__(self, ctx: ForwardContext, x: Tensor, q_input: Tensor, cos_sin: Tensor) -> Tensor:
        kernels = ctx.kernels
        key_cache = ctx.cache(self.state_spec)
        rope = RopeSlice(cos_sin, 0, self.interleaved)
        kernels.mla.write(kernels.linear(x, self.k_proj), key_cache, ctx.batch, self.k_norm, rope)
        q = kernels.linear(q_input, self.q_proj)
        head_weights = kernels.linear(x, self.weights_proj)
        return kernels.mla.select_tokens(q, head_weights, key_cache, ctx.batch, rope, self.top_k)


@dataclass(frozen=True)
class MLAttention(Sublayer):
    """MLA in its absorbed form. Each rank caches the whole latent, and computes some of the heads."""

    state_spec: StateSpec
    q_lora: tuple[PackedWeight, Norm] | None  # q_a_proj and its norm, where the queries have a low rank
    q_proj: PackedWeight
    kv_a_proj: PackedWeight
    kv_a_norm: Norm
    w_uk: PackedWeight  # the keys' half of kv_b_proj, which takes each query head into the latent space
    w_uv: PackedWeight  # the values' half, which takes each head's result out of it
    o_proj: PackedWeight
    scale: float
    rope: RotaryEmbedding
    interleaved: bool  # see `RopeSlice`
    indexer: Indexer | None = None  # without one, it reuses any `topk_indices` of an earlier layer
    kv_scales: tuple[float, float] | None = None  # as in `Attention`

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        if self.indexer is None:
            return (self.state_spec,)
        return self.state_spec, self.indexer.state_spec

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        kv_cache = ctx.cache(self.state_spec)
        cos_sin = ctx.cos_sin(self.rope)

        # RoPE rotates what follows the latent in a key, and what follows the qk_nope_head_dim columns in a query head.
        key_rope = RopeSlice(cos_sin, self.w_uk.out_features, self.interleaved)
        query_rope = RopeSlice(cos_sin, self.w_uk.in_features, self.interleaved)
        kernels.mla.write(kernels.linear(x, self.kv_a_proj), kv_cache, ctx.batch, self.kv_a_norm, key_rope)

        q_input = x
        if self.q_lora is not None:
            q_a_proj, q_a_norm = self.q_lora
            q_input = kernels.norm(kernels.linear(x, q_a_proj), q_a_norm)
        if self.indexer is not None:
            ctx.topk_indices = self.indexer(ctx, x, q_input, cos_sin)
        q = kernels.linear(q_input, self.q_proj)
        attended = kernels.mla.attention(
            q, kv_cache, ctx.batch, query_rope, self.w_uk, self.w_uv, self.scale, ctx.topk_indices
        )
        return kernels.linear(attended, self.o_proj, residual=residual)
