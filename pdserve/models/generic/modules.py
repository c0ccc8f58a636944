"""Stand-ins for the `forward` of transformers' modules, which compute with our kernels and packed weights.

Between modules, activations are float32 and whole on every tensor-parallel rank. So transformers' own code needs to
know nothing of shards: each stand-in computes its rank's part, and all-reduces.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.models.generic.forward_pass import PassHolder
from pdserve.parallel.group import ParallelGroup


@dataclass(frozen=True)
class StandIn:
    """What all stand-ins have."""

    holder: PassHolder
    tp_group: ParallelGroup


@dataclass(frozen=True)
class LinearStandIn(StandIn):
    """A linear layer, of which this rank has some columns."""

    weight: PackedWeight
    columns: range

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.holder.current.kernels
        rows = as_rows(x)
        if self.tp_group.size > 1:
            rows = rows[:, self.columns.start : self.columns.stop].contiguous()
        out = self.tp_group.all_reduce(kernels, kernels.linear(rows, self.weight))
        return out.view(*x.shape[:-1], self.weight.out_features)


@dataclass
class JoinedLinears:
    """Linear layers that usually take the same input, such as attention's three. One matmul computes them all."""

    linear: LinearStandIn
    widths: list[int]
    _input: Tensor | None = None
    _unclaimed: dict[int, Tensor] = field(default_factory=dict)  # the results for that input

    def __call__(self, index: int, x: Tensor) -> Tensor:
        """The result of one of them."""
        if x is not self._input or index not in self._unclaimed:
            self._input = x
            self._unclaimed = dict(enumerate(self.linear(x).split_with_sizes(self.widths, -1)))
        result = self._unclaimed.pop(index)
        if not self._unclaimed:
            self._input = None
        return result


@dataclass(frozen=True)
class MLPStandIn(StandIn):
    """A whole MLP, with its activation and any gate fused into its first matmul."""

    up: PackedWeight
    down: PackedWeight

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self.holder.current.kernels
        out = kernels.linear(kernels.linear(as_rows(x), self.up), self.down)
        return self.tp_group.all_reduce(kernels, out).view(*x.shape[:-1], self.down.out_features)


@dataclass(frozen=True)
class ExpertsStandIn(StandIn):
    """This rank's shard of the routed experts. Transformers' router has chosen among them."""

    up: PackedWeight
    down: PackedWeight
    first_expert: int

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        kernels = self.holder.current.kernels
        rising_ids, order = expert_ids.sort(dim=-1)
        routes = torch.cat([rising_ids.float(), expert_weights.gather(-1, order).float()], dim=-1)
        out = kernels.moe.fused_moe(as_rows(x), as_rows(routes), self.up, self.down, self.first_expert)
        return self.tp_group.all_reduce(kernels, out).float().view(x.shape)


@dataclass(frozen=True)
class NormStandIn(StandIn):
    """An RMS norm or a layer norm over the last dimension."""

    norm: Norm

    def __call__(self, x: Tensor) -> Tensor:
        return self.holder.current.kernels.norm(as_rows(x), self.norm).float().view_as(x)


@dataclass(frozen=True)
class EmbeddingStandIn(StandIn):
    """The token embedding. Later pipeline stages lack it, and give NaNs, which show if anything uses them."""

    tokens: VocabShard | None
    scale: float
    width: int

    def __call__(self, ids: Tensor) -> Tensor:
        if self.tokens is None:
            return torch.full((*ids.shape, self.width), torch.nan, device=ids.device)
        kernels = self.holder.current.kernels
        out = kernels.embed(ids.flatten().int(), self.tokens.weight, None, self.tokens.first_id, self.scale)
        return self.tp_group.all_reduce(kernels, out).view(*ids.shape, self.width)


@dataclass(frozen=True)
class LMHeadStandIn(StandIn):
    """The LM head, for the rows whose logits are wanted. Earlier pipeline stages lack it, and give no rows."""

    weight: PackedWeight | None  # this rank's shard of the vocabulary
    vocab_size: int

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x.new_empty(0, 1, self.vocab_size)
        current = self.holder.current
        rows = as_rows(x)
        if current.logits_indices is not None:
            rows = current.kernels.select_rows(rows, current.logits_indices)
        with torch.inference_mode(False):  # so that the sampler may change the logits in place
            logits = current.kernels.linear(rows, self.weight)
        return self.tp_group.gather(current.kernels, logits, self.vocab_size)[:, None]


def as_rows(x: Tensor) -> Tensor:
    """A tensor as the matrix that kernels take."""
    return x.flatten(0, -2).float().contiguous()
