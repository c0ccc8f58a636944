"""Writes an answer to the client.

Events arrive in the callbacks of a worker's connection, and are written from there. To await aiohttp's `write` would
wake a task for each token.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, cast

from aiohttp import HttpVersion11, web
from aiohttp.http import StreamWriter

from router.errors import CLIENT_CLOSED, RouteError
from router.protocol.apis import api_of

FINAL_ERROR_SECONDS = 10.0  # for a client to read the error that ends its stream
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


class ClientStream:
    """The response to one client: a stream of server-sent events, or one JSON body.

    Nothing is sent before the first event or the whole answer, so until then an error still gets its own status.
    """

    def __init__(self, request: web.BaseRequest, while_behind: Callable[[], AbstractContextManager[None]]) -> None:
        """`while_behind` is entered for as long as the client's connection takes no more."""
        self.headers: dict[str, str] = {}  # to add to the response, if it has not started
        self.api = api_of(request.path)
        self.num_events = 0  # that have been sent
        self._request = request
        self._writer = cast(StreamWriter, request.writer)
        self._protocol = request.protocol
        self._while_behind = while_behind
        self._stream: web.StreamResponse | None = None
        self._chunked_transport: asyncio.Transport | None = None  # once the head of a chunked stream has gone
        self._drain_task: asyncio.Task[None] | None = None

    @property
    def started(self) -> bool:
        """Whether the client has been sent a 200 and some events."""
        return self._stream is not None

    def send(self, events: bytes) -> bool:
        """Writes whole events without waiting. Returns False if the client is behind, and the caller should pause."""
        self.num_events += events.count(b"\n\n")
        transport = self._chunked_transport
        if transport is not None and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))  # aiohttp's write would add a sixth to the cost
            return not self._protocol.writing_paused

        # The first events go through aiohttp, as do all those for a client of HTTP/1.0.
        try:
            if self._stream is None:
                self._start_stream()
            _run_without_waiting(self._writer.write(events, drain=False))
        except ConnectionError:
            return True  # the client has left, and its handler is about to be cancelled
        if self._request.version >= HttpVersion11:
            self._chunked_transport = self._request.transport
        return not self._protocol.writing_paused

    def when_caught_up(self, callback: Callable[[], None]) -> None:
        """Calls back once a client that was behind takes data again, or has left."""
        self._drained().add_done_callback(lambda _: callback())

    async def finish(self, content: bytes, streamed: bool) -> web.StreamResponse:
        """Sends the last events of a stream, or else the whole answer. Returns when all of it has left the process."""
        if streamed:
            response = self._stream or self._start_stream()
        else:
            response = web.Response(body=content, content_type="application/json", headers=self.headers)
            _run_without_waiting(response.prepare(self._request))
        try:
            await self._end(response, content)
        except ConnectionError as error:
            raise RouteError(CLIENT_CLOSED, "the client left") from error
        return response

    async def fail(self, error: RouteError) -> web.StreamResponse:
        """Ends with an error: as the response if nothing has been sent, and else as the stream's last event."""
        if self._stream is None:
            return error.response(self.api)
        try:
            async with asyncio.timeout(FINAL_ERROR_SECONDS):
                await self._end(self._stream, self.api.error_events(error.body(self.api), self.num_events))
        except (ConnectionError, TimeoutError):
            self.abort()
        return self._stream

    def abort(self) -> None:
        """Drops the connection, with whatever is still unsent."""
        transport = self._request.transport
        if transport is not None:
            transport.abort()

    def _start_stream(self) -> web.StreamResponse:
        headers = STREAM_HEADERS | self.headers
        if self._request.version == HttpVersion11:
            # A `Response` holds its head back until the first write, so that the two go in one packet.
            self._stream = web.Response(headers=headers)
            self._stream.enable_chunked_encoding()
        else:
            self._stream = web.StreamResponse(headers=headers)
        _run_without_waiting(self._stream.prepare(self._request))
        return self._stream

    async def _end(self, response: web.StreamResponse, content: bytes) -> None:
        if self._protocol.writing_paused:
            await asyncio.shield(self._drained())  # aiohttp cannot wait again after a wait was cancelled
        if response is self._stream:
            await self._writer.write_eof(content)  # aiohttp ends the response itself when the handler returns
        else:
            await response.write_eof()

        # The request stays open until the buffer is empty, or a balancer that drains would exit with these bytes.
        while (transport := self._request.transport) is not None and transport.get_write_buffer_size():
            await asyncio.sleep(0.05)

    def _drained(self) -> asyncio.Task[None]:
        """The one task that waits for the client to catch up."""
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain())
        return self._drain_task

    async def _drain(self) -> None:
        try:
            with self._while_behind():
                await self._writer.drain()
        except ConnectionError:
            return


def _run_without_waiting(coroutine: Coroutine[Any, Any, object]) -> None:
    """Runs one of aiohttp's writes to its end. They are coroutines even where they never wait."""
    for _ in coroutine.__await__():
        raise RuntimeError(f"{coroutine} had to wait")
