"""The stack of residual blocks. A model family only says which parts and weights go where."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from pdserve.kernels.interface import ForwardBatch, Kernels, LayerDone, Norm
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.layers.rope import RotaryEmbedding
from pdserve.parallel.parallel_state import ParallelState
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool


@dataclass
class ForwardContext:
    """One batch on its way through a rank's layers."""

    kernels: Kernels
    parallel: ParallelState
    pool: StatePool
    batch: ForwardBatch
    layer: int = 0
    topk_indices: Tensor | None = None  # the tokens that each row attends to, from the last layer that chose any
    _rotations: dict[RotaryEmbedding, Tensor] = field(default_factory=dict)

    def cache(self, state: StateSpec) -> Tensor:
        """This layer's pages of it: (page, head, side, token, dimension)."""
        return self.pool.layer(state, self.layer)

    def cos_sin(self, rope: RotaryEmbedding) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope(self.batch)
        return self._rotations[rope]


class Sublayer(ABC):
    """Attention, an MLP, experts or a recurrence: this rank's share of it."""

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return ()

    @abstractmethod
    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        """This rank's term of the result, plus `onto`. The block sums the terms of the tensor-parallel ranks."""


@dataclass(frozen=True)
class ResidualBlock:
    """x + after(the sum of each part(norm(x)))"""

    norm: Norm
    sublayers: tuple[Sublayer, ...]
    post_norm: Norm | None = None

    @property
    def state_specs(self) -> list[StateSpec]:
        return [state for part in self.sublayers for state in part.state_specs]

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        kernels, ranks = step.kernels, step.parallel.tp_group
        normed, total = kernels.norm(x, self.norm), x if self.post_norm is None and ranks.rank == 0 else None
        for part in self.sublayers:
            total = part(step, normed, total)
        assert total is not None
        total = ranks.all_reduce(kernels, total)
        return total if self.post_norm is None else kernels.norm(total, self.post_norm, residual=x)


@dataclass(frozen=True)
class Decoder:
    """One rank's share of a model."""

    kernels: Kernels
    parallel: ParallelState
    embedding: Embedding | None  # on the first stage
    layers: dict[int, list[ResidualBlock]]
    lm_head: LMHead | None  # on the last
    hidden_size: int
    vocab_size: int
    max_positions: int
    shared_topk: dict[int, int] = field(default_factory=dict)  # by layer, of any stage: an earlier selection's width

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        return [
            (state, layer) for layer, blocks in self.layers.items() for block in blocks for state in block.state_specs
        ]

    def forward(
        self,
        pool: StatePool,
        batch: ForwardBatch,
        layer_done: LayerDone | None,
        keep: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """The logits, on the first rank of the last stage. `keep` is shown each layer's output."""
        kernels, stages = self.kernels, self.parallel.pp_group
        step = ForwardContext(kernels, self.parallel, pool, batch)
        if self.embedding is None:
            x = stages.recv_prev(kernels, batch.input_ids, self.hidden_size)
            if width := self.shared_topk.get(min(self.layers)):
                step.topk_indices = stages.recv_prev(kernels, batch.input_ids, width)
        else:
            x = self.embedding(kernels, self.parallel, batch)
        for step.layer, blocks in self.layers.items():
            stateful = max((index + 1 for index, block in enumerate(blocks) if block.state_specs), default=0)
            for block in blocks[:stateful]:
                x = block(step, x)
            if layer_done is not None:
                layer_done(step.layer)
            if self.lm_head is not None and step.layer == max(self.layers):  # no state depends on what follows
                x = kernels.select_rows(x, batch.logits_indices)
            for block in blocks[stateful:]:
                x = block(step, x)
            if keep is not None:
                keep(step.layer, x)
        if self.lm_head is None:
            stages.send_next(kernels, x)
            if step.topk_indices is not None and step.layer + 1 in self.shared_topk:
                stages.send_next(kernels, step.topk_indices)
            return x
        return self.lm_head(kernels, self.parallel, x)
