"""Ends a block of waiting from outside, with a cause."""

import asyncio
from types import TracebackType
from typing import Any, Self

from router.errors import RouteError


class Interrupt:
    """As asyncio.timeout does, at less cost."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop  # asking for it is a system call
        self._task: asyncio.Task[Any] | None = None
        self._cause: RouteError | None = None
        self._cancelled = False

    def fire(self, cause: RouteError) -> None:
        """The first cause is the one that is raised."""
        if self._task is not None and self._cause is None:
            self._cause = cause
            self._loop.call_soon(self._cancel)  # the task itself may be the caller

    async def __aenter__(self) -> Self:
        self._task = asyncio.current_task(self._loop)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        if self._cancelled and task and self._cause and not task.uncancel() and kind is asyncio.CancelledError:
            raise self._cause from None

    def _cancel(self) -> None:
        if self._task is not None:
            self._cancelled = self._task.cancel()
