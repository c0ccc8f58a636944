"""Bounds the memory of the answers that are not streamed, which the balancer holds whole so that it can retry them."""

from collections.abc import Callable

SHARED_BYTES = 256 << 20
OWN_BYTES = 1 << 20  # which each answer has beside that, so that only large ones ever wait


class ResponseBudget:
    """A large answer that finds it spent is read no further for now, and so waits on its worker."""

    def __init__(self) -> None:
        self._left = SHARED_BYTES
        self._held: dict[object, int] = {}  # by request, oldest first
        self._paused: dict[object, Callable[[], None]] = {}

    def take(self, request: object, nbytes: int, resume: Callable[[], None]) -> bool:
        """Whether more may be read now. If not, `resume` is called later. The oldest never waits."""
        self._held[request] = self._held.get(request, 0) + nbytes
        self._left -= nbytes
        if self._has_room() or request is next(iter(self._held)):
            return True
        self._paused[request] = resume
        return False

    def release(self, request: object) -> None:
        """Once its client has read the answer, or has left."""
        if request not in self._held:
            return
        self._left += self._held.pop(request)
        self._paused.pop(request, None)
        oldest = next(iter(self._held), None)
        for other in [other for other in self._paused if self._has_room() or other is oldest]:
            self._paused.pop(other)()

    def _has_room(self) -> bool:
        """The oldest is not counted, or one client that does not read would stop all the others."""
        return self._left + next(iter(self._held.values()), 0) >= 0
