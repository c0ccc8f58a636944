"""The kernels of manifold-constrained hyper-connections (mHC), which a kernel set offers as `hyper`.

The residual is several *streams*, which lie side by side in a float32 row. A block reads a weighted sum of them. Its
result is then added to each, while a doubly stochastic matrix mixes them. A row's *gates* are those weights: `pre` for
reading and `post` for adding, with one for each stream, and then the matrix `comb`, by (source, target).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class HyperConnection:
    """The float32 weights that make a row's gates. Those before the LM head make `pre` alone."""

    num_streams: int
    weight: Tensor  # (gate, stream * hidden)
    scale: Tensor  # one for each gate
    bias: Tensor  # one for each gate
    norm_eps: float
    eps: float  # keeps gates above zero, and Sinkhorn's divisions finite
    sinkhorn_iters: int = 1


class HyperKernels(ABC):
    """Making a row's gates, and applying them before and after a block."""

    @abstractmethod
    def expand(self, x: Tensor, num_streams: int) -> Tensor:
        """Streams that are each a copy of `x`."""

    @abstractmethod
    def gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        """Each row's gates in float32, from logits = rms_norm(streams) @ weight.T * scale + bias.

        `pre` is sigmoid + eps, and `post` is 2 * sigmoid. `comb` starts as a softmax over targets, plus eps. Each of
        Sinkhorn's iterations divides it by its sums over targets (except the first), and then by those over sources.
        """

    @abstractmethod
    def collapse(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        """A block's input, in float32: the sum of pre * stream."""

    @abstractmethod
    def combine(self, x: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
        """The streams after a block that gave `x`: post[target] * x + the sum of comb[source, target] * stream."""
