"""The pages of a step that verifies drafts.

Attention needs no rollback: the keys and values of rejected drafts lie beyond `num_computed_tokens`, and the next step
overwrites them. Recurrent state cannot be taken back, so each draft's row leaves its state in a page of its own, and
the page of the last accepted draft becomes the sequence's.
"""

from itertools import takewhile

from pdserve.sampling.params import SampledToken
from pdserve.scheduler.cache_manager import CacheManager
from pdserve.scheduler.output import ScheduledSequence, SchedulerOutput
from pdserve.scheduler.sequence import PageTable, Sequence
from pdserve.state.layout import CacheGroup

UNKNOWN_DRAFT = -2
"""Stands for a draft that a step in flight is drawing, or could not draw. No sample equals it, even a failed one."""


def add_drafts(output: SchedulerOutput, cache_manager: CacheManager, max_drafts: int) -> None:
    """Lengthen a step's decodes by their drafts, at most `max_drafts` in all. They take only spare pages."""
    with_drafts = [index for index, entry in enumerate(output.scheduled) if _verifiable_drafts(entry)]
    with_drafts.sort(key=lambda index: len(_verifiable_drafts(output.scheduled[index])))
    for num_done, index in enumerate(with_drafts):
        entry = output.scheduled[index]
        even_share = max_drafts // (len(with_drafts) - num_done)  # the shortest go first, and leave the rest to others
        drafts = _verifiable_drafts(entry)[:even_share]

        state_pages = []
        recurrent = cache_manager.ledger.get(CacheGroup.RECURRENT)
        if recurrent is not None:
            drafts = drafts[: recurrent.num_available]
        while drafts and not cache_manager.grow(entry.sequence, entry.stop + len(drafts)):
            drafts.pop()
        if recurrent is not None:
            state_pages = recurrent.allocate(len(drafts))

        stop = entry.stop + len(drafts)
        output.scheduled[index] = entry._replace(
            stop=stop, draft_token_ids=tuple(drafts), draft_state_pages=tuple(state_pages)
        )
        entry.sequence.num_launched_tokens = stop
        max_drafts -= len(drafts)


def _verifiable_drafts(entry: ScheduledSequence) -> list[int]:
    """A sequence's drafts, if the step computes just the token before them. Under a grammar, each needs a mask."""
    sequence = entry.sequence
    if not sequence.draft_token_ids or not entry.is_decode or entry.stop != len(sequence.token_ids):
        return []
    if sequence.request.grammar is not None:
        return sequence.draft_token_ids[: len(sequence.draft_masks)]
    return sequence.draft_token_ids


def note_future_drafts(output: SchedulerOutput, pending_drafts: dict[Sequence, int]) -> None:
    """Have a step take those of its drafts on the device that the step before is still drawing."""
    for entry in output.scheduled:
        if entry.draft_token_ids and entry.sequence in pending_drafts:
            output.future_drafts[entry.sequence] = pending_drafts[entry.sequence]


def fill_future_drafts(output: SchedulerOutput) -> None:
    """Put those drafts into a step that has run. The step that drew them is complete by now."""
    for index, entry in enumerate(output.scheduled if output.future_drafts else ()):
        if entry.sequence in output.future_drafts:
            drawn = tuple(entry.sequence.draft_token_ids[: len(entry.draft_token_ids)])
            output.scheduled[index] = entry._replace(draft_token_ids=drawn + entry.draft_token_ids[len(drawn) :])


def accepted_samples(entry: ScheduledSequence, samples: list[SampledToken]) -> list[SampledToken]:
    """Those of a sequence's samples that came from right input: up to the first that differs from its draft."""
    pairs = zip(samples, entry.draft_token_ids, strict=False)
    num_accepted = sum(1 for _ in takewhile(lambda pair: pair[0].id == pair[1], pairs))
    return samples[: num_accepted + 1]


def keep_draft_state(entry: ScheduledSequence, index: int, cache_manager: CacheManager) -> None:
    """Count an accepted draft as computed. It must already be the sequence's newest token."""
    sequence = entry.sequence
    if entry.draft_state_pages:
        allocator = cache_manager.ledger[CacheGroup.RECURRENT]
        table = PageTable([entry.draft_state_pages[index]])
        allocator.retain(table.pages)
        allocator.release(sequence.page_tables[CacheGroup.RECURRENT].pages)
        sequence.page_tables[CacheGroup.RECURRENT] = table
    cache_manager.advance(sequence, len(sequence.token_ids))


def release_draft_state(entry: ScheduledSequence, num_kept_tokens: int, cache_manager: CacheManager) -> None:
    """End a verification that has kept the state of the sequence's first `num_kept_tokens` tokens."""
    if entry.draft_state_pages:
        cache_manager.ledger[CacheGroup.RECURRENT].release(entry.draft_state_pages)
    cache_manager.complete_snapshot(entry, num_kept_tokens)
