"""The control channel: typed messages and heartbeats over one WebSocket.

It never reconnects, and every message is sealed. So within a session none can be forged, altered, repeated
or lost unnoticed, and a peer's exit is known at once.
"""

import asyncio
import contextlib
import functools
import secrets
from collections import deque
from typing import Any, Self

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from pdserve.handover.protocol.messages import Heartbeat
from transfer_backends.keys import NONCE_BYTES, Seal, admit, confirm, prove

BEATS_PER_TIMEOUT = 8
BURST_MESSAGES = 64
MALFORMED = (ValueError, msgspec.DecodeError, RecursionError)


def max_message_bytes(path: str) -> int:
    """Of one message. A worker's own ranks have no limit, since a step is as large as its requests make it."""
    return 0 if path == "/join" else 16 << 20


@functools.cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds | Heartbeat)


class ChannelError(Exception):
    """The session is over, for this reason."""


class DamagedMessageError(ChannelError):
    pass


class Channel:
    def __init__(
        self,
        socket: ClientWebSocketResponse | web.WebSocketResponse,
        timeout: float,
        keys: tuple[bytes, ...],
        *,
        caller: bool,
    ) -> None:
        self._socket, self._timeout, self._keys, self._caller = socket, timeout, keys, caller
        self._outbox: asyncio.Queue[msgspec.Struct] = asyncio.Queue()
        self._inbox: deque[bytes | ChannelError] = deque()
        self._arrived = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        """Raises ChannelError unless both ends hold a key in common, or neither has any."""
        if (seal := await (self._call() if self._caller else self._answer())) is None:
            raise ChannelError("the two ends share no cluster key")
        self._seal = seal
        self._tasks = [asyncio.create_task(job) for job in (self._read(), self._write(), self._beat())]
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):  # for a last message, and the closing handshake
                await self._outbox.join()
                await self._socket.close()
        for task in self._tasks:
            task.cancel()

    @property
    def local_host(self) -> str:
        return str(self._socket.get_extra_info("sockname", ("",))[0])

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put_nowait(message)

    def close(self, reason: str) -> None:
        self._deliver(ChannelError(reason))

    async def receive(self, kinds: Any) -> Any:
        """The next message, which must be of one of these types."""
        while True:
            if self._inbox:
                await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            while not self._inbox:
                self._arrived.clear()
                await self._arrived.wait()
            data = self._inbox.popleft()
            if isinstance(data, ChannelError):
                raise data
            try:
                message = _decoder(kinds).decode(data)
            except MALFORMED as error:
                raise ChannelError(f"it sent a malformed message ({error})") from error
            if not isinstance(message, Heartbeat):
                return message

    async def receive_burst(self, kinds: Any) -> list[Any]:
        """The next message, and some of those that have come behind it. One that is wrong is left for the next call."""
        messages = [await self.receive(kinds)]
        while self._inbox and len(messages) < BURST_MESSAGES and isinstance(data := self._inbox[0], bytes):
            try:
                message = _decoder(kinds).decode(data)
            except MALFORMED:
                break
            self._inbox.popleft()
            if not isinstance(message, Heartbeat):
                messages.append(message)
        return messages

    def _deliver(self, data: bytes | ChannelError) -> None:
        self._inbox.append(data)
        self._arrived.set()

    async def _call(self) -> Seal | None:
        ours = secrets.token_bytes(NONCE_BYTES)
        context = b"channel\n" + await self._frame() + ours
        await self._socket.send_bytes(ours + prove(self._keys, context))
        return confirm(self._keys, context, await self._frame())

    async def _answer(self) -> Seal | None:
        await self._socket.send_bytes(ours := secrets.token_bytes(NONCE_BYTES))
        reply = await self._frame()
        answer, seal = admit(self._keys, b"channel\n" + ours + reply[:NONCE_BYTES], reply[NONCE_BYTES:]) or (b"", None)
        await self._socket.send_bytes(answer)
        return seal

    async def _frame(self) -> bytes:
        try:
            frame = await self._socket.receive(self._timeout)
        except TimeoutError:
            raise ChannelError(f"no heartbeat for {self._timeout:g} s") from None
        if frame.type is not WSMsgType.BINARY:
            raise ChannelError("the connection closed")
        return bytes(frame.data)

    async def _read(self) -> None:
        try:
            while (message := self._seal.unwrap(await self._frame())) is not None:
                self._deliver(message)
            raise DamagedMessageError("a message failed its checksum")
        except ChannelError as error:
            self._deliver(error)

    async def _write(self) -> None:
        while True:
            message = await self._outbox.get()
            try:
                await self._socket.send_bytes(self._seal.wrap(msgspec.msgpack.encode(message)))
            except OSError:
                self.close("the connection closed")
            self._outbox.task_done()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(min(0.5, self._timeout / BEATS_PER_TIMEOUT))
            self.send(Heartbeat())
