"""Sealed messages on a socket: a length, its complement, the message and its tag.

A *table* of pieces, which says where a batch goes, is such a message. So a flipped bit in an offset cannot send
bytes to another request's page.
"""

import contextlib
import socket
import struct

import numpy as np
from numpy.typing import NDArray

from transfer_backends.interface import TransferError
from transfer_backends.sockets.keys import TAG_BYTES, Seal

MAX_PIECES = 1 << 22
HEAD = struct.Struct("<II")
ACK = b"landed"  # the receiver's answer to a table, once its pieces have landed
PROGRESS = b""  # its answer while they are still arriving


class DamageError(TransferError):
    """A message's length or seal is wrong."""

    def __init__(self) -> None:
        super().__init__("a message on the link failed its checksum")


class SealedStream:
    """A socket that carries sealed messages. One thread may send while another receives."""

    def __init__(self, connection: socket.socket, seal: Seal) -> None:
        self.connection = connection
        self._seal = seal

    def framed(self, message: bytes) -> bytes:
        """The bytes that `send` would write, for a caller that writes them itself. They must be the next written."""
        return HEAD.pack(len(message), len(message) ^ 0xFFFFFFFF) + self._seal.wrap(message)

    def send(self, message: bytes) -> None:
        self.connection.sendall(self.framed(message))

    def receive(self) -> bytes:
        length, complement = HEAD.unpack(read_exactly(self.connection, HEAD.size))
        if length ^ complement != 0xFFFFFFFF or length > 8 + 16 * MAX_PIECES:
            raise DamageError
        if (message := self._seal.unwrap(read_exactly(self.connection, length + TAG_BYTES))) is None:
            raise DamageError
        return message


def table(slot: int, offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> bytes:
    """Encode where pieces go in the receiver's region. `slot` is the staging buffer that holds them, if any does."""
    if len(lengths) > MAX_PIECES:
        raise TransferError(f"a batch has at most {MAX_PIECES} pieces, not {len(lengths)}")
    return np.concatenate([[slot], offsets, lengths]).astype("<i8").tobytes()


def parse_table(message: bytes) -> tuple[int, NDArray[np.int64], NDArray[np.int64]]:
    """The staging buffer, the offsets and the lengths in a table."""
    if len(message) % 16 != 8:
        raise TransferError(f"a table of {len(message)} bytes")
    numbers = np.frombuffer(message, "<i8")
    offsets, lengths = numbers[1:].reshape(2, len(numbers) // 2)
    return int(numbers[0]), offsets, lengths


def read_exactly(connection: socket.socket, count: int) -> bytes:
    parts = []
    while count:
        if not (more := connection.recv(min(count, 1 << 20))):
            raise ConnectionError("the peer closed the connection")
        parts.append(more)
        count -= len(more)
    return b"".join(parts)


def hang_up(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut a connection down. Unlike closing it, this wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(how)
