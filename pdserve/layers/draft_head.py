"""The interface of a draft head: a few layers that guess the target's next tokens from its hidden states."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool


class HeadOutput(NamedTuple):
    """A head's result, with a row for each of the batch's `logits_indices`."""

    logits: Tensor  # over its own vocabulary, on the first tensor-parallel rank
    hidden_states: Tensor  # the input of its next pass, on every rank


class DraftHead(Protocol):
    """One rank's shard of an EAGLE-3 head, or of a checkpoint's multi-token prediction layer.

    It lives on the last pipeline stage. Position `p` takes a hidden state of position `p` and the token at `p + 1`, and
    its logits are for the token at `p + 2`. It computes through its kernels alone.
    """

    @property
    def kernels(self) -> Kernels: ...

    @property
    def hidden_size(self) -> int:
        """The width of the hidden states that it takes and gives."""

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers whose input it reads, where the final norm counts as one more layer.

        With none, it reads the target's output after the final norm.
        """

    @property
    def target_token_ids(self) -> Tensor | None:
        """The target's id of each token in its vocabulary, or None if it has the target's."""

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        """Its KV cache, as a model declares one. Its layers are numbered from 0."""

    def combine_features(self, features: list[Tensor]) -> Tensor:
        """Its input hidden states, from the target's features, which it leaves as they are."""

    def forward(self, pool: StatePool, batch: ForwardBatch, hidden_states: Tensor) -> HeadOutput:
        """Runs a batch that has a row of `hidden_states` for each token, and writes its KV cache to `pool`."""
