"""DeepSeek-V4's attention: over a sliding window, and over entries that each compress a block of earlier tokens.

`kernels/compressed.py` says how the entries are cached. Every tensor-parallel rank holds all of the state.
"""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.compressed import Compressor, Entries, WindowAttention
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class KVCompressor:
    """Projects each token to values and gates, and pools each block of them into an entry."""

    inputs_spec: StateSpec  # the values and gates of the latest tokens
    slices_spec: StateSpec  # the entries, with a slice of one for each token
    kv_gate_proj: PackedWeight
    pooling: Compressor

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.inputs_spec, self.slices_spec

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Entries:
        entries = Entries(self.pooling, ctx.cache(self.inputs_spec), ctx.cache(self.slices_spec))
        ctx.kernels.compressed.compress(ctx.kernels.linear(x, self.kv_gate_proj), entries, ctx.batch)
        return entries


@dataclass(frozen=True)
class EntryIndexer:
    """Chooses the `top_k` entries that each row attends to, by narrower entries of its own.

    Every tensor-parallel rank holds all of it and gives it the same input, and so chooses the same entries.
    """

    compressor: KVCompressor
    q_proj: PackedWeight
    weights_proj: PackedWeight
    top_k: int

    def __call__(self, ctx: ForwardContext, x: Tensor, q_input: Tensor, cos_sin: Tensor) -> Tensor:
        kernels = ctx.kernels
        keys = self.compressor(ctx, x)
        q = kernels.linear(q_input, self.q_proj)
        head_weights = kernels.linear(x, self.weights_proj)
        return kernels.compressed.select_entries(q, head_weights, keys, ctx.batch, cos_sin, self.top_k)


@dataclass(frozen=True)
class CompressedAttention(Sublayer):
    """This rank's heads, all of which share one cached vector as their key and their value.

    With a compressor alone it is heavily compressed attention (HCA), and with an indexer too it is compressed sparse
    attention (CSA). With neither, it sees only its window.
    """

    window_spec: StateSpec
    q_a_proj: PackedWeight
    q_a_norm: Norm
    q_b_proj: PackedWeight
    kv_proj: PackedWeight
    kv_norm: Norm
    o_a_proj: PackedWeight  # a stack, with a weight for each group of heads
    o_b_proj: PackedWeight
    settings: WindowAttention
    rope: RotaryEmbedding
    compressor: KVCompressor | None = None
    indexer: EntryIndexer | None = None

    @property
    def compressors(self) -> list[KVCompressor]:
        """Its own and its indexer's, as far as it has them."""
        index_compressor = self.indexer.compressor if self.indexer else None
        return [each for each in (self.compressor, index_compressor) if each is not None]

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return self.window_spec, *(spec for compressor in self.compressors for spec in compressor.state_specs)

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        window_cache = ctx.cache(self.window_spec)
        cos_sin = ctx.cos_sin(self.rope)

        rope_start = self.window_spec.dim - 2 * len(self.rope.inv_freq)
        key_rope = RopeSlice(cos_sin, rope_start, interleaved=True)
        kernels.mla.write(kernels.linear(x, self.kv_proj), window_cache, ctx.batch.windowed, self.kv_norm, key_rope)
        entries = self.compressor(ctx, x) if self.compressor else None

        q_input = kernels.norm(kernels.linear(x, self.q_a_proj), self.q_a_norm)
        topk_indices = self.indexer(ctx, x, q_input, cos_sin) if self.indexer else None
        q = kernels.linear(q_input, self.q_b_proj)
        attended = kernels.compressed.attention(
            q, window_cache, ctx.batch, cos_sin, self.settings, entries, topk_indices
        )
        low_rank = kernels.compressed.grouped_linear(attended, self.o_a_proj)
        return kernels.linear(low_rank, self.o_b_proj, residual=residual)
