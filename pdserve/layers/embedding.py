"""The token embedding and the LM head. Tensor-parallel ranks split both by vocabulary."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.parallel.parallel_state import ParallelState


@dataclass(frozen=True)
class VocabShard:
    """One rank's rows of an embedding table, which are those of the ids from `first_id` on."""

    weight: PackedWeight
    first_id: int


@dataclass(frozen=True)
class Embedding:
    """Turns token ids into hidden states."""

    tokens: VocabShard
    scale: float = 1.0
    positions: VocabShard | None = None  # learned position embeddings, as GPT-2 has them

    def __call__(self, kernels: Kernels, parallel: ParallelState, batch: ForwardBatch) -> Tensor:
        # A rank gives zeros for the ids that it does not hold, so the all-reduce completes every row.
        x = kernels.embed(batch.input_ids, self.tokens.weight, None, self.tokens.first_id, self.scale)
        if self.positions is not None:
            x = kernels.embed(batch.positions, self.positions.weight, x, self.positions.first_id)
        return parallel.tp_group.all_reduce(kernels, x)


@dataclass(frozen=True)
class LMHead:
    """The final norm and the projection to logits. Only the first tensor-parallel rank gets whole rows of them."""

    norm: Norm
    weight: PackedWeight  # this rank's shard of the vocabulary
    vocab_size: int

    def __call__(self, kernels: Kernels, parallel: ParallelState, x: Tensor) -> Tensor:
        local_logits = kernels.linear(kernels.norm(x, self.norm), self.weight)
        return parallel.tp_group.gather(kernels, local_logits, self.vocab_size)
