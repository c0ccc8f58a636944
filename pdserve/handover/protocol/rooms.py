"""What a sender remembers of rooms and attempts that are over, so that late messages are harmless."""

from bisect import bisect_right
from enum import Enum, auto
from typing import NamedTuple

from pdserve.errors import Failure

MAX_REJECTED_ROOMS = 1 << 16


def room_in_use(room: int) -> Failure:
    """The failure of a request whose room another request has, on either side."""
    return Failure(409, f"bootstrap_room {room} is in use by another request")


class HandoverSide(Enum):
    """The two things that must meet in a sender's room."""

    SENDER = auto()  # the HTTP request at this worker
    RECEIVER = auto()  # a peer's Ask


class _Rejection(NamedTuple):
    failed_side: HandoverSide
    failure: Failure
    deadline: float


class RejectedRooms:
    """Rooms in which one side failed before the other came. The other side collects the cause, and so does not wait."""

    def __init__(self) -> None:
        self._rooms: dict[int, _Rejection] = {}  # oldest first

    def remember(self, room: int, failed_side: HandoverSide, failure: Failure, deadline: float) -> None:
        """Keep a failure until the other side comes, or until the deadline."""
        earlier = self._rooms.pop(room, None)
        if earlier is None or earlier.failed_side is failed_side:  # otherwise both sides have failed, and know it
            self._rooms[room] = _Rejection(failed_side, failure, deadline)
        if len(self._rooms) > MAX_REJECTED_ROOMS:
            oldest = next(iter(self._rooms))
            del self._rooms[oldest]

    def collect(self, room: int, arriving_side: HandoverSide) -> Failure | None:
        """Forget a room, and return the failure of its other side if there was one."""
        rejection = self._rooms.pop(room, None)
        if rejection is None or rejection.failed_side is arriving_side:
            return None
        return rejection.failure

    def expire(self, now: float) -> None:
        """Forget the rooms whose deadline has passed."""
        while self._rooms:
            oldest = next(iter(self._rooms))
            if self._rooms[oldest].deadline > now:
                break
            del self._rooms[oldest]


class SeenAttempts:
    """A set of attempt numbers, kept as runs. A receiver counts up, so only a number never heard costs memory."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # in order: where a run starts, where it stops, where the next one starts

    def add(self, attempt: int) -> bool:
        """Add a number, and return whether it was new."""
        edges = self._edges
        index = bisect_right(edges, attempt)
        if index % 2:  # between a start and its stop
            return False
        joins_previous = index > 0 and edges[index - 1] == attempt
        joins_next = index < len(edges) and edges[index] == attempt + 1
        if joins_previous and joins_next:
            del edges[index - 1 : index + 1]
        elif joins_previous:
            edges[index - 1] = attempt + 1
        elif joins_next:
            edges[index] = attempt
        else:
            edges[index:index] = [attempt, attempt + 1]
        return True
