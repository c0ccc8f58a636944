"""A queue with priorities, which an item can leave from anywhere at a constant cost."""

from bisect import bisect_left, insort
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Queue(Generic[Item]):
    def __init__(self) -> None:
        self._items: dict[int, dict[Item, None]] = {}  # oldest first
        self._priorities: list[int] = []  # those in use, in order

    def __bool__(self) -> bool:
        return bool(self._priorities)

    @property
    def first(self) -> Item:
        return next(iter(self._items[self._priorities[-1]]))

    def add(self, item: Item, priority: int) -> None:
        if priority not in self._items:
            insort(self._priorities, priority)
        self._items.setdefault(priority, {})[item] = None

    def discard(self, item: Item, priority: int) -> None:
        if item in (items := self._items.get(priority, {})):
            del items[item]
            if not items:
                del self._items[priority], self._priorities[bisect_left(self._priorities, priority)]
