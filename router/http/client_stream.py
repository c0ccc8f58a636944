"""The client's end of a request."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

from aiohttp import HttpVersion11, web

from router.errors import RouteError
from router.protocol.stream import DONE

LAST_WORD_SECONDS = 10.0  # for a client to read the error that ends its stream
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
CORS_HEADERS = web.RequestKey("CORS headers", dict[str, str])  # for the answer, if a page of another origin asks


def _at_once(coroutine: Coroutine[Any, Any, object]) -> None:
    """Runs one of aiohttp's writes, which is a coroutine even where it is told not to wait."""
    for _ in coroutine.__await__():
        raise RuntimeError(f"{coroutine} had to wait")


class _Stream(web.StreamResponse):
    _send_headers_immediately = False  # they go in one packet with the first event


class ClientStream:
    def __init__(self, request: web.BaseRequest, while_behind: Callable[[], AbstractContextManager[None]]) -> None:
        """`while_behind` is entered for as long as the client's connection takes no more."""
        self._while_behind = while_behind
        self.headers: dict[str, str] = {}  # for the answer, if it has not begun
        self.stream: web.StreamResponse | None = None
        self._request, self._writer, self._protocol = request, request.writer, request.protocol
        self._chunks: asyncio.Transport | None = None  # once the head of a chunked stream has gone
        self._emptying: asyncio.Future[None] | None = None

    def send(self, events: bytes) -> bool:
        """False if the client is behind. If it has left, its handler is about to be cancelled."""
        if (transport := self._chunks) is not None and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))  # aiohttp's write would add a sixth to its cost
        else:
            try:
                if self.stream is None:
                    self._begin()
                _at_once(self._writer.write(events, drain=False))  # type: ignore[call-arg]
            except ConnectionError:
                return True
            self._chunks = self._request.transport if self._request.version >= HttpVersion11 else None
        return not self._protocol.writing_paused

    def when_ready(self, callback: Callable[[], None]) -> None:
        self._emptied().add_done_callback(lambda _: callback())

    async def finish(self, content: bytes, streamed: bool) -> web.StreamResponse:
        """With the last events, or with the whole answer."""
        if streamed:
            response = self.stream or self._begin()
        else:
            response = web.Response(body=content, content_type="application/json", headers=self.headers)
            _at_once(response.prepare(self._request))
        try:
            await self._end(response, content if streamed else b"")
        except ConnectionError as error:
            raise RouteError(499, "the client left") from error
        return response

    async def fail(self, error: RouteError) -> web.StreamResponse:
        if self.stream is None:
            return error.response()
        try:
            async with asyncio.timeout(LAST_WORD_SECONDS):
                await self._end(self.stream, b"data: " + error.body + b"\n\n" + DONE)
        except (ConnectionError, TimeoutError):
            self.abort()
        return self.stream

    def abort(self) -> None:
        if (transport := self._request.transport) is not None:
            transport.abort()

    def _begin(self) -> web.StreamResponse:
        self.stream = _Stream(headers=STREAM_HEADERS | self.headers)
        _at_once(self.stream.prepare(self._request))
        return self.stream

    async def _end(self, response: web.StreamResponse, last: bytes) -> None:
        if self._protocol.writing_paused:
            await asyncio.shield(self._emptied())  # aiohttp cannot wait again after a wait was cancelled
        await response.write_eof(last)
        while (transport := self._request.transport) is not None and transport.get_write_buffer_size():
            await asyncio.sleep(0.05)  # or a balancer that drains would exit with these bytes

    def _emptied(self) -> asyncio.Future[None]:
        if self._emptying is None or self._emptying.done():
            self._emptying = asyncio.create_task(self._empty())
        return self._emptying

    async def _empty(self) -> None:
        try:
            with self._while_behind():
                await self._writer.drain()
        except ConnectionError:
            return
