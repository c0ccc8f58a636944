"""The simulated clock and its queue of events."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class SimulatedClock:
    """Calls each event at its time, without waiting. Events of one time keep the order in which they were added."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = count()
        self._stopped = False

    def at(self, time: float, event: Callable[..., object], *arguments: object) -> None:
        heappush(self._events, (time, next(self._order), event, arguments))

    def after(self, seconds: float, event: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + seconds, event, *arguments)

    def run(self) -> None:
        while self._events and not self._stopped:
            self.now, _, event, arguments = heappop(self._events)
            event(*arguments)

    def stop(self) -> None:
        self._stopped = True
