"""Ends a block of waiting from outside, with a cause."""

import asyncio
from types import TracebackType
from typing import Self

from router.errors import RouteError


class Interrupt:
    def __init__(self) -> None:
        self._scope = asyncio.timeout(None)
        self._cause: RouteError | None = None
        self._active = False

    def fire(self, cause: RouteError) -> None:
        """The first cause is the one that is raised."""
        if self._active and self._cause is None:
            self._cause = cause
            self._scope.reschedule(0)

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        self._active = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._active = False
        try:
            await self._scope.__aexit__(kind, error, trace)
        except TimeoutError:
            assert self._cause is not None
            raise self._cause from None
