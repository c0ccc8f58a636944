"""The control channel: typed messages and heartbeats over one WebSocket.

It never reconnects. Within a session no message can go missing, and a peer's exit is known at once.
"""

import asyncio
import contextlib
from typing import Any, Self

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from pdserve.handover.messages import Heartbeat

MAX_MESSAGE_BYTES = 16 << 20
BEATS_PER_TIMEOUT = 8


class ChannelError(Exception):
    """The session is over, for this reason."""


class Channel:
    def __init__(self, socket: ClientWebSocketResponse | web.WebSocketResponse, timeout: float) -> None:
        self._socket, self._timeout = socket, timeout
        self._outbox: asyncio.Queue[msgspec.Struct] = asyncio.Queue()
        self._inbox: asyncio.Queue[bytes | ChannelError] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(job) for job in (self._read(), self._write(), self._beat())]
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):  # for a last message, and the closing handshake
                await self._outbox.join()
                await self._socket.close()
        for task in self._tasks:
            task.cancel()

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put_nowait(message)

    def close(self, reason: str) -> None:
        self._inbox.put_nowait(ChannelError(reason))

    async def receive(self, kinds: Any) -> Any:
        """The next message, which must be of one of these types."""
        while True:
            if not self._inbox.empty():
                await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            data = await self._inbox.get()
            if isinstance(data, ChannelError):
                raise data
            try:
                message = msgspec.msgpack.decode(data, type=kinds | Heartbeat)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise ChannelError(f"it sent a malformed message ({error})") from error
            if not isinstance(message, Heartbeat):
                return message

    async def _read(self) -> None:
        try:
            while (frame := await self._socket.receive(self._timeout)).type is WSMsgType.BINARY:
                self._inbox.put_nowait(frame.data)
            self.close("the connection closed")
        except TimeoutError:
            self.close(f"no heartbeat for {self._timeout:g} s")

    async def _write(self) -> None:
        while True:
            message = await self._outbox.get()
            try:
                await self._socket.send_bytes(msgspec.msgpack.encode(message))
            except OSError:
                self.close("the connection closed")
            self._outbox.task_done()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(min(0.5, self._timeout / BEATS_PER_TIMEOUT))
            self.send(Heartbeat())
