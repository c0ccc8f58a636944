"""From the scheduler's step to the plain numbers that every rank gets."""

from msgspec.structs import replace

from pdserve.runner.commands import StepInput
from pdserve.sampling.params import PromptLogprobRequest, SampleRequest
from pdserve.scheduler import ScheduledSequence, SchedulerOutput
from pdserve.state.layout import CacheGroup


def build_step_input(step: SchedulerOutput, page_size: int) -> StepInput:
    """The columns are those of `Batch`."""
    columns: list[list[int]] = [[], [], [0], [], [], [], [], []]
    tokens, positions, starts, lengths, outputs, states, snapshots, snapshot_rows = columns
    draws, carried, scorings = [], [], []
    for sequence, start, stop, choices, snapshot in step.scheduled:
        if sequence in step.future_tokens:
            carried.append((len(tokens), step.future_tokens[sequence]))
        tokens += [0] if sequence in step.future_tokens else sequence.token_ids[start:stop]
        positions += range(start, stop)
        starts.append(len(tokens))
        lengths.append(stop)
        if CacheGroup.RECURRENT in sequence.page_tables:
            states += sequence.page_tables[CacheGroup.RECURRENT].pages
            snapshots.append(-1 if snapshot is None else snapshot.page)
            snapshot_rows.append((stop if snapshot is None else snapshot.num_tokens) - start)
        params, prompt = sequence.request.params, sequence.request.prompt
        if rows := step.prompt_logprob_rows.get(sequence):
            unbiased = replace(params, logit_bias=b"")  # which plays no part in logprobs, and may be long
            scorings.append(PromptLogprobRequest(len(outputs), unbiased, prompt[rows.start + 1 : rows.stop + 1]))
            outputs += range(len(tokens) - stop + rows.start, len(tokens) - stop + rows.stop)
        if choices:
            history = list(sequence.token_ids) if params.has_penalties else []
            draw = SampleRequest(
                len(outputs),
                params,
                sequence.seed,
                choices[0],
                stop,
                len(prompt),
                history,
                sequence.grammar_mask or b"",
            )
            draws.append((draw, len(choices)))
            outputs.append(len(tokens) - 1)
    slots, page_starts, pages = _tables(step.scheduled, CacheGroup.FULL, page_size)
    batch = [tokens, positions, slots, starts, lengths, page_starts, pages, outputs]
    batch += [*_tables(step.scheduled, CacheGroup.WINDOW, page_size), states, snapshots, snapshot_rows]
    return StepInput(batch, step.pages_to_zero, step.pages_to_copy, draws, carried, scorings)


def _tables(entries: list[ScheduledSequence], arena: CacheGroup, size: int) -> tuple[list[int], list[int], list[int]]:
    slots: list[int] = []
    page_starts: list[int] = []
    pages: list[int] = []
    for sequence, start, stop, _, _ in entries:
        if (span := sequence.page_tables.get(arena)) is not None:
            slots += [span.pages[at // size - span.start] * size + at % size for at in range(start, stop)]
            page_starts.append(len(pages) - span.start)
            pages += span.pages
    return slots, page_starts, pages
