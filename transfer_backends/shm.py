"""Copies straight into the peer's memory, for processes on one machine.

The receiver hands its region's descriptor to the ticket's holder over an abstract Unix socket, so
reaching that socket is the proof that two processes can share memory. A mapping cannot be taken
back. The fence is therefore the sender's end of the socket closing, which happens only once the
sender has unmapped the region or died.
"""

import contextlib
import mmap
import os
import secrets
import socket

import numpy as np

from transfer_backends.interface import Backend, Batch, Inlet, Link, Options, Pieces, TransferError, check_bounds
from transfer_backends.region import Region
from transfer_backends.sockets import CONNECT_SECONDS, Gate, QueuedLink, Ticket, hang_up

LONG_PIECE = 1 << 16  # numpy copies these without the GIL; memoryviews start sooner on short ones


class ShmBackend(Backend):
    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        self._address = f"\0pdserve-{secrets.token_hex(16)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._address)
        listener.listen()
        self._gate = Gate(listener, self._lend, lambda connection: hang_up(connection, socket.SHUT_WR))

    def open_inlet(self, host: str) -> Inlet:
        return self._gate.open(self._address, 0, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = Ticket.parse(ticket)
        connection = socket.socket(socket.AF_UNIX)
        try:
            if not peer.host.startswith("\0pdserve-"):
                raise ValueError("the ticket is not for shared memory")
            connection.settimeout(CONNECT_SECONDS)
            connection.connect(peer.host)
            connection.sendall(peer.secret)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                raise ConnectionError("the ticket was refused")
            try:
                mapping = mmap.mmap(descriptors[0], peer.nbytes)
            finally:
                os.close(descriptors[0])
        except (OSError, ValueError) as error:
            connection.close()
            raise TransferError(f"cannot share memory with the peer: {error}") from error
        return _ShmLink(self.region, mapping, connection)

    def close(self) -> None:
        self._gate.close()

    def _lend(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [b"\1"], [self.region.fd])
        while connection.recv(4096):
            pass


class _ShmLink(QueuedLink):
    def __init__(self, region: Region, mapping: mmap.mmap, connection: socket.socket) -> None:
        self._region, self._mapping, self._connection = region, mapping, connection
        connection.setblocking(False)
        super().__init__()

    def _send(self, pieces: Pieces, batch: Batch) -> None:
        check_bounds(pieces.source, pieces.length, self._region.nbytes)
        check_bounds(pieces.destination, pieces.length, len(self._mapping))
        with contextlib.suppress(BlockingIOError):
            self._connection.recv(1)
            raise TransferError("the receiver has closed its inlet or exited")
        source, target = self._region.memory, memoryview(self._mapping)
        source_array, target_array = np.asarray(source), np.asarray(target)
        for start, to, length in zip(*(column.tolist() for column in pieces), strict=True):
            if length < LONG_PIECE:
                target[to : to + length] = source[start : start + length]
            else:
                target_array[to : to + length] = source_array[start : start + length]
        batch.landed.set_result(None)

    def _release(self) -> None:
        self._mapping.close()
        self._connection.close()
