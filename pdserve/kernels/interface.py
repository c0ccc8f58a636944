"""What a set of kernels offers. Layers are written against this and nothing else.

Activations are matrices with one row a token. The residual stream and the logits are float32. A set may keep the
others in a 16-bit type, and may overwrite a `residual`. A layer's part of the pool is a tensor of shape
(page, KV head, key or value, token, dimension).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.kernels.mla import MLAKernels
from pdserve.kernels.moe import MoEKernels
from pdserve.kernels.ssm import SSMKernels


class ForwardBatch(NamedTuple):
    """One step's input, as int32 vectors. The sequences' new tokens lie end to end."""

    input_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor  # where each token's state goes: page * page size + offset
    query_start_loc: Tensor  # each sequence's first row, and then the number of rows
    seq_lens: Tensor  # each sequence's length, with its new tokens
    page_table_starts: Tensor  # a sequence's token `t` is in pages[page_start + t // page size]
    page_table: Tensor
    logits_indices: Tensor  # the rows whose logits are wanted

    # The same for windowed state. Pages before a sequence's window are left out, so a page start may be negative.
    window_slot_mapping: Tensor
    window_page_table_starts: Tensor
    window_page_table: Tensor

    # For each sequence, of recurrent state:
    state_pages: Tensor  # the page that holds it, which is updated in place
    snapshot_pages: Tensor  # a page that gets a copy of it, or -1
    snapshot_rows: Tensor  # after this many of the sequence's new tokens, which is at least 1

    @property
    def windowed(self) -> "ForwardBatch":
        return self._replace(
            slot_mapping=self.window_slot_mapping,
            page_table_starts=self.window_page_table_starts,
            page_table=self.window_page_table,
        )


class BatchLimits(NamedTuple):
    """The most that any batch holds."""

    max_tokens: int
    max_seqs: int
    max_pages: int
    max_seq_len: int  # of one sequence
    max_prompt_logprob_rows: int = 0  # outputs beyond one for each sequence


LayerDone = Callable[[int], None]
"""Told a layer's index once that layer's state is in the pool."""

ForwardFn = Callable[[ForwardBatch, LayerDone | None], Tensor]
"""A model's step. The logits that it returns are valid until the next call."""


class ReplayableForward(ABC):
    """A `Forward` with inputs of its own. To fill those costs less than to make tensors."""

    @abstractmethod
    def load(self, columns: Sequence[Sized]) -> ForwardBatch:
        """What it is then to be called with. The tensors may be longer than the columns."""

    @abstractmethod
    def __call__(self, batch: ForwardBatch, layer_done: LayerDone | None) -> Tensor: ...


class Activation(IntEnum):
    NONE = 0
    GELU_TANH = 1
    RELU2 = 2
    SOFTCAP = 3  # limit * tanh(x / limit)
    SWIGLU = 4
    GEGLU_TANH = 5
    CLAMPED_SWIGLU = 6  # g * sigmoid(alpha * g) * (u + 1), with the gate g at most `limit` and u within ±`limit`

    @property
    def gated(self) -> bool:
        """Whether the weight's first half of rows is a gate for the second."""
        return self >= Activation.SWIGLU


@dataclass(frozen=True)
class PackedWeight:
    """A weight in the form that one kernel set reads."""

    weight: Tensor
    bias: Tensor | None
    in_features: int  # inputs
    out_features: int  # outputs
    activation: Activation

    # The same in every kernel set, and set with `dataclasses.replace`:
    scale: Tensor | None = None  # float32, one for each row of the weight
    limit: float = 0.0
    alpha: float = 1.0
    float32_output: bool = False  # its results are float32 in every set


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    bias: Tensor | None = None
    center: bool = False  # layer norm; otherwise RMS norm


def apply_token_bitmask(logits: Tensor, masks: Tensor | None) -> Tensor:
    """What `Kernels.sample` draws from."""
    if masks is None:
        return logits
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    barred = (masks.view(torch.uint8)[:, :, None] & bits) == 0
    return logits.masked_fill(barred.flatten(1)[:, : logits.shape[1]], -torch.inf)


class Kernels(ABC):
    name: str
    device = torch.device("cpu")
    supports_cuda_graphs = False
    """Whether its steps depend on nothing but tensors, and skip padding: sequences that have a row and a length of 0,
    and whose slots, states and snapshots are -1. Such steps can be captured as graphs."""
    rounds_inputs: bool  # of a product with bfloat16 weights, to bfloat16. Sums are always float32.
    rounds_attention = False  # over a 16-bit pool: queries, keys, values and their weights, to bfloat16
    moe: MoEKernels
    mla: MLAKernels
    ssm: SSMKernels

    @property
    def kernel_seconds(self) -> float | None:
        """Spent in its kernels so far, if it keeps count."""
        return None

    @abstractmethod
    def pack(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        """Copy a weight of shape (outputs, inputs) into `dtype`."""

    @abstractmethod
    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T * scale + bias) + residual"""

    @abstractmethod
    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first: int = 0, scale: float = 1.0
    ) -> Tensor:
        """weight[ids - first] * scale + residual, where a row that the weight lacks is zero.

        It reads the packed form, so tied weights are stored once.
        """

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """norm(x) + residual"""

    @abstractmethod
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """For each position, RoPE's cosines and then its sines, times `scale`."""

    @abstractmethod
    def write_kv(
        self, qkv: Tensor, pool: Tensor, batch: ForwardBatch, rotation: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Norm and rotate each query and key head, store keys and values, and return the queries.

        `ranges.py` says what becomes of those that do not fit the pool's type.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the pool, times sigmoid(gate).

        With a window, a query sees that many keys, its own included, and nothing before them is read.
        Scores become softcap * tanh(score / softcap). A head's sink is one more score, whose value is zero.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor, masks: Tensor | None = None) -> Tensor:
        """One token a row, or -1 where the row has a NaN or no finite peak.

        A row of `draws` is float64: temperature (0 is greedy), top-k (0 is off), top-p, min-p and a uniform
        number. The filters apply in that order and keep ties. The number picks from what is left, in id order.
        A row of `masks` is int32, with a bit for each token. One whose bit is 0 has a logit of minus infinity.
        """

    def host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        """function(x), for what is no kernel, such as a collective. `rows` is a multiple of some input's length."""
        return function(x)

    def plan(self, batch: ForwardBatch, longest: int, graph: bool) -> None:  # noqa: B027 (most sets have nothing to prepare)
        """Comes before each step, with its batch on the host. No sequence is longer than `longest`.

        With `graph`, the step is captured or replayed, and has one token for each of its sequences.
        """

    def compile(self, forward: ForwardFn, limits: BatchLimits) -> ForwardFn:
        """A faster equivalent of `forward`, which must compute through these kernels alone."""
        return forward
