"""Ends a block of asynchronous code from outside, with an error that says why."""

import asyncio
from types import TracebackType
from typing import Any, Self

from router.errors import RouteError


class Interrupt:
    """After `fail(cause)`, the block of `async with interrupt:` raises that cause from wherever it waits.

    It cancels the block's task as `asyncio.timeout` does, but needs no timer, and so costs a request less.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop  # passed in, because to ask for it is a system call
        self._task: asyncio.Task[Any] | None = None
        self._cause: RouteError | None = None
        self._cancelled = False

    def fail(self, cause: RouteError) -> None:
        """The first cause is the one that is raised. Outside the block, this does nothing."""
        if self._task is not None and self._cause is None:
            self._cause = cause
            self._loop.call_soon(self._cancel)  # the task itself may be the caller

    async def __aenter__(self) -> Self:
        self._task = asyncio.current_task(self._loop)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        task = self._task
        self._task = None
        if not self._cancelled or task is None or self._cause is None:
            return
        # If somebody else has cancelled the task as well, that takes precedence.
        other_cancellations = task.uncancel()
        if not other_cancellations and kind is asyncio.CancelledError:
            raise self._cause from None

    def _cancel(self) -> None:
        if self._task is not None:
            self._cancelled = self._task.cancel()
