"""From tokens to rows, and from rows to logits."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Batch, Kernels, Norm, Packed
from pdserve.parallel.place import Place


@dataclass(frozen=True)
class Embedding:
    tokens: Packed
    positions: Packed | None = None  # a learned table

    def __call__(self, kernels: Kernels, place: Place, batch: Batch) -> Tensor:
        x = kernels.embed(batch.tokens, self.tokens)
        return x if self.positions is None else kernels.embed(batch.positions, self.positions, residual=x)


@dataclass(frozen=True)
class Head:
    norm: Norm
    weight: Packed

    def __call__(self, kernels: Kernels, place: Place, x: Tensor) -> Tensor:
        return kernels.linear(kernels.norm(x, self.norm), self.weight)
