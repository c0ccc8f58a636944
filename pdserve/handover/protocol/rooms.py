"""What a sender remembers of rooms and attempts that are over, so that late messages are harmless."""

from bisect import bisect_right
from enum import Enum, auto

from pdserve.errors import Failure

MAX_REJECTED_ROOMS = 1 << 16


class HandoverSide(Enum):
    SENDER = auto()  # the HTTP request at this worker
    RECEIVER = auto()  # a peer's Ask


class RejectedRooms:
    """Rooms in which one leg failed before the other came. The other leg collects the cause."""

    def __init__(self) -> None:
        self._rooms: dict[int, tuple[HandoverSide, Failure, float]] = {}  # oldest first

    def remember(self, room: int, failed: HandoverSide, failure: Failure, deadline: float) -> None:
        earlier = self._rooms.pop(room, None)
        if earlier is None or earlier[0] is failed:  # otherwise both legs know
            self._rooms[room] = (failed, failure, deadline)
        if len(self._rooms) > MAX_REJECTED_ROOMS:
            del self._rooms[next(iter(self._rooms))]

    def collect(self, room: int, arriving: HandoverSide) -> Failure | None:
        failed, failure, _ = self._rooms.pop(room, (arriving, None, 0.0))
        return None if failed is arriving else failure

    def expire(self, now: float) -> None:
        while self._rooms and self._rooms[oldest := next(iter(self._rooms))][2] <= now:
            del self._rooms[oldest]


class SeenAttempts:
    """A set of attempt numbers, kept as runs. A receiver counts up, so only a number never heard costs memory."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # in order: where a run starts, where it stops, where the next starts

    def add(self, attempt: int) -> bool:
        """Whether it was new."""
        edges = self._edges
        at = bisect_right(edges, attempt)
        if at % 2:
            return False
        joins_last = at > 0 and edges[at - 1] == attempt
        joins_next = at < len(edges) and edges[at] == attempt + 1
        edges[at - joins_last : at + joins_next] = [attempt] * (not joins_last) + [attempt + 1] * (not joins_next)
        return True
