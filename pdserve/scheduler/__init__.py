"""Decides what each step computes, and which pages of the KV cache it uses. Pure: no tensor, thread or clock.

    scheduler.py      continuous batching: decode, chunked prefill, admission and preemption. Start here.
    sequence.py       what the scheduler knows of one choice of a request
    output.py         what it hands to the engine for one step
    cache_manager.py  allocates and frees a sequence's pages, and publishes them to the prefix cache
    prefix_match.py   finds a sequence's longest prefix in the prefix cache
    policy.py         who is admitted next, and who gives way
    fair_queue.py     the waiting queue
    fair_shares.py    how much of the batch and of the pool each request group holds
    fast_forward.py   many decode steps at once, for the planner
    verification.py   adds draft tokens to a step, and keeps the state of those that are accepted
    speculation/      speculative decoding, and where its draft tokens come from

A *request group* is all the prompts and choices of one HTTP request. They count as one when the worker is shared out.
"""

from pdserve.scheduler.output import ScheduledSequence, SchedulerOutput
from pdserve.scheduler.scheduler import Scheduler
from pdserve.scheduler.sequence import Sequence

__all__ = ["ScheduledSequence", "Scheduler", "SchedulerOutput", "Sequence"]
