"""Decides what each step computes. Pure: no tensor, thread or clock."""

from pdserve.scheduler.scheduler import Scheduler
from pdserve.scheduler.sequence import Entry, Sequence, Step

__all__ = ["Entry", "Scheduler", "Sequence", "Step"]
