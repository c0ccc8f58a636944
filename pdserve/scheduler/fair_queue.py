"""A priority queue in which one request group cannot keep the others from the head."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pdserve.ipc.request import EngineRequest

Item = TypeVar("Item")

NUM_FAIR_SHARES = 16
"""While others wait, a request group is entitled to one in this many of a queue's turns and of a batch's places."""


@dataclass(eq=False, slots=True)
class QueueLane(Generic[Item]):
    """The items that one request group has in the queue, in order."""

    group_id: int
    priority: int
    items: OrderedDict[Item, None] = field(default_factory=OrderedDict)
    last_turn: int = -NUM_FAIR_SHARES  # the queue's count of turns when this lane was last served

    @property
    def first(self) -> Item:
        return next(iter(self.items))


class FairQueue(Generic[Item]):
    """Ordered by priority and then by arrival, except that a request group which has just had a turn lets others pass.

    An item can leave from anywhere at a constant cost.
    """

    def __init__(self) -> None:
        self._lane_of: dict[Item, QueueLane[Item]] = {}
        self._lanes: dict[int, OrderedDict[int, QueueLane[Item]]] = {}  # by priority and then by group, oldest first
        self._priorities: list[int] = []  # those in use, lowest first
        self._num_turns = 0

    def __len__(self) -> int:
        return len(self._lane_of)

    def __iter__(self) -> Iterator[Item]:
        return (item for lane in self.lanes() for item in lane.items)

    def lanes(self) -> Iterator[QueueLane[Item]]:
        """The lanes in the order in which they are to be served. The queue must not change meanwhile."""
        for priority in reversed(self._priorities):
            recently_served = []
            for lane in self._lanes[priority].values():
                if self._num_turns - lane.last_turn >= NUM_FAIR_SHARES - 1:
                    yield lane
                else:
                    recently_served.append(lane)
            yield from sorted(recently_served, key=lambda lane: lane.last_turn)

    def add(self, item: Item, request: EngineRequest, *, at_front: bool = False) -> None:
        """Queue an item with the priority and the group of its request.

        `at_front` puts it before the others of its group. If there are none, it goes before all of its priority.
        """
        if request.priority not in self._lanes:
            self._lanes[request.priority] = OrderedDict()
            insort(self._priorities, request.priority)
        lanes = self._lanes[request.priority]
        lane = lanes.get(request.group_id)
        if lane is None:
            lane = QueueLane(request.group_id, request.priority)
            lanes[request.group_id] = lane
            lanes.move_to_end(request.group_id, last=not at_front)
        lane.items[item] = None
        lane.items.move_to_end(item, last=not at_front)
        self._lane_of[item] = lane

    def serve(self, item: Item) -> None:
        """Remove an item, and count that as a turn of its request group."""
        self._num_turns += 1
        self._lane_of[item].last_turn = self._num_turns
        self.discard(item)

    def discard(self, item: Item) -> None:
        """Remove an item if it is in the queue, without counting a turn."""
        lane = self._lane_of.pop(item, None)
        if lane is None:
            return
        del lane.items[item]
        lanes = self._lanes[lane.priority]
        if not lane.items:
            del lanes[lane.group_id]
        if not lanes:
            del self._lanes[lane.priority]
            del self._priorities[bisect_left(self._priorities, lane.priority)]
