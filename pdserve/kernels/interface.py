"""The interface of a kernel set. Layers are written against this and nothing else.

Activations are matrices with one row for each token. The residual stream and the logits are float32. A kernel set may
keep the others in a 16-bit type, and may overwrite a `residual`. A layer's `kv_cache` has the shape
(page, KV head, key or value, token, dimension).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdserve.kernels.compressed import CompressedKernels
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.hyper import HyperKernels
from pdserve.kernels.mla import MLAKernels
from pdserve.kernels.moe import MoEKernels
from pdserve.kernels.quantized import Weight
from pdserve.kernels.ssm import SSMKernels
from pdserve.kernels.weights import Activation, Norm, PackedWeight


class BatchLimits(NamedTuple):
    """The most that any batch holds, from which recordings and CUDA graphs size their buffers."""

    max_tokens: int
    max_seqs: int
    max_pages: int  # in the page tables of all its sequences
    max_seq_len: int
    max_prompt_logprob_rows: int = 0  # rows of logits beyond one for each sequence
    max_draft_tokens: int = 0  # of `max_tokens`. Each has a further row of logits.
    max_drafts: int = 0  # of one sequence
    max_drafter_tokens: int = 0  # in one forward pass of a drafter


class QueryScale(NamedTuple):
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * log(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


LayerDone = Callable[[int], None]
"""A callback that is given a layer's index once that layer's KV cache or recurrent state has been written."""

ForwardFn = Callable[[ForwardBatch, LayerDone | None], Tensor]
"""A model's forward pass. The logits that it returns are valid until the next call."""


class ReplayableForward(ABC):
    """A `ForwardFn` with fixed input buffers. To fill those costs less than to make tensors."""

    @abstractmethod
    def load(self, columns: ForwardBatch[Any]) -> ForwardBatch:
        """Copies a batch of arrays into the buffers, and returns those to call it with. They may be longer."""

    @abstractmethod
    def __call__(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor: ...


def apply_token_bitmask(logits: Tensor, bitmasks: Tensor | None) -> Tensor:
    """The logits, with minus infinity for each token whose bit is 0. `Kernels.sample` describes the bitmasks."""
    if bitmasks is None:
        return logits
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (bitmasks.view(torch.uint8)[:, :, None] & bits) == 0
    return logits.masked_fill(forbidden.flatten(1)[:, : logits.shape[1]], -torch.inf)


class Kernels(ABC):
    """A kernel set: everything that a forward pass and sampling compute, on one kind of device."""

    name: str
    device = torch.device("cpu")
    moe: MoEKernels
    mla: MLAKernels
    ssm: SSMKernels
    compressed: CompressedKernels
    hyper: HyperKernels

    supports_cuda_graphs = False
    """Whether its forward passes depend on nothing but tensors, and skip padding. A padding sequence has a length of
    0, and -1 for its slots and its pages of state. It has one row, or in a step with drafts any number."""

    rounds_inputs: bool
    """Whether it rounds the inputs of a matmul with bfloat16 weights to bfloat16. Sums are always float32."""

    rounds_attention = False
    """Whether attention over a 16-bit or FP8 KV cache rounds queries, keys, values and probabilities to bfloat16."""

    @property
    def kernel_seconds(self) -> float | None:
        """The time spent in its kernels so far, if it keeps count."""
        return None

    @abstractmethod
    def pack(
        self, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        """Copies a weight of shape (out_features, in_features) into `dtype` and into this set's memory layout.

        A quantized weight stays quantized, and the set chooses its `input_rounding`. That is float32 if `dtype` is.
        """

    def as_lm_head(self, packed: PackedWeight) -> PackedWeight:
        """The same weight, set to compute logits."""
        return replace(packed, float32_output=True)

    @abstractmethod
    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T * scale + bias) + residual"""

    @abstractmethod
    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first_id: int = 0, scale: float = 1.0
    ) -> Tensor:
        """weight[ids - first_id] * scale + residual, where a row that the weight lacks is zero.

        It reads the packed layout, so a weight that is tied to the LM head is stored once. A quantized weight's
        row scales apply, and its `input_rounding` does not.
        """

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """(norm(x) + residual) * scale"""

    @abstractmethod
    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """x * y, of one shape"""

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """x[rows]"""

    @abstractmethod
    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        """For each position, RoPE's cosines and then its sines, times `scale`."""

    @abstractmethod
    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
        """Two float32 columns: the mean square of each row's queries and that of its keys, times `scale`."""

    @abstractmethod
    def write_kv(
        self,
        qkv: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        value_norm: Norm | None = None,
        query_scale: QueryScale | None = None,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        """Norms and rotates each query and key head, and stores the keys and values at `batch.slot_mapping`.

        Returns the queries, times any `query_scale`. `value_norm` is for each value head. With `mean_squares`, as from
        `qk_mean_squares`, the QK norms divide by those, and have weights for each head. With a cache of no heads,
        `qkv` is queries alone. `overflow.py` says what becomes of numbers that do not fit the cache's type.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
        chunked: bool = False,
    ) -> Tensor:
        """Causal paged attention for prefill and decode rows alike, times sigmoid(gate).

        With a window, a query sees that many keys, its own included, and nothing before them is read. If it is
        `chunked`, they start at the last multiple of `window` instead.
        Scores become softcap * tanh(score / softcap). A head's sink is one more score, whose value is zero.
        """

    @abstractmethod
    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> Tensor:
        """Samples a token id for each row, or gives -1 where the row has a NaN or no finite maximum.

        A row of `params` is float64: temperature (0 is greedy), top-k (0 is off), top-p, min-p and a uniform random
        number. The filters apply in that order and keep ties. The number picks from what is left, in id order.
        A row of `bitmasks` is int32, with a bit for each token. One whose bit is 0 has a logit of minus infinity.
        """

    def host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        """function(x), for a part of the forward pass that is no kernel, such as a collective.

        A set that records the pass makes the call again on each replay. It needs the result's shape in advance:
        (`rows`, `width`), where `rows` is a multiple of the length of one of the batch's columns.
        """
        return function(x)

    def plan(self, batch: ForwardBatch, max_seq_len: int, graph: bool, *, is_drafter: bool = False) -> None:  # noqa: B027
        """Prepares attention's metadata. It is called before each forward pass, with the batch on the host.

        With `graph`, the pass is captured or replayed as a CUDA graph, and each sequence has one token and any drafts.
        `is_drafter` tells a drafter's graphs from the target's, which have the same sizes and other layers.
        """

    def compile(self, forward: ForwardFn, limits: BatchLimits) -> ForwardFn:
        """A faster equivalent of `forward`, which must compute through these kernels alone."""
        return forward
