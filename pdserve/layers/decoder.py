"""The stack of residual blocks. A model family only says which parts and weights go where."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from pdserve.kernels.interface import Batch, Kernels, LayerDone, Norm
from pdserve.layers.ends import Embedding, Head
from pdserve.layers.rope import Rope
from pdserve.parallel.place import Place
from pdserve.state.layout import State
from pdserve.state.pool import Pool


@dataclass
class Pass:
    """One batch on its way through a rank's layers."""

    kernels: Kernels
    place: Place
    pool: Pool
    batch: Batch
    layer: int = 0
    selection: Tensor | None = None  # the tokens that each row attends to, from the last layer that chose any
    _rotations: dict[Rope, Tensor] = field(default_factory=dict)

    def kept(self, state: State) -> Tensor:
        """This layer's pages of it: (page, head, side, token, dimension)."""
        return self.pool.layer(state, self.layer)

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = rope(self.batch)
        return self._rotations[rope]


class Part(ABC):
    """Attention, an MLP, experts or a recurrence: this rank's share of it."""

    @property
    def states(self) -> tuple[State, ...]:
        return ()

    @abstractmethod
    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        """This rank's term of the result, plus `onto`. The block sums the terms of the tensor-parallel ranks."""


@dataclass(frozen=True)
class Residual:
    """x + after(the sum of each part(norm(x)))"""

    norm: Norm
    parts: tuple[Part, ...]
    after: Norm | None = None

    @property
    def states(self) -> list[State]:
        return [state for part in self.parts for state in part.states]

    def __call__(self, step: Pass, x: Tensor) -> Tensor:
        kernels, ranks = step.kernels, step.place.tensor
        normed, total = kernels.norm(x, self.norm), x if self.after is None and ranks.rank == 0 else None
        for part in self.parts:
            total = part(step, normed, total)
        assert total is not None
        total = ranks.sum(kernels, total)
        return total if self.after is None else kernels.norm(total, self.after, residual=x)


@dataclass(frozen=True)
class Decoder:
    """One rank's share of a model."""

    kernels: Kernels
    place: Place
    embedding: Embedding | None  # on the first stage
    layers: dict[int, list[Residual]]
    head: Head | None  # on the last
    hidden: int
    vocab: int
    max_positions: int
    borrowed: dict[int, int] = field(default_factory=dict)  # by layer, of any stage: an earlier selection's width

    def kept(self) -> list[tuple[State, int]]:
        return [(state, layer) for layer, blocks in self.layers.items() for block in blocks for state in block.states]

    def forward(
        self, pool: Pool, batch: Batch, layer_done: LayerDone | None, keep: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        """The logits, on the first rank of the last stage. `keep` is shown each layer's output."""
        kernels, stages = self.kernels, self.place.pipeline
        step = Pass(kernels, self.place, pool, batch)
        if self.embedding is None:
            x = stages.take_over(kernels, batch.tokens, self.hidden)
            if width := self.borrowed.get(min(self.layers)):
                step.selection = stages.take_over(kernels, batch.tokens, width)
        else:
            x = self.embedding(kernels, self.place, batch)
        for step.layer, blocks in self.layers.items():
            stateful = max((index + 1 for index, block in enumerate(blocks) if block.states), default=0)
            for block in blocks[:stateful]:
                x = block(step, x)
            if layer_done is not None:
                layer_done(step.layer)
            if self.head is not None and step.layer == max(self.layers):  # no state depends on what follows
                x = kernels.select(x, batch.outputs)
            for block in blocks[stateful:]:
                x = block(step, x)
            if keep is not None:
                keep(step.layer, x)
        if self.head is None:
            stages.pass_on(kernels, x)
            if step.selection is not None and step.layer + 1 in self.borrowed:
                stages.pass_on(kernels, step.selection)
            return x
        return self.head(kernels, self.place, x)
