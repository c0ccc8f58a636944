"""The control channel: typed messages and heartbeats over one WebSocket.

It never reconnects, and every message is *sealed*: tagged with a key of this connection and with its number. So within
a session none can be forged, altered, repeated or lost unnoticed, and a peer's exit is known at once.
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
from transfer_backends.sockets.keys import NONCE_BYTES, Seal, admit, confirm, prove

HEARTBEATS_PER_TIMEOUT = 8
MAX_HEARTBEAT_INTERVAL_SECONDS = 0.5
CLOSING_SECONDS = 0.5  # for the last messages, and the closing handshake
MAX_BURST_MESSAGES = 64
DECODE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)


def max_message_bytes(path: str) -> int:
    """The limit on one message of the service at `path`.

    It is 0, for none, between a worker's own ranks, since a step is as large as its requests make it.
    """
    return 0 if path == "/join" else 16 << 20


@functools.cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds | Heartbeat)


class ChannelError(Exception):
    """The channel is over, for this reason."""


class DamagedMessageError(ChannelError):
    """The channel is over because a message's seal was wrong."""


class Channel:
    """One end of a channel. Entering it does the handshake, and starts the tasks that read, write and beat."""

    def __init__(
        self,
        socket: ClientWebSocketResponse | web.WebSocketResponse,
        timeout: float,
        keys: tuple[bytes, ...],
        *,
        caller: bool,
    ) -> None:
        """It ends after `timeout` seconds without a message or heartbeat. `caller` is the end that has connected."""
        self._socket = socket
        self._timeout = timeout
        self._keys = keys
        self._is_caller = caller
        self._outbox: asyncio.Queue[msgspec.Struct] = asyncio.Queue()
        self._inbox: deque[bytes | ChannelError] = deque()  # still encoded, since only `receive` knows their types
        self._has_arrived = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        """Raises ChannelError unless both ends hold a cluster key in common, or neither has any."""
        seal = await (self._handshake_as_caller() if self._is_caller else self._handshake_as_listener())
        if seal is None:
            raise ChannelError("the two ends share no cluster key")
        self._seal = seal
        loops = (self._read_loop(), self._write_loop(), self._heartbeat_loop())
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self._outbox.join()
                await self._socket.close()
        for task in self._tasks:
            task.cancel()

    @property
    def local_host(self) -> str:
        """This end's address, which the other end is known to reach."""
        return str(self._socket.get_extra_info("sockname", ("",))[0])

    def send(self, message: msgspec.Struct) -> None:
        """Queue a message, without waiting."""
        self._outbox.put_nowait(message)

    def close(self, reason: str) -> None:
        """Make `receive` raise ChannelError, after the messages that have already come."""
        self._deliver(ChannelError(reason))

    async def receive(self, kinds: Any) -> Any:
        """The next message, which must be of this type or union of types. Raises ChannelError once it is over."""
        while True:
            if self._inbox:
                await asyncio.sleep(0)  # a burst must not hold up the heartbeats
            while not self._inbox:
                self._has_arrived.clear()
                await self._has_arrived.wait()
            data = self._inbox.popleft()
            if isinstance(data, ChannelError):
                raise data
            try:
                message = _decoder(kinds).decode(data)
            except DECODE_ERRORS as error:
                raise ChannelError(f"it sent a malformed message ({error})") from error
            if not isinstance(message, Heartbeat):
                return message

    async def receive_burst(self, kinds: Any) -> list[Any]:
        """The next message, and some of those that have come behind it. An error is left for the next call."""
        messages = [await self.receive(kinds)]
        while self._inbox and len(messages) < MAX_BURST_MESSAGES:
            data = self._inbox[0]
            if isinstance(data, ChannelError):
                break
            try:
                message = _decoder(kinds).decode(data)
            except DECODE_ERRORS:
                break
            self._inbox.popleft()
            if not isinstance(message, Heartbeat):
                messages.append(message)
        return messages

    # The handshake. The listener sends a nonce. The caller sends its own, with a proof of its key over both. The
    # listener answers with a proof of the same key, or with nothing. Both then derive the connection's seal.

    async def _handshake_as_caller(self) -> Seal | None:
        listener_nonce = await self._receive_frame()
        caller_nonce = secrets.token_bytes(NONCE_BYTES)
        context = b"channel\n" + listener_nonce + caller_nonce
        await self._socket.send_bytes(caller_nonce + prove(self._keys, context))
        return confirm(self._keys, context, await self._receive_frame())

    async def _handshake_as_listener(self) -> Seal | None:
        listener_nonce = secrets.token_bytes(NONCE_BYTES)
        await self._socket.send_bytes(listener_nonce)
        reply = await self._receive_frame()
        context = b"channel\n" + listener_nonce + reply[:NONCE_BYTES]
        answer, seal = admit(self._keys, context, reply[NONCE_BYTES:]) or (b"", None)
        await self._socket.send_bytes(answer)
        return seal

    # The tasks.

    async def _read_loop(self) -> None:
        try:
            while True:
                message = self._seal.unwrap(await self._receive_frame())
                if message is None:
                    raise DamagedMessageError("a message failed its checksum")
                self._deliver(message)
        except ChannelError as error:
            self._deliver(error)

    async def _write_loop(self) -> None:
        while True:
            message = await self._outbox.get()
            try:
                await self._socket.send_bytes(self._seal.wrap(msgspec.msgpack.encode(message)))
            except OSError:
                self.close("the connection closed")
            self._outbox.task_done()

    async def _heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(min(MAX_HEARTBEAT_INTERVAL_SECONDS, self._timeout / HEARTBEATS_PER_TIMEOUT))
            self.send(Heartbeat())

    async def _receive_frame(self) -> bytes:
        try:
            frame = await self._socket.receive(self._timeout)
        except TimeoutError:
            raise ChannelError(f"no heartbeat for {self._timeout:g} s") from None
        if frame.type is not WSMsgType.BINARY:
            raise ChannelError("the connection closed")
        return bytes(frame.data)

    def _deliver(self, data: bytes | ChannelError) -> None:
        self._inbox.append(data)
        self._has_arrived.set()
