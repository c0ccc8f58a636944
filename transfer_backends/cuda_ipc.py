"""Copies straight into the peer's GPU memory, for processes on one machine.

As with `shm`, the two meet at an abstract Unix socket, and a mapping cannot be taken back. But a closed socket is no
fence here: a killed sender's kernel can run on until the driver has torn its context down. So the fence is the
sender's word that it has unmapped the region, or the end of its last thread.
"""

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Annotated

import msgspec

from transfer_backends import cuda
from transfer_backends.interface import Backend, Inlet, Link, Options, Pieces, TransferError
from transfer_backends.region import Region
from transfer_backends.sockets.gate import GateTicket, dial_locally, local_gate
from transfer_backends.sockets.links import MappedLink
from transfer_backends.sockets.stream import SealedStream

UNMAPPED = b"unmapped"
POLL_SECONDS = 0.02

Handle = Annotated[bytes, msgspec.Meta(min_length=cuda.HANDLE_BYTES, max_length=cuda.HANDLE_BYTES)]


class ProcessIdentity(msgspec.Struct, frozen=True):
    """The sender's first message. The receiver answers with an `IpcDescriptor`, or with the reason why not."""

    pid: int
    started: int  # its start time, since a pid is reused, and is another process's in another namespace

    @classmethod
    def find(cls, pid: int) -> "ProcessIdentity | None":
        """The process with this pid, or None once all its threads have exited. It is a zombie once its first has."""
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        state = fields[0]
        threads = int(fields[17])
        started = int(fields[19])
        return None if state in b"ZX" and threads <= 1 else cls(pid, started)

    def wait(self) -> None:
        """Block until the process has exited."""
        while True:
            with contextlib.suppress(OSError):  # out of descriptors, which proves nothing
                if self.find(self.pid) != self:
                    return
            time.sleep(POLL_SECONDS)


class IpcDescriptor(msgspec.Struct, frozen=True):
    """The handle by which the sender maps the receiver's region."""

    handle: Handle


class CudaIpcBackend(Backend):
    """The `cuda_ipc` backend, for GPU memory on one machine."""

    devices = ("cuda",)

    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        self._address, self._gate = local_gate(options.keys, self._serve)

    @classmethod
    def check(cls, options: Options) -> str:
        ready = super().check(options)
        cuda.require_device()
        return ready

    def open_inlet(self, host: str) -> Inlet:
        return self._gate.open(self._address, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = GateTicket.parse(ticket)
        try:
            with contextlib.ExitStack() as on_error:
                stream = dial_locally(peer, self.options.keys)
                on_error.enter_context(stream.connection)
                stream.send(msgspec.msgpack.encode(ProcessIdentity.find(os.getpid())))
                on_error.callback(_send_unmapped, stream)
                descriptor = msgspec.msgpack.decode(stream.receive(), type=IpcDescriptor | str)
                if isinstance(descriptor, str):
                    raise TransferError(descriptor)
                address = cuda.map_exported(descriptor.handle, self.region.device)
                on_error.pop_all()
        except (OSError, ValueError, msgspec.DecodeError, RecursionError, TransferError) as error:
            raise TransferError(f"cannot map the peer's GPU memory: {error}") from error
        return _IpcLink(self.region, self.options, address, peer.nbytes, stream)

    def close(self) -> None:
        self._gate.close()

    def _serve(self, stream: SealedStream, _: str) -> None:
        """Export the region to a sender, and return once it has unmapped it or has exited."""
        try:
            sender = msgspec.msgpack.decode(stream.receive(), type=ProcessIdentity)
            if ProcessIdentity.find(sender.pid) != sender:
                raise TransferError("the receiver could not see the sender exit. They must share a PID namespace")
            descriptor = IpcDescriptor(cuda.export(self.region))
        except (ValueError, msgspec.DecodeError, RecursionError, TransferError) as error:
            stream.send(msgspec.msgpack.encode(str(error)))
            return
        stream.send(msgspec.msgpack.encode(descriptor))
        with contextlib.suppress(OSError, TransferError):
            if stream.receive() == UNMAPPED:
                return
        sender.wait()


class _IpcLink(MappedLink):
    def __init__(self, region: Region, options: Options, address: int, nbytes: int, stream: SealedStream) -> None:
        self._region = region
        self._address = address  # of the peer's region, as it is mapped here
        self._stream = stream
        self._start = options.device_copy or functools.partial(cuda.copy, region.device)
        super().__init__(region.nbytes, nbytes, stream.connection)

    def _copy(self, pieces: Pieces) -> None:
        wait = self._start(self._address + pieces.destination, self._region.address + pieces.source, pieces.length)
        wait()

    def _unmap(self) -> None:
        if cuda.unmap(self._address, self._region.device):
            _send_unmapped(self._stream)


def _send_unmapped(stream: SealedStream) -> None:
    with contextlib.suppress(OSError):  # the receiver has gone
        stream.send(UNMAPPED)
