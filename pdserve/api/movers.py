"""Lets few requests move at once, since a paused one would wait behind the others' pages and replays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MOST_REQUESTS = 4
MOST_TOKENS = 4096  # a lone request may have more


class Movers:
    def __init__(self) -> None:
        self._moving: list[int] = []
        self._line, self._ended = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def turn(self, tokens: int) -> AsyncIterator[None]:
        async with self._line:
            while self._moving and (len(self._moving) >= MOST_REQUESTS or sum(self._moving) + tokens > MOST_TOKENS):
                self._ended.clear()
                await self._ended.wait()
        self._moving.append(tokens)
        try:
            yield
        finally:
            self._moving.remove(tokens)
            self._ended.set()
