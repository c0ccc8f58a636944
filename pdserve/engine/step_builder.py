"""Turns the scheduler's output into the step input that ranks get, which holds only what they do not know yet."""

import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from pdserve.runner.step_input import PageTableUpdate, StepInput
from pdserve.sampling.inputs import NewSampledSequence, PromptLogprobRequest, SamplingInput
from pdserve.scheduler import ScheduledSequence, SchedulerOutput, Sequence
from pdserve.scheduler.sequence import PageTable
from pdserve.state.layout import CacheGroup


@dataclass(slots=True)
class _SentTable:
    """One of a sequence's page tables, and which part of it the ranks have."""

    cache_group: CacheGroup
    table: PageTable
    start: int = 0
    stop: int = 0


@dataclass(slots=True)
class _SentSequence:
    """What the ranks have been told of a sequence."""

    seq_id: int
    tables: list[_SentTable]
    has_sampled: bool = False


class StepInputBuilder:
    """Builds one replica's step inputs, and remembers what its ranks have been told.

    It compares that with each sequence's own page tables, so the scheduler need not report what changed, or why.
    """

    def __init__(self) -> None:
        self._sent: dict[Sequence, _SentSequence] = {}
        self._seq_ids = itertools.count()

    def build(self, scheduler_output: SchedulerOutput) -> StepInput:
        """The next step's input. Call it right after scheduling that step, and send the result to every rank."""
        sampling = SamplingInput()
        step = StepInput(
            released=self.take_released(),
            pages_to_zero=scheduler_output.pages_to_zero,
            pages_to_copy=scheduler_output.pages_to_copy,
            sampling=sampling,
        )
        bias_indices: dict[bytes, int] = {}
        for scheduled in scheduler_output.scheduled:
            sequence = scheduled.sequence
            sent = self._sent.get(sequence) or self._add(sequence)
            _add_page_table_updates(step, sent)
            _add_tokens(step, sent.seq_id, scheduled, scheduler_output.future_tokens.get(sequence))
            if sequence in scheduler_output.prompt_logprob_rows:
                _add_prompt_logprobs(step, sampling, scheduled, scheduler_output.prompt_logprob_rows[sequence])
            if scheduled.choices:
                if not sent.has_sampled:
                    sampling.new_sequences.append(_describe_for_sampler(sent.seq_id, scheduled, bias_indices))
                    sent.has_sampled = True
                _add_sample(step, sampling, sent.seq_id, scheduled)
        sampling.logit_biases.extend(bias_indices)
        return step

    def take_released(self) -> list[int]:
        """The ids of the sequences that have given up their pages since the last call. The ranks must forget them.

        They have finished, left for another worker or been preempted. One that has been admitted again has new tables.
        """
        released = []
        for sequence, sent in self._sent.items():
            first = sent.tables[0]
            if sequence.page_tables.get(first.cache_group) is not first.table:
                released.append(sequence)
        return [self._sent.pop(sequence).seq_id for sequence in released]

    def _add(self, sequence: Sequence) -> _SentSequence:
        tables = [_SentTable(cache_group, table) for cache_group, table in sequence.page_tables.items()]
        self._sent[sequence] = _SentSequence(next(self._seq_ids), tables)
        return self._sent[sequence]


def _add_page_table_updates(step: StepInput, sent: _SentSequence) -> None:
    """Adds the pages that a sequence has taken since its last step, and where its sliding window starts."""
    for known in sent.tables:
        table = known.table
        stop = table.start + len(table.pages)
        if stop != known.stop or table.start != known.start:
            new_pages = table.pages[max(0, known.stop - table.start) :]
            step.page_table_updates.append(PageTableUpdate(sent.seq_id, known.cache_group, table.start, new_pages))
            known.start = table.start
            known.stop = stop


def _add_tokens(step: StepInput, seq_id: int, scheduled: ScheduledSequence, future_sample: int | None) -> None:
    """Adds the tokens that the step computes of a sequence. `future_sample` is set if its token is still unknown."""
    start = scheduled.start
    stop = scheduled.stop
    step.seq_ids.append(seq_id)
    step.query_lens.append(stop - start)
    step.seq_lens.append(stop)
    if future_sample is None:
        step.input_ids += scheduled.sequence.token_ids[start:stop]
    else:
        step.future_tokens.append((len(step.input_ids), future_sample))
        step.input_ids.append(0)
    if scheduled.snapshot is not None:
        step.snapshots[seq_id] = scheduled.snapshot.page, scheduled.snapshot.num_tokens - start


def _add_prompt_logprobs(
    step: StepInput, sampling: SamplingInput, scheduled: ScheduledSequence, positions: range
) -> None:
    """Asks for the logits at these positions of the sequence added last, and for the next tokens' logprobs."""
    request = scheduled.sequence.request
    params = replace(request.params, logit_bias=b"")  # which plays no part in logprobs, and may be long
    next_token_ids = request.prompt[positions.start + 1 : positions.stop + 1]
    sampling.prompt_logprobs.append(PromptLogprobRequest(len(step.logits_indices), params, next_token_ids))
    row_of_position_0 = len(step.input_ids) - scheduled.stop
    step.logits_indices += range(row_of_position_0 + positions.start, row_of_position_0 + positions.stop)


def _add_sample(step: StepInput, sampling: SamplingInput, seq_id: int, scheduled: ScheduledSequence) -> None:
    """Asks for the last logits of the sequence that was added last, and for a token of each of its choices."""
    sampling.seq_ids.append(seq_id)
    sampling.logits_rows.append(len(step.logits_indices))
    sampling.positions.append(scheduled.stop)
    sampling.num_choices.append(len(scheduled.choices))
    if scheduled.sequence.grammar_mask:
        sampling.grammar_masks[seq_id] = scheduled.sequence.grammar_mask
    step.logits_indices.append(len(step.input_ids) - 1)


def _describe_for_sampler(
    seq_id: int, scheduled: ScheduledSequence, bias_indices: dict[bytes, int]
) -> NewSampledSequence:
    """All that the sampler keeps of a sequence. Its logit bias joins `bias_indices`, unless that has it already."""
    sequence = scheduled.sequence
    params = sequence.request.params
    bias_index = None
    if params.logit_bias:
        bias_index = bias_indices.setdefault(params.packed_bias, len(bias_indices))
        params = replace(params, logit_bias=b"")
    return NewSampledSequence(
        seq_id=seq_id,
        params=params,
        seed=sequence.seed,
        choice=sequence.choice,
        num_prompt_tokens=len(sequence.request.prompt),
        history=sequence.token_ids[: scheduled.stop - 1] if params.needs_token_history else [],
        logit_bias_index=bias_index,
    )
