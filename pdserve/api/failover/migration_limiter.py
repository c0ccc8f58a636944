"""Moves requests in small waves, since a paused one would wait behind the others' pages and replays."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

MAX_WAVE_REQUESTS = 2
MAX_WAVE_TOKENS = 4096  # a lone request may have more
STRAGGLER_SECONDS = 1.0  # that a request which has been copied waits for the rest of its wave


@dataclass(eq=False)
class _WaveMember:
    tokens: int
    copied: bool = False


class MigrationLimiter:
    def __init__(self) -> None:
        self._moving: list[_WaveMember] = []
        self._line, self._changed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def turn(self, tokens: int) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Await what this yields between the copy and the pause."""
        async with self._line:
            await self._until(partial(self._has_room, tokens))
        self._moving.append(mover := _WaveMember(tokens))
        try:
            yield partial(self._copied, mover)
        finally:
            self._moving.remove(mover)
            self._changed.set()

    def _has_room(self, tokens: int) -> bool:
        fits = len(self._moving) < MAX_WAVE_REQUESTS and sum(m.tokens for m in self._moving) + tokens <= MAX_WAVE_TOKENS
        return not self._moving or (fits and not any(mover.copied for mover in self._moving))

    async def _copied(self, mover: _WaveMember) -> None:
        mover.copied = True
        self._changed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(STRAGGLER_SECONDS):
                await self._until(lambda: all(other.copied for other in self._moving))

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()
