"""For the planner, which simulates a run of decode steps in one go."""

from bisect import bisect_right
from collections import Counter
from functools import partial

from pdserve.scheduler.scheduler import Scheduler
from pdserve.state.layout import CacheGroup


def num_pure_decode_steps(scheduler: Scheduler, *, queue_blocked: bool = False) -> int:
    """How many of the next steps only decode: in them no sequence is admitted, finishes or lacks a page.

    `queue_blocked`: the waiting sequences did not fit, and no page has been freed since.
    """
    if scheduler.is_preempting or (scheduler.waiting and not queue_blocked):
        return 0
    for sequence in scheduler.running:
        is_idle = not sequence.num_steps_in_flight and not sequence.paused
        if not (is_idle and sequence.is_decoding and sequence.num_output_tokens):
            return 0
    before_first_finish = min((sequence.num_remaining_tokens for sequence in scheduler.running), default=1) - 1
    if before_first_finish <= 0:
        return 0
    if not _runs_out_of_pages(scheduler, before_first_finish):
        return before_first_finish
    return bisect_right(range(1, before_first_finish), False, key=partial(_runs_out_of_pages, scheduler))


def fast_forward(scheduler: Scheduler, num_steps: int, token_id: int) -> None:
    """Take at most `num_pure_decode_steps` steps at once, as if each had sampled `token_id`."""
    for sequence in scheduler.running:
        stop = sequence.num_computed_tokens + num_steps
        scheduler.cache_manager.grow(sequence, stop)
        sequence.token_ids += [token_id] * num_steps
        scheduler.cache_manager.advance(sequence, stop)
    scheduler.counts["generated_tokens"] += num_steps * len(scheduler.running)


def _runs_out_of_pages(scheduler: Scheduler, num_steps: int) -> bool:
    """Whether the running sequences need more pages for this many decode steps than are available."""
    num_missing: Counter[CacheGroup] = Counter()
    for sequence in scheduler.running:
        missing = scheduler.cache_manager.missing_pages(sequence, sequence.num_computed_tokens + num_steps)
        for cache_group, count in missing.items():
            num_missing[cache_group] += count
    return any(count > scheduler.ledger[cache_group].num_available for cache_group, count in num_missing.items())
