"""Limits the requests in flight. The rest wait in a queue, by priority and then by arrival."""

import asyncio
import bisect
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from router.errors import MALFORMED_JSON, RouteError
from router.settings import RouterSettings
from router.workers.models import ModelIndex

REQUESTS_PER_SEQUENCE = 4  # in flight for each that the workers can decode, as some are being prefilled or wait there
ASSUMED_SEQUENCES = 1024  # if the workers do not say how many that is
QUEUE_BYTES = 256 << 20
RECHECK_SECONDS = 0.25  # workers that join raise the limit, and tell nobody


class QueuedRequest(NamedTuple):
    sort_key: tuple[int, int]  # the negated priority, and the number of its arrival. The lowest goes first.
    body_size: int
    verdict: asyncio.Future[RouteError | None]  # None once it is admitted


class AdmissionQueue:
    """A request is in flight from `try_enter` or `wait_to_enter` until `leave`, through all its attempts."""

    def __init__(self, models: ModelIndex, settings: RouterSettings) -> None:
        self.num_in_flight = 0
        self.queue: list[QueuedRequest] = []  # sorted
        self._models = models
        self._settings = settings
        self._arrivals = itertools.count()
        self._queued_bytes = 0
        self._recheck_timer: asyncio.TimerHandle | None = None
        self._num_without_workers = 0
        self._bytes_without_workers = 0

    @property
    def limit(self) -> int:
        """The most requests in flight."""
        if self._settings.max_concurrent_requests:
            return self._settings.max_concurrent_requests
        return REQUESTS_PER_SEQUENCE * (self._models.max_running() or ASSUMED_SEQUENCES)

    def try_enter(self) -> bool:
        """Admits a request if there is room, and no other waits."""
        if self.queue or self.num_in_flight >= self.limit:
            return False
        self.num_in_flight += 1
        return True

    async def wait_to_enter(self, fields: Mapping[str, msgspec.Raw], body_size: int) -> None:
        """Queues a request until it is admitted. Raises a 429 if the queue is full, displaces it, or times out."""
        sort_key = (-_priority(fields), next(self._arrivals))
        request = QueuedRequest(sort_key, body_size, asyncio.get_running_loop().create_future())
        self._enqueue(request)
        timeout = self._settings.queue_timeout
        try:
            await asyncio.wait([request.verdict], timeout=timeout)
        except asyncio.CancelledError:
            if request.verdict.done() and request.verdict.result() is None:  # admitted just as its client left
                self.leave()
            raise
        finally:
            if not request.verdict.done():
                message = f"the cluster is overloaded: no place came free within {timeout or 0:g} s. Try again later."
                self._dequeue(bisect.bisect_left(self.queue, (sort_key,)), RouteError(429, message))
        refusal = request.verdict.result()
        if refusal is not None:
            raise refusal

    def leave(self) -> None:
        self.num_in_flight -= 1
        self._admit_queued()

    @contextmanager
    def waiting_for_workers(self, body_size: int) -> Iterator[None]:
        """Bounds the requests whose model has no workers yet. They wait apart, so that they hold up no other model."""
        too_many = self._num_without_workers >= self.limit + self._settings.queue_size
        if too_many or self._bytes_without_workers + body_size > QUEUE_BYTES:
            message = "no worker serves the model yet, and too many requests wait for one. Try again later."
            raise RouteError(429, message)
        self._num_without_workers += 1
        self._bytes_without_workers += body_size
        try:
            yield
        finally:
            self._num_without_workers -= 1
            self._bytes_without_workers -= body_size

    def _enqueue(self, request: QueuedRequest) -> None:
        self._admit_queued()
        queue = self.queue
        position = bisect.bisect(queue, request)

        # A full queue makes room from its end, but only among the requests that would come after this one.
        num_kept = len(queue)
        total_bytes = self._queued_bytes + request.body_size
        while num_kept >= self._settings.queue_size or total_bytes > QUEUE_BYTES:
            if num_kept == position:
                raise RouteError(429, "the cluster is overloaded, and its queue is full. Try again later.")
            num_kept -= 1
            total_bytes -= queue[num_kept].body_size
        message = "the cluster is overloaded, and a request of higher priority took this one's place. Try again later."
        while len(queue) > num_kept:
            self._dequeue(-1, RouteError(429, message))

        queue.insert(position, request)
        self._queued_bytes = total_bytes
        self._admit_queued()

    def _admit_queued(self) -> None:
        while self.queue and self.num_in_flight < self.limit:
            self.num_in_flight += 1
            self._dequeue(0, None)
        if self.queue and self._recheck_timer is None:
            self._recheck_timer = asyncio.get_running_loop().call_later(RECHECK_SECONDS, self._recheck)

    def _recheck(self) -> None:
        self._recheck_timer = None
        self._admit_queued()

    def _dequeue(self, position: int, refusal: RouteError | None) -> None:
        request = self.queue.pop(position)
        self._queued_bytes -= request.body_size
        request.verdict.set_result(refusal)


def _priority(fields: Mapping[str, msgspec.Raw]) -> int:
    try:
        priority: int | None = msgspec.json.decode(fields.get("priority", b"0"), type=int | None)
    except MALFORMED_JSON as error:
        raise RouteError(400, "priority must be a whole number") from error
    return priority or 0
