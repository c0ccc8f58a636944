"""From the scheduler's step to the plain numbers that every rank gets."""

from msgspec.structs import replace

from pdserve.rank.orders import Work
from pdserve.sampling.params import Draw, Scoring
from pdserve.scheduler import Entry, Step
from pdserve.state.layout import Arena


def work_for(step: Step, page_size: int) -> Work:
    """The columns are those of `Batch`."""
    columns: list[list[int]] = [[], [], [0], [], [], [], [], []]
    tokens, positions, starts, lengths, outputs, states, snapshots, snapshot_rows = columns
    draws, carried, scorings = [], [], []
    for sequence, start, stop, choices, snapshot in step.entries:
        if sequence in step.carried:
            carried.append((len(tokens), step.carried[sequence]))
        tokens += [0] if sequence in step.carried else sequence.tokens[start:stop]
        positions += range(start, stop)
        starts.append(len(tokens))
        lengths.append(stop)
        if Arena.SLOT in sequence.spans:
            states += sequence.spans[Arena.SLOT].pages
            snapshots.append(-1 if snapshot is None else snapshot.page)
            snapshot_rows.append((stop if snapshot is None else snapshot.tokens) - start)
        params, prompt = sequence.request.params, sequence.request.prompt
        if rows := step.scored.get(sequence):
            unbiased = replace(params, logit_bias=b"")  # which plays no part in logprobs, and may be long
            scorings.append(Scoring(len(outputs), unbiased, prompt[rows.start + 1 : rows.stop + 1]))
            outputs += range(len(tokens) - stop + rows.start, len(tokens) - stop + rows.stop)
        if choices:
            history = list(sequence.tokens) if params.penalizes else []
            draw = Draw(
                len(outputs), params, sequence.seed, choices[0], stop, len(prompt), history, sequence.mask or b""
            )
            draws.append((draw, len(choices)))
            outputs.append(len(tokens) - 1)
    slots, page_starts, pages = _tables(step.entries, Arena.FULL, page_size)
    batch = [tokens, positions, slots, starts, lengths, page_starts, pages, outputs]
    batch += [*_tables(step.entries, Arena.WINDOW, page_size), states, snapshots, snapshot_rows]
    return Work(batch, step.zeros, step.copies, draws, carried, scorings)


def _tables(entries: list[Entry], arena: Arena, size: int) -> tuple[list[int], list[int], list[int]]:
    slots: list[int] = []
    page_starts: list[int] = []
    pages: list[int] = []
    for sequence, start, stop, _, _ in entries:
        if (span := sequence.spans.get(arena)) is not None:
            slots += [span.pages[at // size - span.first] * size + at % size for at in range(start, stop)]
            page_starts.append(len(pages) - span.first)
            pages += span.pages
    return slots, page_starts, pages
