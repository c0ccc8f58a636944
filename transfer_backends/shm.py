"""Copies straight into the peer's memory, for processes on one machine.

The receiver listens on an abstract Unix socket (its *gate*), and gives the sender a one-time secret (a *ticket*). For
that ticket it hands over the file descriptor of its memory, which the sender maps. So reaching the socket is the proof
that two processes can share memory.

A mapping cannot be taken back. The fence is therefore the closing of the sender's end of the socket, which happens only
once the sender has unmapped the memory or died.
"""

import contextlib
import mmap
import os
import socket

from transfer_backends import copying
from transfer_backends.interface import Backend, Inlet, Link, Options, Pieces, TransferError
from transfer_backends.region import Region, address_of
from transfer_backends.sockets.gate import GateTicket, dial_locally, local_gate
from transfer_backends.sockets.links import MappedLink
from transfer_backends.sockets.stream import SealedStream


class ShmBackend(Backend):
    """The `shm` backend, for host memory on one machine."""

    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        copying.warn_if_slow()
        self._address, self._gate = local_gate(options.keys, self._serve)

    @classmethod
    def check(cls, options: Options) -> str:
        ready = super().check(options)
        return copying.MISSING or ready

    def open_inlet(self, host: str) -> Inlet:
        if self.region.fd is None:
            raise TransferError("shm can lend only a region that allocated its own memory")
        return self._gate.open(self._address, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = GateTicket.parse(ticket)
        on_error = contextlib.ExitStack()
        try:
            connection = on_error.enter_context(dial_locally(peer, self.options.keys).connection)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                raise ConnectionError("the peer closed the connection")
            try:
                mapping = mmap.mmap(descriptors[0], peer.nbytes)
            finally:
                os.close(descriptors[0])
        except (OSError, ValueError, TransferError) as error:
            on_error.close()
            raise TransferError(f"cannot share memory with the peer: {error}") from error
        return _ShmLink(self.region, mapping, connection)

    def close(self) -> None:
        self._gate.close()

    def _serve(self, stream: SealedStream, _: str) -> None:
        """Pass the region's descriptor to a sender, and return once its end of the socket has closed."""
        assert self.region.fd is not None
        socket.send_fds(stream.connection, [b"\1"], [self.region.fd])
        while stream.connection.recv(4096):
            pass


class _ShmLink(MappedLink):
    def __init__(self, region: Region, mapping: mmap.mmap, connection: socket.socket) -> None:
        self._region = region
        self._mapping = mapping
        super().__init__(region.nbytes, len(mapping), connection)

    def _copy(self, pieces: Pieces) -> None:
        targets = address_of(self._mapping) + pieces.destination
        copying.copy(targets, self._region.address + pieces.source, pieces.length, read_soon=False)

    def _unmap(self) -> None:
        self._mapping.close()
