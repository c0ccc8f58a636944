"""From tokens to rows, and from rows to logits."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Batch, Kernels, Norm, Packed
from pdserve.parallel.place import Place


@dataclass(frozen=True)
class Table:
    """A rank's rows of a table, from `first` on."""

    weight: Packed
    first: int


@dataclass(frozen=True)
class Embedding:
    tokens: Table
    scale: float = 1.0
    positions: Table | None = None

    def __call__(self, kernels: Kernels, place: Place, batch: Batch) -> Tensor:
        x = kernels.embed(batch.tokens, self.tokens.weight, None, self.tokens.first, self.scale)
        if self.positions is not None:
            x = kernels.embed(batch.positions, self.positions.weight, x, self.positions.first)
        return place.tensor.sum(kernels, x)


@dataclass(frozen=True)
class Head:
    norm: Norm
    weight: Packed  # this rank's part of the vocabulary
    vocab: int

    def __call__(self, kernels: Kernels, place: Place, x: Tensor) -> Tensor:
        return place.tensor.join(kernels, kernels.linear(kernels.norm(x, self.norm), self.weight), self.vocab)
