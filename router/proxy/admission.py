"""How many requests are in flight, and the queue of those that wait for a place."""

import asyncio
import bisect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from router.errors import RouteError
from router.http.body import MALFORMED
from router.workers.registry import WorkerRegistry

PER_SEQUENCE = 4  # places for each sequence that the workers can run, as some are being prefilled or wait there
UNKNOWN_CAPACITY = 1024
QUEUE_BYTES = 256 << 20
RECHECK_SECONDS = 0.25  # workers that join bring places, and tell nobody


class QueuedRequest(NamedTuple):
    rank: tuple[int, int]  # the lowest goes first
    size: int
    turn: asyncio.Future[RouteError | None]


class AdmissionQueue:
    def __init__(self, fleet: WorkerRegistry) -> None:
        self.in_flight = 0
        self.queue: list[QueuedRequest] = []
        self._fleet, self._arrivals, self._bytes = fleet, itertools.count(), 0
        self._recheck: asyncio.TimerHandle | None = None
        self._unserved = self._unserved_bytes = 0

    @property
    def limit(self) -> int:
        fleet = self._fleet
        return fleet.settings.max_concurrent_requests or PER_SEQUENCE * (fleet.capacity() or UNKNOWN_CAPACITY)

    def enter(self) -> bool:
        if self.queue or self.in_flight >= self.limit:
            return False
        self.in_flight += 1
        return True

    def leave(self) -> None:
        self.in_flight -= 1
        self._promote()

    @contextmanager
    def lobby(self, size: int) -> Iterator[None]:
        """For a request whose model has no workers yet, which must not keep other models' requests from a place."""
        if self._unserved >= self.limit + self._fleet.settings.queue_size or self._unserved_bytes + size > QUEUE_BYTES:
            raise RouteError(
                429, "no worker serves the model yet, and too many requests wait for one. Try again later."
            )
        self._unserved, self._unserved_bytes = self._unserved + 1, self._unserved_bytes + size
        try:
            yield
        finally:
            self._unserved, self._unserved_bytes = self._unserved - 1, self._unserved_bytes - size

    async def wait(self, fields: dict[str, msgspec.Raw], size: int) -> None:
        """Enters, or raises a 429."""
        waiter = QueuedRequest(
            (-_priority(fields), next(self._arrivals)), size, asyncio.get_running_loop().create_future()
        )
        self._join(waiter)
        seconds = self._fleet.settings.queue_timeout
        try:
            await asyncio.wait([waiter.turn], timeout=seconds)
        except asyncio.CancelledError:
            if waiter.turn.done() and waiter.turn.result() is None:
                self.leave()
            raise
        finally:
            if not waiter.turn.done():
                late = f"the cluster is overloaded: no place came free within {seconds or 0:g} s. Try again later."
                self._dismiss(bisect.bisect_left(self.queue, (waiter.rank,)), RouteError(429, late))
        if (refusal := waiter.turn.result()) is not None:
            raise refusal

    def _join(self, waiter: QueuedRequest) -> None:
        self._promote()
        queue, place = self.queue, bisect.bisect(self.queue, waiter)
        count, size = len(queue), self._bytes + waiter.size
        while count >= self._fleet.settings.queue_size or size > QUEUE_BYTES:
            if count == place:
                raise RouteError(429, "the cluster is overloaded, and its queue is full. Try again later.")
            count -= 1
            size -= queue[count].size
        while len(queue) > count:
            said = "the cluster is overloaded, and a request of higher priority took this one's place. Try again later."
            self._dismiss(-1, RouteError(429, said))
        queue.insert(place, waiter)
        self._bytes = size
        self._promote()

    def _promote(self) -> None:
        while self.queue and self.in_flight < self.limit:
            self.in_flight += 1
            self._dismiss(0, None)
        if self.queue and self._recheck is None:
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._recheck = None
        self._promote()

    def _dismiss(self, place: int, refusal: RouteError | None) -> None:
        waiter = self.queue.pop(place)
        self._bytes -= waiter.size
        waiter.turn.set_result(refusal)


def _priority(fields: dict[str, msgspec.Raw]) -> int:
    try:
        priority: int | None = msgspec.json.decode(fields.get("priority", b"0"), type=int | None)
    except MALFORMED as error:
        raise RouteError(400, "priority must be a whole number") from error
    return priority or 0
