"""The memory budget and the deadline for request bodies, on the balancer and on workers.

A body counts from its first byte until it is released. Bodies compete only within their size class, so large ones
cannot crowd out ordinary ones. When a class is full, uploads that have stalled give way, and then requests whose
clients have stopped reading.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from router.guards.refusal import RefusedError

PROGRESS_BYTES = 64 << 10  # less is no progress, or a byte now and then would keep an upload alive
STALL_SECONDS = 30.0  # without progress
UPLOAD_SECONDS = 300.0  # for a whole body
UNREAD_SECONDS = 30.0  # for which a client may leave its answer unread while others need its body's memory
TINY_BYTES = 4 << 10
"""Such a body counts only while it arrives. After that, the limits on the number of requests bound its memory."""
FULL_MESSAGE = "the server holds too many request bodies of this size. Try again later, or raise --max-body-memory."


@dataclass
class SizeClass:
    """The part of the budget for bodies up to a certain size."""

    largest_body: float
    limit: int  # bytes, for all its bodies together
    patience: float  # seconds without progress, after which an upload gives way if the class is full
    used: int = 0
    arriving: dict["Upload", float] = field(default_factory=dict)  # with the time of its last progress, oldest first
    unread: dict["Upload", float] = field(default_factory=dict)  # since when its client is waited for, oldest first

    def make_room(self, size: int, asking: "Upload") -> bool:
        """Ends overdue requests until `size` more bytes fit, and says whether they do. A lone body always fits."""
        while self.used and self.used + size > self.limit:
            if stalled := _overdue(self.arriving, self.patience, asking):
                stalled.give_way()
            elif unread := _overdue(self.unread, UNREAD_SECONDS, asking):
                unread.end_request()
            else:
                return False
        return True


def _overdue(since: dict["Upload", float], seconds: float, asking: "Upload") -> "Upload | None":
    """The oldest upload other than the one that is asking, if it has waited for this long."""
    oldest = next((upload for upload in since if upload is not asking), None)
    return oldest if oldest is not None and time.monotonic() - since[oldest] >= seconds else None


class BodyBudget:
    """The memory for the request bodies of one server, divided into size classes."""

    def __init__(self, total_bytes: int, request_timeout: float = math.inf) -> None:
        self.seconds = min(UPLOAD_SECONDS, request_timeout)
        self._control = SizeClass(math.inf, total_bytes // 64, patience=0)
        self._classes = (
            SizeClass(TINY_BYTES, total_bytes // 64, patience=0),
            SizeClass(64 << 10, total_bytes * 7 // 32, patience=0),
            SizeClass(1 << 20, total_bytes * 3 // 8, patience=1),
            SizeClass(math.inf, total_bytes * 3 // 8, patience=1),
        )

    @property
    def used(self) -> int:
        return sum(size_class.used for size_class in (self._control, *self._classes))

    def class_of(self, size: int, *, control: bool = False) -> SizeClass:
        """The class for a body. `control` routes take no prompt, and have a reserve that prompts cannot fill."""
        if control and size > TINY_BYTES:
            return self._control
        return next(size_class for size_class in self._classes if size <= size_class.largest_body)


class Upload:
    """One request's body, as a context manager. It counts against the budget until `release`, or the block's end."""

    __slots__ = ("_budget", "_class", "_control", "_counted", "_end", "_gave_way", "_partial", "_timeout")

    def __init__(self, budget: BodyBudget, *, control: bool = False) -> None:
        self._budget = budget
        self._control = control
        self._class: SizeClass | None = None
        self._counted = 0  # bytes, against that class
        self._end: Callable[[], None] | None = None  # while its client is waited for
        # While it is being received.
        self._partial: bytearray | None = None
        self._timeout: asyncio.Timeout | None = None
        self._gave_way = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def is_counted(self) -> bool:
        return self._counted > 0

    def count_whole(self, size: int) -> None:
        """Counts a body that has arrived all at once. Raises a 429."""
        if size > TINY_BYTES:
            self._count(size)

    def _count(self, size: int, declared: int = 0) -> SizeClass:
        """Counts the body at its present size, in the class of the size that it will have. Raises a 429."""
        size_class = self._budget.class_of(max(size, declared), control=self._control)
        if size_class is not self._class:
            self.release()
            self._class = size_class
        size_class.used -= self._counted
        self._counted = 0
        if size_class.used + size > size_class.limit and not size_class.make_room(size, self):
            raise RefusedError(429, FULL_MESSAGE)
        size_class.used += size
        self._counted = size
        return size_class

    async def receive(self, read: Callable[[], Awaitable[bytes]], declared: int, limit: int) -> bytearray:
        """Collects the body by calling `read` until that returns nothing. Raises a 408, a 413 or a 429."""
        check_size(declared, limit)
        body = self._partial = bytearray()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._budget.seconds
        size_at_progress = 0
        try:
            async with asyncio.timeout(min(STALL_SECONDS, self._budget.seconds)) as self._timeout:
                while (chunk := await read()) and not self._gave_way:
                    check_size(len(body) + len(chunk), limit)
                    arriving = self._count(len(body) + len(chunk), declared).arriving
                    body += chunk
                    del chunk  # or a stalled upload would hold it twice
                    # Progress puts it last among those that may have to give way, and extends its time.
                    if len(body) - size_at_progress >= PROGRESS_BYTES:
                        size_at_progress = len(body)
                        arriving.pop(self, None)
                        self._timeout.reschedule(min(deadline, loop.time() + STALL_SECONDS))
                    arriving.setdefault(self, time.monotonic())
            if self._gave_way:
                raise TimeoutError
        except BaseException as error:
            body.clear()  # the traceback refers to it
            self.release()
            if isinstance(error, TimeoutError):
                raise self._too_slow() from None
            raise
        finally:
            self._partial = self._timeout = None
        if len(body) <= TINY_BYTES:
            self.release()
        elif self._class is not None:
            self._class.arriving.pop(self, None)
        return body

    @contextmanager
    def waiting_for_client(self, end: Callable[[], None]) -> Iterator[None]:
        """For as long as the client does not read its answer. `end` is called if the request has to give way."""
        if (size_class := self._class) is not None:
            self._end = end
            size_class.unread[self] = time.monotonic()
        try:
            yield
        finally:
            self._end = None
            if size_class is not None:
                size_class.unread.pop(self, None)

    def end_request(self) -> None:
        """Frees the body of a request whose client does not read, and ends that request."""
        assert self._end is not None
        self.release()
        self._end()

    def give_way(self) -> None:
        """Frees what has arrived, and ends `receive`."""
        assert self._partial is not None and self._timeout is not None
        self._gave_way = True
        self._partial.clear()
        self.release()
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    def release(self) -> None:
        """Stops counting the body."""
        if self._class is not None:
            self._class.used -= self._counted
            self._class.arriving.pop(self, None)
            self._class.unread.pop(self, None)
        self._class = None
        self._counted = 0

    def _too_slow(self) -> RefusedError:
        if self._gave_way:
            return RefusedError(
                429, "the body had stopped coming, and other requests needed its memory. Try again later."
            )
        return RefusedError(
            408,
            f"the body came too slowly. It must arrive within {self._budget.seconds:g} s, "
            f"and each {PROGRESS_BYTES >> 10} KiB of it within {STALL_SECONDS:g} s.",
        )


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RefusedError(413, f"the body is larger than the limit of {limit:,} bytes")
