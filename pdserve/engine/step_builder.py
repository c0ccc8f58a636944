"""Turns the scheduler's output into the step input that ranks get, which holds only what they do not know yet."""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve.runner.step_input import DrafterInput, PageTableUpdate, StepInput
from pdserve.sampling.inputs import NewSampledSequence, PromptLogprobRequest, SamplingInput
from pdserve.scheduler import ScheduledSequence, SchedulerOutput, Sequence
from pdserve.scheduler.output import DraftingSequence
from pdserve.scheduler.sequence import PageTable
from pdserve.state.layout import CacheGroup


@dataclass(slots=True)
class _SentTable:
    """One of a sequence's page tables, and which part of it the ranks have."""

    table: PageTable
    start: int = 0
    stop: int = 0


@dataclass(slots=True)
class _SentSequence:
    """What the ranks have been told of a sequence."""

    seq_id: int
    page_tables: dict[CacheGroup, PageTable]  # the sequence's own, which it replaces when it gives up its pages
    tables: dict[CacheGroup, _SentTable] = field(default_factory=dict)
    num_sampler_tokens: int | None = None  # the length of the sampler's history of it, once the sampler knows it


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
            sent = self._send_page_tables(step, sequence)
            _add_tokens(step, sent.seq_id, scheduled, scheduler_output.future_tokens.get(sequence))
            if sequence in scheduler_output.future_drafts:
                _add_future_drafts(step, scheduled, scheduler_output.future_drafts[sequence])
            if sequence in scheduler_output.prompt_logprob_rows:
                _add_prompt_logprobs(step, sampling, scheduled, scheduler_output.prompt_logprob_rows[sequence])
            if scheduled.choices:
                num_tokens = scheduled.stop - len(scheduled.draft_token_ids)
                _update_sampler(sampling, sent, sequence, num_tokens - 1, bias_indices)
                _add_sample(step, sampling, sent.seq_id, scheduled)
                sent.num_sampler_tokens = num_tokens  # a sample adds its input token

        if scheduler_output.drafting:
            step.drafter = DrafterInput()
            step.drafter_only = not scheduler_output.scheduled
            for drafting in scheduler_output.drafting:
                sequence = drafting.sequence
                sent = self._send_page_tables(step, sequence)
                _add_drafting(step.drafter, sent.seq_id, drafting)
                if drafting.num_drafts:
                    _update_sampler(sampling, sent, sequence, len(sequence.token_ids) - 1, bias_indices)
                    if sequence.grammar_mask:
                        sampling.grammar_masks[sent.seq_id] = sequence.grammar_mask
        sampling.logit_biases.extend(bias_indices)
        return step

    def take_released(self) -> list[int]:
        """The ids of the sequences that have given up their pages since the last call. The ranks must forget them.

        They have finished, left for another worker or been preempted. One that has been admitted again has new tables.
        """
        released = [sequence for sequence, sent in self._sent.items() if sequence.page_tables is not sent.page_tables]
        return [self._sent.pop(sequence).seq_id for sequence in released]

    def _send_page_tables(self, step: StepInput, sequence: Sequence) -> _SentSequence:
        """Brings the ranks' page tables of a sequence up to date. One that they do not know gets its id."""
        sent = self._sent.get(sequence)
        if sent is None:
            sent = self._sent[sequence] = _SentSequence(next(self._seq_ids), sequence.page_tables)
        _add_page_table_updates(step, sent, sequence.page_tables)
        if sequence.draft_state is not None:
            _add_page_table_updates(step, sent, sequence.draft_state.page_tables)
        return sent


def match_drafter_passes(steps: list[StepInput]) -> None:
    """Gives the steps of replicas that share their experts the same forward passes, some of which may be empty."""
    num_passes = max((step.drafter.num_passes for step in steps if step.drafter is not None), default=0)
    if not num_passes:
        return
    drafter_only = not any(step.seq_ids for step in steps)
    for step in steps:
        step.drafter_only = drafter_only
        step.drafter = step.drafter or DrafterInput()
        step.drafter.num_passes = num_passes


def _add_page_table_updates(step: StepInput, sent: _SentSequence, tables: dict[CacheGroup, PageTable]) -> None:
    """Adds the pages that a sequence has taken since its last step, and where its sliding window starts."""
    for cache_group, table in tables.items():
        known = sent.tables.get(cache_group)
        stop = table.start + len(table.pages)
        if known is None or known.table is not table:
            update = PageTableUpdate(sent.seq_id, cache_group, table.start, list(table.pages), known is not None)
        elif stop != known.stop or table.start != known.start:
            new_pages = table.pages[max(0, known.stop - table.start) :]
            update = PageTableUpdate(sent.seq_id, cache_group, table.start, new_pages)
        else:
            continue
        step.page_table_updates.append(update)
        sent.tables[cache_group] = _SentTable(table, table.start, stop)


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
    if scheduled.draft_token_ids:
        step.input_ids += scheduled.draft_token_ids
        step.num_drafts[seq_id] = len(scheduled.draft_token_ids)
        if scheduled.draft_state_pages:
            step.draft_state_pages[seq_id] = list(scheduled.draft_state_pages)
    if scheduled.snapshot is not None:
        step.snapshots[seq_id] = scheduled.snapshot.page, scheduled.snapshot.num_tokens - start


def _add_future_drafts(step: StepInput, scheduled: ScheduledSequence, drafting_index: int) -> None:
    """Says that the drafts of the sequence added last are those of an entry in the step before."""
    num_drafts = len(scheduled.draft_token_ids)
    first_row = len(step.input_ids) - num_drafts
    step.future_drafts += [(first_row + depth, drafting_index, depth) for depth in range(num_drafts)]


def _add_drafting(drafter: DrafterInput, seq_id: int, drafting: DraftingSequence) -> None:
    """Adds the tokens that the drafter computes of a sequence. A head takes each position's next token."""
    sequence = drafting.sequence
    assert sequence.draft_state is not None
    lookahead = int(CacheGroup.HIDDEN in sequence.draft_state.page_tables)
    drafter.seq_ids.append(seq_id)
    drafter.query_lens.append(drafting.stop - drafting.start)
    drafter.seq_lens.append(drafting.stop)
    drafter.num_drafts.append(drafting.num_drafts)
    drafter.min_confidences.append(drafting.min_confidence)
    drafter.input_ids += sequence.token_ids[drafting.start + lookahead : drafting.stop + lookahead]
    drafter.num_passes = max(drafter.num_passes, drafting.num_drafts)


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
    """Asks for the last logits of the sequence that was added last, and for a token of each of its choices.

    With drafts, it asks for the logits of the token before them and of each draft, and for a token from each.
    """
    sequence = scheduled.sequence
    num_drafts = len(scheduled.draft_token_ids)
    sampling.seq_ids.append(seq_id)
    sampling.logits_rows.append(len(step.logits_indices))
    sampling.positions.append(scheduled.stop - num_drafts)
    sampling.num_choices.append(len(scheduled.choices))
    if sequence.grammar_mask:
        sampling.grammar_masks[seq_id] = sequence.grammar_mask
    if num_drafts:
        sampling.num_drafts[seq_id] = num_drafts
        if sequence.grammar_mask:
            sampling.draft_masks[seq_id] = sequence.draft_masks[:num_drafts]
    step.logits_indices += range(len(step.input_ids) - 1 - num_drafts, len(step.input_ids))


def _update_sampler(
    sampling: SamplingInput, sent: _SentSequence, sequence: Sequence, num_tokens: int, bias_indices: dict[bytes, int]
) -> None:
    """Tells the sampler what it lacks of a sequence and of its first `num_tokens` tokens."""
    if sent.num_sampler_tokens is None:
        sampling.new_sequences.append(_describe_for_sampler(sent.seq_id, sequence, num_tokens, bias_indices))
    elif sent.num_sampler_tokens < num_tokens and sequence.request.params.needs_token_history:
        sampling.accepted_drafts[sent.seq_id] = sequence.token_ids[sent.num_sampler_tokens : num_tokens]
    sent.num_sampler_tokens = num_tokens


def _describe_for_sampler(
    seq_id: int, sequence: Sequence, num_tokens: int, bias_indices: dict[bytes, int]
) -> NewSampledSequence:
    """All that the sampler keeps of a sequence. Its logit bias joins `bias_indices`, unless that has it already."""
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
        history=sequence.token_ids[:num_tokens] if params.needs_token_history else [],
        logit_bias_index=bias_index,
    )
