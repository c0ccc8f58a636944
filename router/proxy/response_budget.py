"""Bounds the memory of the answers that are not streamed, which the balancer holds whole so that it can retry them."""

from collections.abc import Callable

SHARED_BYTES = 256 << 20
OWN_BYTES = 1 << 20  # which each answer has beside that, so that only large ones ever wait


class ResponseBudget:
    """The bytes that large answers share. One that finds them spent is not read for now, and so waits on its worker."""

    def __init__(self) -> None:
        self._free_bytes = SHARED_BYTES
        self._held_bytes: dict[object, int] = {}  # by request, oldest first
        self._paused: dict[object, Callable[[], None]] = {}  # how to resume each

    def take(self, request: object, num_bytes: int, resume: Callable[[], None]) -> bool:
        """Counts bytes that were read, and says whether more may be. If not, `resume` is called later.

        The oldest request never waits, so one always makes progress.
        """
        self._held_bytes[request] = self._held_bytes.get(request, 0) + num_bytes
        self._free_bytes -= num_bytes
        if self._has_room() or request is next(iter(self._held_bytes)):
            return True
        self._paused[request] = resume
        return False

    def release(self, request: object) -> None:
        """Frees a request's bytes, once its client has read the answer or has left."""
        if request not in self._held_bytes:
            return
        self._free_bytes += self._held_bytes.pop(request)
        self._paused.pop(request, None)
        oldest = next(iter(self._held_bytes), None)
        resumable = [other for other in self._paused if self._has_room() or other is oldest]
        for other in resumable:
            resume = self._paused.pop(other)
            resume()

    def _has_room(self) -> bool:
        """The oldest is not counted, or one client that does not read would stop all the others."""
        oldest_bytes = next(iter(self._held_bytes.values()), 0)
        return self._free_bytes + oldest_bytes >= 0
