"""The messages of protocol.py on a stream: a length, then MessagePack."""

import asyncio
import socket

import msgspec


def encode_frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


async def read_frame(reader: asyncio.StreamReader) -> bytes | None:
    """None once the other process is gone."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(4), "little"))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def read_frame_blocking(line: socket.socket) -> bytes | None:
    """The same, for a process that has no event loop."""
    length = int.from_bytes(line.recv(4, socket.MSG_WAITALL), "little")
    data = bytearray()
    while len(data) < length and (part := line.recv(length - len(data))):
        data += part
    return bytes(data) if 0 < length == len(data) else None
