"""The kernels of DeepSeek V4's compressed attention, which a kernel set offers as `compressed`.

All heads share one vector for each token, which is both key and value. A query sees those of a sliding window, and
*entries*, each of which sums up a *block* of `ratio` tokens. It sees an entry once the block's last token has come.

Every cache here has the shape (page, 1, 1, token, dimension). What a token stores depends on no later token, so the
prefix cache and the hand-over can cut a sequence anywhere. A compressor has two caches:

- `inputs`, in a sliding window, has what it pools. A block's last token also has the finished entry, in place of the
  last of its values, which nothing needs again. A row always reads its *newest* entry from there.
- `slices`, with full attention's pages, has the older entries. Each is padded with zeros and cut into `ratio` slices,
  which the tokens of the next block store in turn.

RoPE rotates the last columns of a vector, in pairs of neighbours. As in `RopeSlice`, a rotated vector has all their
firsts first, so `MLAKernels.write` fills the window's cache. Kernels take the whole batch, not its `windowed` view.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.weights import Norm, PackedWeight


@dataclass(frozen=True)
class Compressor:
    """The float32 weights that pool a block. A token's input is its values and then as many gates.

    An entry is rope(norm(the sum of softmax(gate + position_bias) * value)), with a softmax over the tokens for each
    column, and RoPE at the block's first position. With overlap, values and gates are twice as wide as an entry. It
    then pools the first halves of the block before, if there is one, together with the second halves of its own.
    """

    position_bias: Tensor  # (token of a block, gate)
    norm: Norm  # an RMS norm without a bias
    inv_freq: Tensor
    rope_scale: float = 1.0  # of the cosines and sines

    @property
    def ratio(self) -> int:
        return len(self.position_bias)

    @property
    def dim(self) -> int:
        """The width of an entry."""
        return len(self.norm.weight)

    @property
    def overlaps(self) -> bool:
        return self.position_bias.shape[1] > self.dim


class Entries(NamedTuple):
    """A compressor and its caches. A row at position p sees (p + 1) // ratio entries."""

    compressor: Compressor
    inputs: Tensor  # never FP8
    slices: Tensor  # at least dim / ratio wide

    @property
    def newest_start(self) -> int:
        """The column of `inputs` at which a block's last token has its entry."""
        return self.compressor.dim if self.compressor.overlaps else 0


class WindowAttention(NamedTuple):
    """What every layer's attention has, with entries or without."""

    window: int  # a query sees this many tokens, its own included
    scale: float
    sinks: Tensor  # float32, for each head: one more score, whose value is zero
    q_eps: float  # of each query head's RMS norm, which has no weight


class CompressedKernels(ABC):
    """The compressor, the indexer's top-k, attention and the grouped output projection."""

    @abstractmethod
    def compress(self, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
        """Stores the inputs `x`, pools each block that ends from the stored inputs, and stores each token's slice.

        A number that does not fit its cache is stored as NaN. No kernel reads an entry for a row that does not see it.
        """

    @abstractmethod
    def select_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, batch: ForwardBatch, cos_sin: Tensor, top_k: int
    ) -> Tensor:
        """For each row, the `top_k` of the entries that it sees that score highest, in rising order, and then -1s.

        An entry's score is the sum over the heads of weight * relu(rope(q) . entry). Of equal scores, the first wins.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        window_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor,
        settings: WindowAttention,
        entries: Entries | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        """One softmax over the window and the entries, or over those of `topk_indices` alone if those are given.

        Each query head is normed and rotated first. Each head of the result is rotated back by the row's position, and
        so has its pairs as neighbours again.
        """

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: PackedWeight) -> Tensor:
        """Cuts each row into equal parts, takes each through its own weight of the stack, and joins the results."""
