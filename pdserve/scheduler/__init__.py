"""Decides what each step computes. Pure: no tensor, thread or clock."""

from pdserve.scheduler.scheduler import Scheduler
from pdserve.scheduler.sequence import ScheduledSequence, SchedulerOutput, Sequence

__all__ = ["ScheduledSequence", "Scheduler", "SchedulerOutput", "Sequence"]
