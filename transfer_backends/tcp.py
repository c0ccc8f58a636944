"""Scatter-gather over one TCP connection a peer, with no copy outside the kernel and no Python for each piece.

A batch is a table of pieces and then their bytes. Only the receiver's own thread writes to its
region, so that thread's end is the fence. GPU memory goes through pinned staging buffers, which the peer
cannot tell, and that thread waits for its own copies.
"""

import contextlib
import ctypes
import errno
import logging
import os
import socket
import struct
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from transfer_backends.interface import Backend, Batch, Inlet, Link, Options, Pieces, TransferError, check_bounds
from transfer_backends.region import Region
from transfer_backends.sockets.gate import Gate, GateTicket, dial, listen
from transfer_backends.sockets.links import AckedLink
from transfer_backends.sockets.stream import ACK, PROGRESS, SealedStream, parse_table, table
from transfer_backends.staging import Slots, slots_for

log = logging.getLogger(__name__)

BUFFERS_PER_CALL = 1024  # the kernel's limit
PROGRESS_SECONDS = 0.1

_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int]
    _call.restype = ctypes.c_ssize_t


class TcpBackend(Backend):
    """The `tcp` backend, which works between any two machines."""

    protocols = ("tcp",)
    devices = ("cpu", "cuda")

    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        self._gate = Gate(listen(options), options.keys, self._serve, socket.SHUT_RDWR)

    def open_inlet(self, host: str) -> Inlet:
        return self._gate.open(host, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = GateTicket.parse(ticket)
        with contextlib.ExitStack() as stack:
            slots = stack.enter_context(slots_for(self.region, self.options))
            stream = dial(peer, self.options.keys)
            return _TcpLink(self.region, slots, stack.pop_all(), peer.nbytes, stream, self.options.timeout)

    def close(self) -> None:
        self._gate.close()

    def _serve(self, stream: SealedStream, _: str) -> None:
        with contextlib.ExitStack() as stack:
            try:
                slots = stack.enter_context(slots_for(self.region, self.options))
            except TransferError as error:
                log.warning("tcp cannot receive into %s: %s", self.region.device, error)
                raise
            self._receive(stream, slots)

    def _receive(self, stream: SealedStream, slots: Slots | None) -> None:
        """Read tables and their bytes into the region, until the connection ends."""
        connection = stream.connection
        reported = 0.0  # when the sender was last told of progress

        def report() -> None:
            nonlocal reported
            if time.monotonic() - reported > PROGRESS_SECONDS:
                stream.send(PROGRESS)
                reported = time.monotonic()

        def limit_reads(seconds: float) -> None:
            """Make a read return what it has after this long, or with 0 never, so that progress can be reported."""
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(seconds * 1e6)))

        def fill(address: int, nbytes: int) -> None:
            _pump(_libc.recvmsg, connection, socket.MSG_WAITALL, np.array([address]), np.array([nbytes]), report)
            report()

        while True:
            _slot, offsets, lengths = parse_table(stream.receive())
            check_bounds(offsets, lengths, self.region.nbytes)
            if len(lengths):
                reported = time.monotonic()
                limit_reads(PROGRESS_SECONDS)
                if slots is None:
                    _pump(_libc.recvmsg, connection, socket.MSG_WAITALL, self.region.address + offsets, lengths, report)
                else:
                    slots.scatter(offsets, lengths, fill)
                limit_reads(0)
            stream.send(ACK)


class _TcpLink(AckedLink):
    def __init__(
        self,
        region: Region,
        slots: Slots | None,
        owned: contextlib.ExitStack,
        peer_bytes: int,
        stream: SealedStream,
        timeout: float,
    ) -> None:
        self._region = region
        self._slots = slots
        self._owned = owned  # closing it gives the staging buffers back
        super().__init__(region.nbytes, peer_bytes, stream, timeout)

    def _send(self, pieces: Pieces, batch: Batch) -> None:
        header = np.frombuffer(self._stream.framed(table(0, pieces.destination, pieces.length)), np.uint8)
        self._expected.put(batch.landed)  # first, since waiting for the answer is also what notices a stall
        if self._slots is None:
            addresses = np.concatenate([[header.ctypes.data], self._region.address + pieces.source])
            self._push(addresses, np.concatenate([[len(header)], pieces.length]))
        else:
            self._push_block(header.ctypes.data, len(header))
            self._slots.gather(pieces.source, pieces.length, self._push_block)

    def _push_block(self, address: int, nbytes: int) -> None:
        self._push(np.array([address]), np.array([nbytes]))

    def _push(self, addresses: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        _pump(_libc.sendmsg, self._stream.connection, socket.MSG_NOSIGNAL, addresses, lengths, lambda: None)

    def _release(self) -> None:
        self._owned.close()
        super()._release()


def _pump(
    call: Callable[[int, ctypes.Array[ctypes.c_char], int], int],
    connection: socket.socket,
    flags: int,
    addresses: NDArray[np.int64],
    lengths: NDArray[np.int64],
    progressed: Callable[[], None],
) -> None:
    """Repeat sendmsg or recvmsg, which may move only part of its buffers, until it has moved them all."""
    vectors = np.column_stack([addresses, lengths]).astype(np.intp)  # an array of struct iovec
    ends = np.cumsum(lengths)
    index = 0  # of the first buffer that is not finished
    done = 0  # bytes
    while True:
        count = min(BUFFERS_PER_CALL, len(vectors) - index)
        header = struct.pack("PIPNPNi0P", 0, 0, vectors[index:].ctypes.data, count, 0, 0, 0)  # a struct msghdr
        if (moved := call(connection.fileno(), ctypes.create_string_buffer(header), flags)) == 0:
            raise ConnectionError("the peer closed the connection")
        if moved < 0:
            if (code := ctypes.get_errno()) in (errno.EINTR, errno.EAGAIN):
                continue
            raise OSError(code, os.strerror(code))
        done += moved
        if (index := int(ends.searchsorted(done, "right"))) == len(vectors):
            return
        left = ends[index] - done
        vectors[index] = addresses[index] + lengths[index] - left, left
        progressed()
