"""Scatter-gather over one TCP connection a peer, with no copy outside the kernel.

A frame is a count of pieces, their offsets, their lengths (little-endian 64-bit integers) and then
their bytes. The receiver answers each frame with a byte once it has landed, and with another kind
while a slow one is arriving. Only the receiver's own thread writes to its region, so that thread's
end is the fence.
"""

import contextlib
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from transfer_backends.interface import Backend, Batch, Inlet, Link, Options, Pieces, TransferError, check_bounds
from transfer_backends.region import Region
from transfer_backends.sockets import CONNECT_SECONDS, Gate, QueuedLink, Ticket, hang_up, read_exactly

MAX_PIECES = 1 << 22
BUFFERS_PER_CALL = 256
ACK, PROGRESS = b"\1", b"\0"
PROGRESS_SECONDS = 0.1


class TcpBackend(Backend):
    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        try:
            family = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0][0]
            address = (options.host, options.port)
            listener = socket.create_server(address, family=family, dualstack_ipv6=options.host == "::")
        except OSError as error:
            raise TransferError(f"cannot listen on {options.host} port {options.port}: {error}") from error
        self._port = listener.getsockname()[1]
        self._gate = Gate(listener, self._receive, hang_up)

    def open_inlet(self, host: str) -> Inlet:
        return self._gate.open(host, self._port, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = Ticket.parse(ticket)
        try:
            with contextlib.ExitStack() as on_error:
                connection = on_error.enter_context(socket.create_connection((peer.host, peer.port), CONNECT_SECONDS))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(peer.secret)
                read_exactly(connection, len(ACK))
                connection.settimeout(None)
                on_error.pop_all()
        except (OSError, ValueError, OverflowError) as error:
            raise TransferError(f"cannot connect to {peer.host} port {peer.port}: {error}") from error
        return _TcpLink(self.region, peer.nbytes, connection, self.options.timeout)

    def close(self) -> None:
        self._gate.close()

    def _receive(self, connection: socket.socket) -> None:
        reported = 0.0

        def read(buffers: Sequence[memoryview]) -> int:
            nonlocal reported
            if time.monotonic() - reported > PROGRESS_SECONDS:
                connection.sendall(PROGRESS)
                reported = time.monotonic()
            return connection.recvmsg_into(buffers)[0]

        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            connection.sendall(ACK)
            count = int.from_bytes(read_exactly(connection, 8), "little")
            reported = time.monotonic()
            if count > MAX_PIECES:
                raise TransferError(f"a frame of {count} pieces")
            table = np.empty(2 * count, "<i8")
            _pump(read, [table.data.cast("B")] if count else [])
            check_bounds(table[:count], table[count:], self.region.nbytes)
            _pump(read, _views(self.region, table[:count], table[count:]))


class _TcpLink(QueuedLink):
    def __init__(self, region: Region, peer_bytes: int, connection: socket.socket, timeout: float) -> None:
        self._region, self._peer_bytes, self._connection, self._timeout = region, peer_bytes, connection, timeout
        self._sent: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        threading.Thread(target=self._collect, name="transfer-acks", daemon=True).start()
        super().__init__()

    def close(self) -> None:
        super().close()
        hang_up(self._connection)

    def _send(self, pieces: Pieces, batch: Batch) -> None:
        check_bounds(pieces.source, pieces.length, self._region.nbytes)
        check_bounds(pieces.destination, pieces.length, self._peer_bytes)
        header = np.concatenate([[len(pieces.length)], pieces.destination, pieces.length]).astype("<i8")
        buffers = [header.data.cast("B"), *_views(self._region, pieces.source, pieces.length)]
        self._sent.put(batch)  # first, since the collector is also what notices a stall
        try:
            _pump(self._connection.sendmsg, buffers)
        except OSError:
            self.close()  # the collector fails the batch

    def _release(self) -> None:
        self._sent.put(None)

    def _collect(self) -> None:
        answers = select.poll()
        answers.register(self._connection, select.POLLIN)
        with self._connection:
            while (batch := self._sent.get()) is not None:
                try:
                    answer = PROGRESS
                    while answer != ACK:
                        if not answers.poll(min(self._timeout, 1e6) * 1000):
                            raise TimeoutError(f"no progress on the tcp link for {self._timeout:g} s")
                        answer = read_exactly(self._connection, 1)
                except OSError as error:
                    self.close()
                    batch.landed.set_exception(TransferError(str(error)))
                else:
                    batch.landed.set_result(None)


def _views(region: Region, offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> list[memoryview]:
    memory = region.memory
    return [memory[start:stop] for start, stop in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)]


def _pump(move: Callable[[Sequence[memoryview]], int], buffers: list[memoryview]) -> None:
    """Repeat a call that may move only part of its buffers, until it has moved them all."""
    index = 0
    while index < len(buffers):
        moved = move(buffers[index : index + BUFFERS_PER_CALL])
        if not moved:
            raise ConnectionError("the peer closed the connection")
        while moved and moved >= len(buffers[index]):
            moved -= len(buffers[index])
            index += 1
        if moved:
            buffers[index] = buffers[index][moved:]
