"""Kept-alive connections to workers. llhttp reads their answers, in callbacks: with aiohttp's client, every event
would wake a task."""

import asyncio
import contextlib
import functools
import socket
import ssl
from typing import Protocol, cast

import httptools
from yarl import URL

ROUND_SECONDS = 1.0
KEEP_ALIVE_SECONDS = 5
IDLE_ROUNDS = 30
JOINED_BYTES = 64 << 10  # a larger body is not copied behind its head, so that a request's two legs share it
LINGER_ROUNDS = 1  # for the end of an answer that is no longer needed; hanging up would cost a connection


class ResponseListener(Protocol):
    def began(self, status: int, content_type: bytes, stages: bytes) -> None: ...
    def received(self, data: bytes) -> None: ...
    def ended(self) -> None: ...
    def broke(self, reason: str, stale: bool) -> None:
        """`stale`: the connection had been idle and gave no byte, so it may have been closed before we wrote."""


class Nobody:
    def began(self, status: int, content_type: bytes, stages: bytes) -> None: ...
    def received(self, data: bytes) -> None: ...
    def ended(self) -> None: ...
    def broke(self, reason: str, stale: bool) -> None: ...


NOBODY = Nobody()


class WorkerConnection(asyncio.Protocol):
    def __init__(self, pool: "ConnectionPool", url: str) -> None:
        self.transport: asyncio.Transport | None = None
        self._pool, self._url = pool, url
        self._host, self._prefix = _address(url)
        self._reader: ResponseListener | None = None
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._llhttp: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._status, self._content_type, self._stages = 0, b"", b""
        self._used = self._heard = self._told = self._framed = self._complete = self._keep = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def post(self, reader: ResponseListener, path: str, headers: str, body: bytes) -> None:
        """`headers` are whole lines. Raises OSError."""
        if self.transport is None or self.transport.is_closing():
            raise ConnectionResetError("the connection was closed")
        self._reader, self._status, self._content_type, self._stages = reader, 0, b"", b""
        self._heard = self._told = self._framed = self._complete = False
        head = (
            f"POST {self._prefix}{path} HTTP/1.1\r\nhost: {self._host}\r\ncontent-length: {len(body)}\r\n{headers}\r\n"
        )
        if len(body) <= JOINED_BYTES:
            self.transport.write(head.encode() + body)
        else:
            self.transport.writelines((head.encode(), body))

    def read(self, wanted: bool) -> None:
        if self.transport is not None and not self.transport.is_closing():
            self.transport.resume_reading() if wanted else self.transport.pause_reading()

    def hang_up(self) -> None:
        self._reader = None
        if self.transport is not None:
            self.transport.abort()

    def linger(self) -> None:
        self._reader = NOBODY
        self._pool.close_after(LINGER_ROUNDS, self)

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-type":
            self._content_type = value.partition(b";")[0].strip().lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == b"x-pdserve-stages":
            self._stages = value[:1024]

    def on_headers_complete(self) -> None:
        assert self._llhttp is not None
        if (status := self._llhttp.get_status_code()) >= 200:
            self._status, self._keep = status, self._llhttp.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = self._status != 0

    def data_received(self, data: bytes) -> None:
        if (reader := self._reader) is None or self._llhttp is None:
            return self.hang_up()  # nothing was asked
        self._heard = True
        try:
            self._llhttp.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.hang_up()
            return reader.broke("its answer is not HTTP", stale=False)
        if not self._told and self._status:
            self._told = True
            reader.began(self._status, self._content_type, self._stages)
        if parts := self._parts:
            data = b"".join(parts)
            parts.clear()
            if reader := self._reader:  # each call may change it
                reader.received(data)
        if self._complete and (reader := self._reader):
            self._release()
            reader.ended()
        return None

    def connection_lost(self, exc: BaseException | None) -> None:
        self.transport = None
        reader, self._reader, self._llhttp = self._reader, None, None  # the parser and we refer to each other
        self._pool.forget(self._url, self)
        if reader is not None and self._status and not self._framed and exc is None:
            reader.ended()
        elif reader is not None:
            reader.broke("the connection broke", stale=self._used and not self._heard)

    def _release(self) -> None:
        self._reader, self._used = None, True
        if self._keep and self.transport is not None and not self.transport.get_write_buffer_size():
            self.read(True)
            self._pool.keep(self._url, self)
        else:
            self.hang_up()


class ConnectionPool:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._idle: dict[str, dict[WorkerConnection, None]] = {}  # by URL
        self._due: dict[WorkerConnection, int] = {}  # the round in which each is closed, unless it is used by then
        self._round = 0
        self._sweeper = self.loop.call_later(ROUND_SECONDS, self._sweep)

    def take(self, url: str) -> WorkerConnection | None:
        idle = self._idle.get(url)
        while idle:
            connection, _ = idle.popitem()
            del self._due[connection]
            if connection.transport is not None and not connection.transport.is_closing():
                return connection
        return None

    async def connect(self, url: str) -> WorkerConnection:
        """Raises OSError."""
        address = URL(url)
        context = _tls() if address.scheme == "https" else None
        make = functools.partial(WorkerConnection, self, url)
        host, port = cast(str, address.raw_host), cast(int, address.port)
        transport, connection = await self.loop.create_connection(make, host, port, ssl=context)
        _keep_alive(transport.get_extra_info("socket"))
        return connection

    def keep(self, url: str, connection: WorkerConnection) -> None:
        self._idle.setdefault(url, {})[connection] = None
        self._due[connection] = self._round + IDLE_ROUNDS

    def close_after(self, rounds: int, connection: WorkerConnection) -> None:
        self._due[connection] = self._round + rounds

    def forget(self, url: str, connection: WorkerConnection) -> None:
        self._idle.get(url, {}).pop(connection, None)
        self._due.pop(connection, None)

    def close(self) -> None:
        self._sweeper.cancel()
        for connection in list(self._due):
            connection.hang_up()

    def _sweep(self) -> None:
        self._idle = {url: idle for url, idle in self._idle.items() if idle}
        for connection in [connection for connection, due in self._due.items() if due <= self._round]:
            connection.hang_up()
        self._round += 1
        self._sweeper = self.loop.call_later(ROUND_SECONDS, self._sweep)


def _keep_alive(end: socket.socket) -> None:
    """So that a connection breaks which its peer has forgotten, as a replaced host has. Silence is for heartbeats."""
    with contextlib.suppress(OSError):  # it has broken already
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE_SECONDS)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEP_ALIVE_SECONDS)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)


def _address(url: str) -> tuple[str, str]:
    address = URL(url)
    return address.host_port_subcomponent or "", address.raw_path.rstrip("/")


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
