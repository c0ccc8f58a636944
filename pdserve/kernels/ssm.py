"""The kernels of Mamba-2 and the gated delta net, which a kernel set offers as `recurrent`.

Each head of either keeps a matrix of shape (key dimension, value dimension). A token decays it, adds the outer product
of its key and an update, and reads it with its query. Mamba calls keys B, queries C and values x. Neighbouring heads
form groups that share keys and queries.

Kernels that take a batch go on from the pages `batch.states`, update them in place, and fill `batch.snapshots`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from pdserve.kernels.interface import ForwardBatch

SCAN_CHUNK = 32
"""The tokens that a scan takes at once, counted from a sequence's first new one."""


@dataclass(frozen=True)
class ConvWeight:
    """A causal convolution of each channel by itself."""

    weight: Tensor  # (tap, channel), the oldest token's tap first
    bias: Tensor | None = None


@dataclass(frozen=True)
class Decay:
    """A head's step is softplus(input + bias) within the limits. Its matrix decays by exp(-rate * step)."""

    rate: Tensor
    bias: Tensor
    limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each group of `width` columns, before or after a SiLU gate."""

    weight: Tensor  # of this rank's columns
    eps: float
    group_size: int
    before_gate: bool


class SSMKernels(ABC):
    @abstractmethod
    def causal_conv1d(self, x: Tensor, taps: ConvWeight, tails: Tensor, batch: "ForwardBatch") -> Tensor:
        """SiLU of the convolution. Columns are (side, head, channel).

        A page of `tails` holds the inputs before these: (head, side, 1, earlier token x channel), oldest first.
        """

    @abstractmethod
    def mamba(
        self,
        values: Tensor,
        keys: Tensor,
        steps: Tensor,
        decay: Decay,
        skip: Tensor,
        pages: Tensor,
        batch: "ForwardBatch",
    ) -> Tensor:
        """The update is step * value. Each head adds skip * value to what it reads.

        A row of `keys` has each group's key and then each group's query. A page is (head, 1, 1, matrix).
        """

    @abstractmethod
    def gated_delta(
        self, values: Tensor, keys: Tensor, steps: Tensor, decay: Decay, pages: Tensor, batch: "ForwardBatch"
    ) -> Tensor:
        """The update is sigmoid(strength) * (value - what the key reads from the decayed matrix).

        Keys are scaled to a length of 1, and queries to 1 / sqrt(their dimension). A row of `steps` has each head's
        step and then each head's strength. The rest is as for `mamba`.
        """

    @abstractmethod
    def sum_squares(self, x: Tensor, gate: Tensor, norm: GatedNorm, group: int, groups: int) -> Tensor:
        """For a rank that has only part of one group: (row, group), zero but for that part's sum of squares."""

    @abstractmethod
    def gated_norm(
        self, x: Tensor, gate: Tensor, norm: GatedNorm | None, squares: Tensor | None = None, group: int = 0
    ) -> Tensor:
        """x * SiLU(gate), normed. Where `x` is part of a group, `squares` is the sum of all ranks' `squares`."""
