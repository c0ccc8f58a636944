"""Frames messages on a stream socket: four bytes of length, and then MessagePack."""

import asyncio
import socket

import msgspec

LENGTH_BYTES = 4


def encode_frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


async def read_frame(reader: asyncio.StreamReader) -> bytes | None:
    """The next message, still encoded. None once the other process is gone."""
    try:
        length = int.from_bytes(await reader.readexactly(LENGTH_BYTES), "little")
        return await reader.readexactly(length)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def read_frame_blocking(connection: socket.socket) -> bytes | None:
    """`read_frame` for a process that has no event loop. It reads nothing beyond the frame."""
    length = int.from_bytes(connection.recv(LENGTH_BYTES, socket.MSG_WAITALL), "little")
    body = bytearray()
    while len(body) < length and (part := connection.recv(length - len(body))):
        body += part
    return bytes(body) if 0 < length == len(body) else None
