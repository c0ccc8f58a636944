"""The interface of a model. The runner, pool sizing, the planner and the start-up checks know no more of one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, LayerDone
from pdserve.layers.rope import RotaryEmbedding
from pdserve.parallel.parallel_state import ParallelState
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool

Part = TypeVar("Part")

LayerOutput = Callable[[int, Tensor], None]
"""A callback that is given a layer's index, and the hidden states that leave that layer."""


class ModelWeights(NamedTuple):
    """A rank's weights. Each field is a tree of dataclasses, tuples and lists, with tensors for leaves, or None."""

    embedding: object
    layers: object
    lm_head: object


class Model(Protocol):
    """One rank's shard of a decoder-only model: its part of each layer in its pipeline stage."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def parallel(self) -> ParallelState: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int:
        """The longest context that it computes correctly."""

    @property
    def local_layers(self) -> range:
        """The layers of this stage, by their index in the whole model."""

    @property
    def computes_logits(self) -> bool:
        """Whether this is the last stage."""

    @property
    def uses_only_kernels(self) -> bool:
        """Whether `forward` computes through `kernels` alone.

        Only then may it be given to `Kernels.compile`, since a recording would leave out any torch operation.
        """

    @property
    def weights(self) -> ModelWeights: ...

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        """Everything that this stage keeps between steps, each with the index of the layer that keeps it."""

    def ropes(self) -> Iterator[RotaryEmbedding]:
        """The rotary embeddings that it computes with our kernels."""

    def with_kernels(self, kernels: Kernels) -> "Model":
        """The same weights on another kernel set that packs them alike, such as the start-up check's stand-in."""

    def forward(
        self,
        pool: StatePool,
        batch: ForwardBatch,
        layer_done: LayerDone | None,
        on_layer_output: LayerOutput | None = None,
    ) -> Tensor:
        """Runs a batch through this stage, and writes its keys, values and recurrent state to `pool`.

        On the first rank of the last stage, the result is a row of logits for each of `batch.logits_indices`.
        `layer_done` is called for every layer as soon as its state is in the pool, so that a hand-over can send that
        while the later layers run. `on_layer_output` is for debugging.
        """


def find_parts(part: object, kind: type[Part]) -> Iterator[Part]:
    """Everything of this class in a part of a model, which is a tree of dataclasses, tuples and lists."""
    if isinstance(part, kind):
        yield part
    elif isinstance(part, tuple | list):
        for item in part:
            yield from find_parts(item, kind)
    elif dataclasses.is_dataclass(part):
        yield from find_parts(list(vars(part).values()), kind)
