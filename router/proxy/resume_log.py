"""Keeps each request's resume log, from which another worker can continue its answer, within a bound on memory."""

from collections import Counter
from dataclasses import dataclass

from router.protocol.stream import MAX_RESUME_LOG_BYTES, TOKEN_LINE

SHARED_BYTES = 1 << 30
OWN_BYTES = 64 << 10  # which each request has beside that, so that large neighbours cannot cost it its failover


@dataclass
class ResumeLogBudget:
    """The bytes that the logs of all requests share."""

    free_bytes: int = SHARED_BYTES


class ResumeLogBuffer:
    """The log lines of the events that one client has been sent. The balancer stores them without parsing them."""

    def __init__(self, budget: ResumeLogBudget) -> None:
        self.lines = bytearray()
        self.dropped = False  # it grew too large. The answer goes on, but can no longer change workers.
        self._budget = budget
        self._capacity = OWN_BYTES
        self._num_checked_bytes = 0

    def append(self, lines: bytes) -> None:
        self.lines += lines
        if len(self.lines) > self._capacity:
            self._grow_or_drop()

    def _grow_or_drop(self) -> None:
        extra_bytes = len(self.lines) - self._capacity + OWN_BYTES
        too_large = len(self.lines) > MAX_RESUME_LOG_BYTES - OWN_BYTES
        if self.dropped or too_large or extra_bytes > self._budget.free_bytes:
            self.dropped = True
            self.clear()
            self._capacity = 0  # so that further lines are dropped too
        else:
            self._budget.free_bytes -= extra_bytes
            self._capacity += extra_bytes

    def clear(self) -> None:
        """Frees the lines, and returns their memory to the budget."""
        self._budget.free_bytes += max(0, self._capacity - OWN_BYTES)
        self._capacity = OWN_BYTES
        self.lines.clear()

    def has_advanced(self) -> bool:
        """Whether a worker has survived a decode step since this was last asked.

        A first token needs only a prefill, so that takes two new tokens of one choice.
        """
        new_lines = self.lines[self._num_checked_bytes :][-OWN_BYTES:]
        self._num_checked_bytes = len(self.lines)
        tokens_by_choice = Counter(TOKEN_LINE.findall(new_lines))
        return any(count > 1 for count in tokens_by_choice.values())
