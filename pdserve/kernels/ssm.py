"""The kernels of Mamba-2 and the gated delta net, which a kernel set offers as `ssm`.

Both are written as linear attention. Each head keeps a matrix of shape (key dimension, value dimension). A token
decays it, adds the outer product of its key and an update, and reads it with its query. Mamba calls keys B, queries C
and values x. Neighbouring heads form groups that share keys and queries.

Kernels that take a batch go on from `batch.state_pages`, update those in place, and fill `batch.snapshot_pages`.
A sequence with drafts goes a token at a time, as in decoding, and each draft's state goes to `batch.draft_state_pages`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch

SCAN_CHUNK = 32
"""The tokens that a scan takes at once, counted from a sequence's first new one."""


@dataclass(frozen=True)
class ConvWeight:
    """The weights of a causal depthwise convolution."""

    weight: Tensor  # (tap, channel), the oldest token's tap first
    bias: Tensor | None = None


@dataclass(frozen=True)
class DecayParams:
    """A head's step size is softplus(dt + bias) within the limits. Its matrix decays by exp(-rate * step size)."""

    rate: Tensor  # exp(A_log)
    bias: Tensor  # dt_bias
    limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each group of `group_size` columns, before or after a SiLU gate."""

    weight: Tensor  # of this rank's columns
    eps: float
    group_size: int
    before_gate: bool


class SSMKernels(ABC):
    """The convolution before a recurrence, the two recurrences, and the gated norm after them."""

    @abstractmethod
    def causal_conv1d(self, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch) -> Tensor:
        """SiLU of the convolution. Columns are (side, head, channel), where the sides are keys and queries, or one.

        A page of `conv_state` holds the inputs before these: (head, side, 1, earlier token x channel), oldest first.
        """

    @abstractmethod
    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        dt: Tensor,
        decay: DecayParams,
        skip: Tensor,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        """Mamba-2's recurrence, whose update is step size * value. Each head adds skip * value to what it reads.

        A row of `keys` has each group's key and then each group's query. A page of `state` is (head, 1, 1, matrix).
        """

    @abstractmethod
    def gated_delta(
        self, values: Tensor, keys: Tensor, dt: Tensor, decay: DecayParams, state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """The delta rule, whose update is sigmoid(beta) * (value - what the key reads from the decayed matrix).

        Keys are scaled to a length of 1, and queries to 1 / sqrt(their dimension). A row of `dt` has each head's dt
        and then each head's beta. The rest is as for `mamba`.
        """

    @abstractmethod
    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, num_groups: int) -> Tensor:
        """For a rank that has only part of one group: (row, group), zero but for that part's sum of squares."""

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        """x * SiLU(gate), normed. Where `x` is part of a group, `squares` is the all-reduce of `sum_squares`."""
