"""What workers have said of an answer so far, from which another worker can continue it."""

import re
from collections import Counter
from dataclasses import dataclass

MAX_BYTES = 256 << 20  # for one request, which is all that a worker takes
SHARED_BYTES = 1 << 30
OWN_BYTES = 64 << 10  # which each request has beside that, so that large neighbours cannot cost it its failover
CHOICE = re.compile(rb"^:(\d+) ", re.MULTILINE)


@dataclass
class ResumeLogBudget:
    left: int = SHARED_BYTES


class ResumeLogBuffer:
    def __init__(self, allowance: ResumeLogBudget) -> None:
        self.lines = bytearray()
        self.dropped = False
        self._allowance, self._room, self._seen = allowance, OWN_BYTES, 0

    def add(self, lines: bytes) -> None:
        self.lines += lines
        if len(self.lines) > self._room:
            more = len(self.lines) - self._room + OWN_BYTES
            if self.dropped or len(self.lines) > MAX_BYTES - OWN_BYTES or more > self._allowance.left:
                self.dropped = True
                self.clear()
                self._room = 0
            else:
                self._allowance.left -= more
                self._room += more

    def clear(self) -> None:
        self._allowance.left += max(0, self._room - OWN_BYTES)
        self._room = OWN_BYTES
        self.lines.clear()

    def advanced(self) -> bool:
        """Whether a worker has survived a decode step since this was last asked. A first token needs only a prefill."""
        fresh, self._seen = self.lines[self._seen :][-OWN_BYTES:], len(self.lines)
        return any(count > 1 for count in Counter(CHOICE.findall(fresh)).values())
