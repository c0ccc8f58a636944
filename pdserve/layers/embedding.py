"""From tokens to rows, and from rows to logits."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import ForwardBatch, Kernels, Norm, PackedWeight
from pdserve.parallel.parallel_state import ParallelState


@dataclass(frozen=True)
class VocabShard:
    """A rank's rows of a table, from `first` on."""

    weight: PackedWeight
    first_id: int


@dataclass(frozen=True)
class Embedding:
    tokens: VocabShard
    scale: float = 1.0
    positions: VocabShard | None = None

    def __call__(self, kernels: Kernels, place: ParallelState, batch: ForwardBatch) -> Tensor:
        x = kernels.embed(batch.input_ids, self.tokens.weight, None, self.tokens.first_id, self.scale)
        if self.positions is not None:
            x = kernels.embed(batch.positions, self.positions.weight, x, self.positions.first_id)
        return place.tp_group.all_reduce(kernels, x)


@dataclass(frozen=True)
class LMHead:
    norm: Norm
    weight: PackedWeight  # this rank's part of the vocabulary
    vocab_size: int

    def __call__(self, kernels: Kernels, place: ParallelState, x: Tensor) -> Tensor:
        return place.tp_group.gather(kernels, kernels.linear(kernels.norm(x, self.norm), self.weight), self.vocab_size)
