"""Multi-head latent attention, and the indexer that limits it to a selection of tokens."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Norm, PackedWeight
from pdserve.kernels.mla import RopeSlice
from pdserve.layers.decoder import ForwardContext, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.state.layout import StateSpec


@dataclass(frozen=True)
class Indexer:
    """Each rank holds all of it and gives it the same input, and so selects the same tokens."""

    state_spec: StateSpec
    q_proj: PackedWeight
    k_proj: PackedWeight
    k_norm: Norm
    weights_proj: PackedWeight
    interleaved: bool
    top_k: int

    def __call__(self, step: ForwardContext, x: Tensor, compressed: Tensor, rotation: Tensor) -> Tensor:
        kernels, pages, turn = step.kernels, step.cache(self.state_spec), RopeSlice(rotation, 0, self.interleaved)
        kernels.mla.write(kernels.linear(x, self.k_proj), pages, step.batch, self.k_norm, turn)
        q, weights = kernels.linear(compressed, self.q_proj), kernels.linear(x, self.weights_proj)
        return kernels.mla.select_tokens(q, weights, pages, step.batch, turn, self.top_k)


@dataclass(frozen=True)
class MLAttention(Sublayer):
    """Each rank keeps the whole latent, and has some of the heads."""

    state_spec: StateSpec
    q_lora: tuple[PackedWeight, Norm] | None  # the input of the queries
    q_proj: PackedWeight
    kv_a_proj: PackedWeight
    kv_a_norm: Norm
    w_uk: PackedWeight
    w_uv: PackedWeight
    o_proj: PackedWeight
    scale: float
    rope: RotaryEmbedding
    interleaved: bool
    indexer: Indexer | None = None  # without one, it uses any selection that an earlier layer made

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (self.state_spec,) if self.indexer is None else (self.state_spec, self.indexer.state_spec)

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, pages, rotation = step.kernels, step.cache(self.state_spec), step.cos_sin(self.rope)
        key_turn, turn = (
            RopeSlice(rotation, start, self.interleaved) for start in (self.w_uk.out_features, self.w_uk.in_features)
        )
        kernels.mla.write(kernels.linear(x, self.kv_a_proj), pages, step.batch, self.kv_a_norm, key_turn)
        compressed = x if self.q_lora is None else kernels.norm(kernels.linear(x, self.q_lora[0]), self.q_lora[1])
        if self.indexer is not None:
            step.topk_indices = self.indexer(step, x, compressed, rotation)
        q, stacks = kernels.linear(compressed, self.q_proj), (self.w_uk, self.w_uv)
        values = kernels.mla.attention(q, pages, step.batch, turn, *stacks, self.scale, step.topk_indices)
        return kernels.linear(values, self.o_proj, residual=onto)
