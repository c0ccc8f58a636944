"""The kernels of attention over a latent that all heads share, and of the index that makes it sparse.

Their pools have one head and one side.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from pdserve.kernels.interface import ForwardBatch, Norm, PackedWeight


class RopeSlice(NamedTuple):
    """RoPE for a part of each vector. Whichever way the pairs come, the result has all their firsts first."""

    cos_sin: Tensor  # as `Kernels.rotation` gives it
    start: int  # of the part
    interleaved: bool  # the two of a pair are neighbours, and otherwise half the part apart


class MLAKernels(ABC):
    @abstractmethod
    def write(self, x: Tensor, pool: Tensor, batch: "ForwardBatch", norm: "Norm", turn: RopeSlice) -> None:
        """Norm as many of the first columns as `norm` has, turn, and store."""

    @abstractmethod
    def select_tokens(
        self, q: Tensor, weights: Tensor, pool: Tensor, batch: "ForwardBatch", turn: RopeSlice, top_k: int
    ) -> Tensor:
        """For each row, the `top_k` positions up to its own that score highest, in rising order, and then -1s.

        A key's score is the sum over the heads of weight * relu(turn(q) . key). Of equal scores, the first wins.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: "ForwardBatch",
        turn: RopeSlice,
        absorb: "PackedWeight",
        expand: "PackedWeight",
        scale: float,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, over the selected tokens alone if there is a selection.

        A stored token is a latent and then a turned part, and so is each head of `q` once `absorb` has taken
        its first part to the latent's width. `expand` takes the mean of the latents to a value. Both are stacks
        with a weight for each head.
        """
