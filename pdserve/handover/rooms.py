"""What a sender remembers of rooms and attempts that are over, so that late messages are harmless."""

from enum import Enum, auto

from pdserve.errors import Failure

MOST_REMEMBERED = 1 << 16


class Leg(Enum):
    SENDER = auto()  # the HTTP request at this worker
    RECEIVER = auto()  # a peer's Ask


class RejectedRooms:
    """Rooms in which one leg failed before the other came. The other leg collects the cause."""

    def __init__(self) -> None:
        self._rooms: dict[int, tuple[Leg, Failure, float]] = {}  # oldest first

    def remember(self, room: int, failed: Leg, failure: Failure, deadline: float) -> None:
        earlier = self._rooms.pop(room, None)
        if earlier is None or earlier[0] is failed:  # otherwise both legs know
            self._rooms[room] = (failed, failure, deadline)
        if len(self._rooms) > MOST_REMEMBERED:
            del self._rooms[next(iter(self._rooms))]

    def collect(self, room: int, arriving: Leg) -> Failure | None:
        failed, failure, _ = self._rooms.pop(room, (arriving, None, 0.0))
        return None if failed is arriving else failure

    def expire(self, now: float) -> None:
        while self._rooms and self._rooms[oldest := next(iter(self._rooms))][2] <= now:
            del self._rooms[oldest]


class SeenAttempts:
    """A set of attempt numbers that stays small, since a receiver counts up from 0."""

    def __init__(self) -> None:
        self._below = 0
        self._above: set[int] = set()

    def add(self, attempt: int) -> bool:
        """Whether it was new."""
        if attempt < self._below or attempt in self._above:
            return False
        self._above.add(attempt)
        while self._below in self._above:
            self._above.remove(self._below)
            self._below += 1
        return True
