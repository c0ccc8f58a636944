"""Logits processors: what changes a step's logits before tokens are sampled from them.

Temperature, top-k, top-p, min-p and grammar masks are not here, since the sampling kernel applies them in one pass.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.sampling.inputs import NewSampledSequence
from pdserve.sampling.params import SamplingParams
from pdserve.sampling.scratch import scratch
from pdserve.sampling.token_history import TokenHistory

BIAS_ENTRY = np.dtype([("token", "<i4"), ("bias", "<f4")])  # as `PACKED_LOGPROB` packs it
LONG_BIAS = 1024  # a bias with this many entries is uploaded once, and added row by row
MIN_REPETITION_PENALTY = 1e-30  # any less would overflow float32


class SampleRequest(NamedTuple):
    """One row of logits that a sequence samples from in this step."""

    seq_id: int
    params: SamplingParams
    seed: int
    choice: int  # the first of `num_choices`
    num_prompt_tokens: int
    logits_row: int
    position: int  # of the token to be sampled
    num_choices: int
    grammar_mask: bytes
    num_drafts: int = 0  # its last input tokens that stay out of the history, since they may yet be rejected

    def after_drafts(self, num_drafts: int, grammar_mask: bytes) -> "SampleRequest":
        """The same sequence's request for the token that would follow so many of its drafts."""
        return self._replace(
            logits_row=self.logits_row + num_drafts,
            position=self.position + num_drafts,
            grammar_mask=grammar_mask,
            num_drafts=num_drafts,
        )

    @property
    def num_output_tokens(self) -> int:
        return self.position - self.num_prompt_tokens


class InputTokens(NamedTuple):
    """The tokens that logits were computed from. A sequence's lie one after the other."""

    input_ids: Tensor
    logits_indices: Tensor  # for each row of logits, which of them is its last


class StepLogits:
    """A copy of a step's logits for processors to change in place, with a row for each request.

    `values` has one more row, `spare_row`, which takes writes that are meant for no request.
    """

    def __init__(self, model_logits: Tensor, requests: list[SampleRequest], inputs: InputTokens) -> None:
        self._inputs = inputs
        self.device = model_logits.device
        self.spare_row = len(requests)
        self.vocab_size = model_logits.shape[1]
        self._model_rows = self.upload([request.logits_row for request in requests])
        self.values = scratch("processed", len(requests) + 1, model_logits)
        torch.index_select(model_logits, 0, self._model_rows, out=self.values[: self.spare_row])

    def last_token_ids(self, rows: Tensor, count: int = 1) -> Tensor:
        """The last input token of each of these rows, then the one before of each, and so on to `count` of each.

        When steps overlap, only the device knows them.
        """
        last_indices = self._inputs.logits_indices[self._model_rows[rows]]
        token_ids = self._inputs.input_ids[torch.cat([last_indices - distance for distance in range(count)])]
        return token_ids.clamp(min=0)  # it is -1 if the step before could sample nothing

    def flat_indices(self, rows: list[int], token_ids: NDArray[Any]) -> NDArray[np.int64]:
        """Where these tokens of each of these rows lie in `values.view(-1)`."""
        starts = np.array(rows, np.int64) * self.vocab_size
        return np.ravel(starts[:, None] + token_ids)

    def upload(self, values: ArrayLike, dtype: type = np.int64) -> Tensor:
        """Copies numbers to the device without waiting for it."""
        return upload(torch.from_numpy(np.asarray(values, dtype)), self.device)


class LogitsProcessor(ABC):
    """Applies one sampling parameter. It must treat each row alone, and never wait for the device."""

    @abstractmethod
    def applies_to(self, request: SampleRequest) -> bool:
        """Whether it would change this request's logits. If no processor would, the step's logits are not copied."""

    @abstractmethod
    def apply(self, logits: StepLogits, requests: dict[int, SampleRequest]) -> None:
        """Changes `logits.values` in place. `requests` has those that it applies to, by row, and is never empty."""

    def add_sequence(self, sequence: NewSampledSequence) -> None:  # noqa: B027
        """For a processor that keeps state: a sequence is about to sample for the first time."""

    def extend_history(self, sequence: NewSampledSequence, token_ids: list[int]) -> None:  # noqa: B027
        """For a processor that keeps state: these drafts of a sequence have been accepted."""

    def forget(self, seq_ids: Sequence[int]) -> None:  # noqa: B027
        """For a processor that keeps state: these sequences sample no more."""


def make_logits_processors(device: torch.device) -> list[LogitsProcessor]:
    """All the processors, in the order in which they apply."""
    return [RepetitionPenalty(device), FrequencyAndPresencePenalty(device), LogitBias(), MinNewTokens()]


class Penalty(LogitsProcessor):
    """A processor that depends on a sequence's earlier tokens."""

    def __init__(self, device: torch.device) -> None:
        self.history = TokenHistory(device)

    def forget(self, seq_ids: Sequence[int]) -> None:
        self.history.forget(seq_ids)

    def extend_history(self, sequence: NewSampledSequence, token_ids: list[int]) -> None:
        if self.is_on(sequence.params):
            self.history.extend(sequence.seq_id, np.array(token_ids, np.int32))

    def apply(self, logits: StepLogits, requests: dict[int, SampleRequest]) -> None:
        # The history gives each sequence one row at a time. So the rows after one draft go together, and so on.
        by_num_drafts: defaultdict[int, dict[int, SampleRequest]] = defaultdict(dict)
        for row, request in requests.items():
            by_num_drafts[request.num_drafts][row] = request

        for num_drafts, alike in by_num_drafts.items():
            row_by_seq_id = {request.seq_id: row for row, request in alike.items()}
            own_rows = logits.upload(list(alike))
            if not num_drafts:
                self.history.append(row_by_seq_id, logits.last_token_ids(own_rows))
            rows, token_ids = self.history.locate(row_by_seq_id, logits.spare_row)
            if num_drafts:  # they stay out of the history, and are the row's last input tokens
                rows = torch.cat([rows, own_rows.repeat(num_drafts)])
                token_ids = torch.cat([token_ids, logits.last_token_ids(own_rows, num_drafts)])
            self._penalize(logits, alike, rows, rows * logits.vocab_size + token_ids)

    @abstractmethod
    def is_on(self, params: SamplingParams) -> bool:
        """Whether a sequence with these parameters has this penalty."""

    @abstractmethod
    def _penalize(self, logits: StepLogits, requests: dict[int, SampleRequest], rows: Tensor, indices: Tensor) -> None:
        """`rows` has the row of every earlier token of these requests, and `indices` its index in the flat logits."""


class RepetitionPenalty(Penalty):
    """Scales down the logit of each token that is in the prompt or the output."""

    def is_on(self, params: SamplingParams) -> bool:
        return params.repetition_penalty != 1

    def add_sequence(self, sequence: NewSampledSequence) -> None:
        if self.is_on(sequence.params):
            self.history.extend(sequence.seq_id, np.unique(np.array(sequence.history, np.int32)))

    def applies_to(self, request: SampleRequest) -> bool:
        return self.is_on(request.params)

    def _penalize(self, logits: StepLogits, requests: dict[int, SampleRequest], rows: Tensor, indices: Tensor) -> None:
        penalty_by_row = [1.0] * len(logits.values)
        for row, request in requests.items():
            penalty_by_row[row] = max(request.params.repetition_penalty, MIN_REPETITION_PENALTY)
        penalties = logits.upload(penalty_by_row, np.float32)[rows]
        # A token that is listed twice is given the same value twice.
        flat = logits.values.view(-1)
        seen = flat[indices]
        flat[indices] = torch.where(seen > 0, seen / penalties, seen * penalties)


class FrequencyAndPresencePenalty(Penalty):
    """Lowers the logit of each token in the output: by one penalty for each occurrence, and by the other once."""

    def is_on(self, params: SamplingParams) -> bool:
        return bool(params.frequency_penalty or params.presence_penalty)

    def add_sequence(self, sequence: NewSampledSequence) -> None:
        if self.is_on(sequence.params):
            output_ids = sequence.history[sequence.num_prompt_tokens :]
            self.history.extend(sequence.seq_id, np.array(output_ids, np.int32))

    def applies_to(self, request: SampleRequest) -> bool:
        return self.is_on(request.params) and request.num_output_tokens > 0

    def _penalize(self, logits: StepLogits, requests: dict[int, SampleRequest], rows: Tensor, indices: Tensor) -> None:
        penalties_by_row = [(0.0, 0.0)] * len(logits.values)
        for row, request in requests.items():
            penalties_by_row[row] = request.params.frequency_penalty, request.params.presence_penalty
        frequency, presence = logits.upload(penalties_by_row, np.float32)[rows].unbind(1)
        # Occurrences are counted in a buffer like the logits, of which only the listed entries are ever touched.
        tally = scratch("temporary", len(logits.values), logits.values).view(-1)
        tally.index_fill_(0, indices, 0)
        tally.scatter_add_(0, indices, tally.new_ones(len(indices)))
        # A token that is listed twice is given the same value twice.
        logits.values.view(-1)[indices] -= tally[indices] * frequency + presence


class LogitBias(LogitsProcessor):
    """Adds a request's `logit_bias`."""

    def applies_to(self, request: SampleRequest) -> bool:
        return bool(request.params.logit_bias)

    def apply(self, logits: StepLogits, requests: dict[int, SampleRequest]) -> None:
        rows_by_bias: defaultdict[bytes, list[int]] = defaultdict(list)
        for row, request in requests.items():
            rows_by_bias[request.params.packed_bias].append(row)

        # A long bias costs less row by row than listed again for each. All short ones are added in one operation.
        short_indices = []
        short_biases = []
        for packed, rows in rows_by_bias.items():
            entries = np.frombuffer(packed, BIAS_ENTRY)
            if len(entries) >= LONG_BIAS:
                token_ids = logits.upload(entries["token"])
                biases = logits.upload(entries["bias"].copy(), np.float32)
                for row in rows:
                    logits.values[row].index_add_(0, token_ids, biases)
            else:
                short_indices.append(logits.flat_indices(rows, entries["token"]))
                short_biases.append(np.tile(entries["bias"], len(rows)))
        if short_indices:
            indices = logits.upload(np.concatenate(short_indices))
            logits.values.view(-1).index_add_(0, indices, logits.upload(np.concatenate(short_biases), np.float32))


class MinNewTokens(LogitsProcessor):
    """Bars the stop tokens until a sequence has `min_new_tokens`."""

    def applies_to(self, request: SampleRequest) -> bool:
        params = request.params
        if not params.min_new_tokens or not params.stop_token_ids:
            return False
        # A grammar mask has barred them already, as far as its grammar lets the text go on.
        return request.num_output_tokens < params.min_new_tokens and not request.grammar_mask

    def apply(self, logits: StepLogits, requests: dict[int, SampleRequest]) -> None:
        rows_by_stop_ids: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for row, request in requests.items():
            rows_by_stop_ids[request.params.stop_token_ids].append(row)
        indices = [logits.flat_indices(rows, np.array(stop_ids)) for stop_ids, rows in rows_by_stop_ids.items()]
        logits.values.view(-1).index_fill_(0, logits.upload(np.concatenate(indices)), -torch.inf)
