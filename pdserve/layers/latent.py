"""Multi-head latent attention, and the indexer that limits it to a selection of tokens."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Norm, Packed
from pdserve.kernels.latent import Turn
from pdserve.layers.decoder import Part, Pass
from pdserve.layers.rope import Rope
from pdserve.state.layout import State


@dataclass(frozen=True)
class Indexer:
    """Each rank holds all of it and gives it the same input, and so selects the same tokens."""

    state: State
    q: Packed
    key: Packed
    key_norm: Norm
    weights: Packed
    interleaved: bool
    top_k: int

    def __call__(self, step: Pass, x: Tensor, compressed: Tensor, rotation: Tensor) -> Tensor:
        kernels, pages, turn = step.kernels, step.kept(self.state), Turn(rotation, 0, self.interleaved)
        kernels.latent.write(kernels.linear(x, self.key), pages, step.batch, self.key_norm, turn)
        q, weights = kernels.linear(compressed, self.q), kernels.linear(x, self.weights)
        return kernels.latent.select(q, weights, pages, step.batch, turn, self.top_k)


@dataclass(frozen=True)
class LatentAttention(Part):
    """Each rank keeps the whole latent, and has some of the heads."""

    state: State
    compress: tuple[Packed, Norm] | None  # the input of the queries
    q: Packed
    latent: Packed
    latent_norm: Norm
    absorb: Packed
    expand: Packed
    out: Packed
    scale: float
    rope: Rope
    interleaved: bool
    indexer: Indexer | None = None  # without one, it uses any selection that an earlier layer made

    @property
    def states(self) -> tuple[State, ...]:
        return (self.state,) if self.indexer is None else (self.state, self.indexer.state)

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, pages, rotation = step.kernels, step.kept(self.state), step.rotation(self.rope)
        key_turn, turn = (Turn(rotation, start, self.interleaved) for start in (self.absorb.width, self.absorb.depth))
        kernels.latent.write(kernels.linear(x, self.latent), pages, step.batch, self.latent_norm, key_turn)
        compressed = x if self.compress is None else kernels.norm(kernels.linear(x, self.compress[0]), self.compress[1])
        if self.indexer is not None:
            step.selection = self.indexer(step, x, compressed, rotation)
        q, stacks = kernels.linear(compressed, self.q), (self.absorb, self.expand)
        values = kernels.latent.attention(q, pages, step.batch, turn, *stacks, self.scale, step.selection)
        return kernels.linear(values, self.out, residual=onto)
