"""The kernels of multi-head latent attention (MLA) and of its sparse indexer, which a kernel set offers as `mla`.

All heads share one cached vector for each token, so a `kv_cache` here has the shape (page, 1, 1, token, dimension).
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.weights import Norm, PackedWeight


class RopeSlice(NamedTuple):
    """RoPE for a slice of each vector. However its pairs are laid out, the result has all their firsts first."""

    cos_sin: Tensor  # as `Kernels.rope_cos_sin` gives it, and as wide as the slice
    start: int  # the slice's first column
    interleaved: bool  # the two of a pair are neighbours, and otherwise half the slice apart


class MLAKernels(ABC):
    """The cache write, the indexer's top-k, and attention in the absorbed form."""

    @abstractmethod
    def write(self, x: Tensor, kv_cache: Tensor, batch: ForwardBatch, norm: Norm, rope: RopeSlice) -> None:
        """Norms as many of the first columns as `norm` has, applies RoPE, and stores the rows at their slots."""

    @abstractmethod
    def select_tokens(
        self, q: Tensor, weights: Tensor, kv_cache: Tensor, batch: ForwardBatch, rope: RopeSlice, top_k: int
    ) -> Tensor:
        """For each row, the `top_k` positions up to its own that score highest, in rising order, and then -1s.

        A key's score is the sum over the heads of weight * relu(rope(q) . key). Of equal scores, the first wins.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        rope: RopeSlice,
        w_uk: PackedWeight,
        w_uv: PackedWeight,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, over the tokens of `topk_indices` alone if those are given.

        A cached token is a latent and then a RoPE part, and so is each head of `q` once `w_uk` has taken its first
        part into the latent space. `w_uv` takes the weighted mean of the latents to a value. Both are stacks, with a
        weight for each head.
        """
