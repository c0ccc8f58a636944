"""A small HTTP/1.1 client for the legs of requests, with a pool of kept-alive connections.

llhttp parses a response as it arrives, and a listener hears of it in callbacks. With aiohttp's client, every token
would wake a task.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from typing import Protocol, cast

import httptools
from yarl import URL

from router.protocol.headers import STAGES_HEADER

SWEEP_SECONDS = 1.0  # between two looks for connections to close
IDLE_SWEEPS = 30  # after which an unused connection is closed
LINGER_SWEEPS = 1  # for the end of a response that is no longer needed; to hang up would cost a connection
KEEP_ALIVE_SECONDS = 5
MAX_JOINED_BYTES = 64 << 10  # a larger body is not copied behind its head, so that a request's two legs share it

_STAGES_HEADER = STAGES_HEADER.encode()


class ResponseListener(Protocol):
    """Hears of one response: its head, the parts of its body, and then its end or a broken connection."""

    def on_head(self, status: int, content_type: bytes, timings_header: bytes) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_broken(self, reason: str, stale: bool) -> None:
        """`stale`: the connection had been idle and gave no byte, so it may have been closed before we wrote."""


class _Discard:
    """The listener to a response that nobody needs."""

    def on_head(self, status: int, content_type: bytes, timings_header: bytes) -> None: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_broken(self, reason: str, stale: bool) -> None: ...


_DISCARD = _Discard()


class WorkerConnection(asyncio.Protocol):
    """One connection to a worker, which carries one request at a time and returns to its pool after each."""

    def __init__(self, pool: "ConnectionPool", url: str) -> None:
        self.transport: asyncio.Transport | None = None
        self._pool = pool
        self._url = url
        address = URL(url)
        self._host = address.host_port_subcomponent or ""
        self._path_prefix = address.raw_path.rstrip("/")
        self._reused = False
        self._listener: ResponseListener | None = None

        self._body_parts: list[bytes] = []
        self.on_body = self._body_parts.append  # the parser's callback, without a frame of ours
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._reset_response()

    def _reset_response(self) -> None:
        self._status = 0
        self._content_type = b""
        self._timings_header = b""
        self._framed = False  # by a length or by chunks. Otherwise the body ends when the connection does.
        self._keep_alive = False
        self._received_any = False
        self._head_reported = False
        self._complete = False

    def post(self, listener: ResponseListener, path: str, header_lines: str, body: bytes) -> None:
        """Sends a request. Each of `header_lines` ends with CRLF. Raises OSError."""
        transport = self.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the connection was closed")
        self._listener = listener
        self._reset_response()
        head = (
            f"POST {self._path_prefix}{path} HTTP/1.1\r\n"
            f"host: {self._host}\r\ncontent-length: {len(body)}\r\n{header_lines}\r\n"
        ).encode()
        if len(body) <= MAX_JOINED_BYTES:
            transport.write(head + body)
        else:
            transport.writelines((head, body))

    def set_reading(self, reading: bool) -> None:
        """While it is not read, the socket fills, and that holds the worker back."""
        if self.transport is None or self.transport.is_closing():
            return
        if reading:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def hang_up(self) -> None:
        """Closes the connection at once, which makes the worker cancel the request. The listener hears no more."""
        self._listener = None
        if self.transport is not None:
            self.transport.abort()

    def linger(self) -> None:
        """Discards the rest of the response. If that ends soon, the connection can be used again."""
        self._listener = _DISCARD
        self._pool.close_after(LINGER_SWEEPS, self)

    # The event loop's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        """Parses what was read, and only then tells the listener, so that it gets one call for all the chunks."""
        listener = self._listener
        if listener is None or self._parser is None:  # nothing was asked
            self.hang_up()
            return
        self._received_any = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.hang_up()
            listener.on_broken("its answer is not HTTP", stale=False)
            return

        # The listener may hang up or linger in any of these calls, so it is looked up again for each.
        if not self._head_reported and self._status:
            self._head_reported = True
            listener.on_head(self._status, self._content_type, self._timings_header)
        if self._body_parts:
            body = b"".join(self._body_parts)
            self._body_parts.clear()
            if self._listener is not None:
                self._listener.on_data(body)
        if self._complete and self._listener is not None:
            listener = self._listener
            self._return_to_pool()
            listener.on_end()

    def connection_lost(self, exc: BaseException | None) -> None:
        listener = self._listener
        self._listener = None
        self.transport = None
        self._parser = None  # it and we refer to each other
        self._pool.forget(self._url, self)
        if listener is None:
            return
        if self._status and not self._framed and exc is None:
            listener.on_end()
        else:
            listener.on_broken("the connection broke", stale=self._reused and not self._received_any)

    # The parser's callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._content_type = value.partition(b";")[0].strip().lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == _STAGES_HEADER:
            self._timings_header = value[:1024]

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status >= 200:  # a 1xx comes before the real response
            self._status = status
            self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = self._status != 0

    def _return_to_pool(self) -> None:
        """Or closes it, if the worker asked for that or answered before it had read the whole request."""
        self._listener = None
        self._reused = True
        if self._keep_alive and self.transport is not None and not self.transport.get_write_buffer_size():
            self.set_reading(True)
            self._pool.put(self._url, self)
        else:
            self.hang_up()


class ConnectionPool:
    """The idle connections to all workers. One periodic sweep closes those that are overdue, so none needs a timer."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[str, dict[WorkerConnection, None]] = {}  # by URL, the latest last
        self._closing_sweep: dict[WorkerConnection, int] = {}  # in which each is closed, unless it is used by then
        self._num_sweeps = 0
        self._sweep_timer = self._loop.call_later(SWEEP_SECONDS, self._sweep)

    def take(self, url: str) -> WorkerConnection | None:
        """The idle connection to this worker that was used last, if there is one."""
        idle = self._idle.get(url)
        while idle:
            connection, _ = idle.popitem()
            del self._closing_sweep[connection]
            if connection.transport is not None and not connection.transport.is_closing():
                return connection
        return None

    async def connect(self, url: str) -> WorkerConnection:
        """Opens a new connection. Raises OSError."""
        address = URL(url)
        transport, connection = await self._loop.create_connection(
            functools.partial(WorkerConnection, self, url),
            cast(str, address.raw_host),
            cast(int, address.port),
            ssl=_tls_context() if address.scheme == "https" else None,
        )
        _enable_tcp_keep_alive(transport.get_extra_info("socket"))
        return connection

    def put(self, url: str, connection: WorkerConnection) -> None:
        self._idle.setdefault(url, {})[connection] = None
        self._closing_sweep[connection] = self._num_sweeps + IDLE_SWEEPS

    def close_after(self, num_sweeps: int, connection: WorkerConnection) -> None:
        self._closing_sweep[connection] = self._num_sweeps + num_sweeps

    def forget(self, url: str, connection: WorkerConnection) -> None:
        self._idle.get(url, {}).pop(connection, None)
        self._closing_sweep.pop(connection, None)

    def close(self) -> None:
        self._sweep_timer.cancel()
        for connection in list(self._closing_sweep):
            connection.hang_up()

    def _sweep(self) -> None:
        self._idle = {url: idle for url, idle in self._idle.items() if idle}
        overdue = [connection for connection, sweep in self._closing_sweep.items() if sweep <= self._num_sweeps]
        for connection in overdue:
            connection.hang_up()
        self._num_sweeps += 1
        self._sweep_timer = self._loop.call_later(SWEEP_SECONDS, self._sweep)


def _enable_tcp_keep_alive(sock: socket.socket) -> None:
    """Makes a connection break if its peer has forgotten it, as a replaced host has.

    The count of probes is the largest there is, because to judge a peer that is silent is left to the health checks.
    """
    with contextlib.suppress(OSError):  # it has broken already
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEP_ALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
