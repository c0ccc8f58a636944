"""Huawei's memfabric engine, between Ascend NPUs, over SDMA or the devices' own RDMA.

A process has one engine, whose role is fixed. A receiver cannot take back memory that a sender has
mapped, so the fence is the sender closing its connection, once its writes have returned or by exiting. That can be
lost while the network is cut, so a living sender also calls back until it is heard: its *farewell*.
"""

import contextlib
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from transfer_backends.engines.libraries import require
from transfer_backends.interface import Backend, Inlet, Link, Options, Pieces, TransferError
from transfer_backends.region import Region, index_of
from transfer_backends.sockets.gate import Gate, GateTicket, dial, listen
from transfer_backends.sockets.links import MappedLink
from transfer_backends.sockets.stream import SealedStream, hang_up

log = logging.getLogger(__name__)

FAREWELL_SECONDS = (0, *[1] * 30, *[10] * 8640)  # before each try, for a day
ROLES = {"sender": "Prefill", "receiver": "Decode"}
DRIVER = Path("/dev/davinci_manager")
NO_DRIVER = f"there is no Ascend driver here ({DRIVER} is missing). Install the driver and CANN, on a machine with NPUs"


class AscendDescriptor(msgspec.Struct, frozen=True):
    """The receiver's only message: how the sender's engine reaches its memory."""

    protocol: str
    session: str
    address: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    farewell: bytes  # a ticket, to enter with once the link has stopped


class AscendBackend(Backend):
    """The `ascend` backend."""

    protocols = ("sdma", "device_rdma")
    both_ways = False
    devices = ("cpu", "npu")

    def __init__(self, region: Region, options: Options) -> None:
        super().__init__(region, options)
        if options.role is None:
            raise TransferError("its engine either sends or receives, so it needs a role")
        if (protocol := _protocol(options)) is None:
            log.warning("ascend uses sdma, since neither a protocol nor ASCEND_MF_TRANSFER_PROTOCOL is given")
        self._protocol = protocol or "sdma"
        if self._protocol == "device_rdma":
            options.start_collectives()  # HCCL must start before the engine does
        self._engine = _MemfabricEngine(region, options, ROLES[options.role], self._protocol)
        self._gate = Gate(listen(options), options.keys, self._serve, socket.SHUT_WR)

    @classmethod
    def check(cls, options: Options) -> str:
        super().check(options)
        _library()
        if os.environ.get("ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE", "").lower() not in ("", "0", "false"):
            raise TransferError("ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE is not supported. Unset it to use memfabric")
        return f"{_protocol(options) or 'sdma'}, with the store at {_store()[0]}"

    def open_inlet(self, host: str) -> Inlet:
        if self.options.role != "receiver":
            raise TransferError("an Ascend engine that sends cannot also receive")
        return self._gate.open(host, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        if self.options.role != "sender":
            raise TransferError("an Ascend engine that receives cannot also send")
        peer = GateTicket.parse(ticket)
        stream = dial(peer, self.options.keys)
        try:
            descriptor = msgspec.msgpack.decode(stream.receive(), type=AscendDescriptor)
            farewell = functools.partial(_say_farewell, GateTicket.parse(descriptor.farewell), self.options.keys)
            if descriptor.protocol != self._protocol:
                raise TransferError(f"the protocols differ: {descriptor.protocol} to receive, {self._protocol} to send")
        except (OSError, ValueError, msgspec.DecodeError, RecursionError, TransferError) as error:
            stream.connection.close()
            raise TransferError(f"cannot connect to {peer.host!r} port {peer.port}: {error}") from error
        return _AscendLink(self.region, self._engine, descriptor, peer.nbytes, stream.connection, farewell)

    def close(self) -> None:
        self._gate.close()
        self._engine.stop()

    def _serve(self, stream: SealedStream, host: str) -> None:
        """Describe the region to a sender, and return once it has closed its connection or said its farewell."""
        stopped = threading.Event()

        def hear_farewell(*_: object) -> None:
            stopped.set()
            hang_up(stream.connection)

        with contextlib.closing(self._gate.open(host, 1, hear_farewell)) as farewell:
            descriptor = AscendDescriptor(self._protocol, self._engine.session, self.region.address, farewell.ticket)
            stream.send(msgspec.msgpack.encode(descriptor))
            try:
                while stream.connection.recv(4096):
                    pass
            except OSError:  # a reset may come from anywhere on the way, and proves nothing
                stopped.wait()


def _say_farewell(ticket: GateTicket, keys: tuple[bytes, ...]) -> None:
    """Tell a receiver that this link writes no more, by entering its gate. It is tried until it is heard."""
    for seconds in FAREWELL_SECONDS:
        time.sleep(seconds)
        try:
            dial(ticket, keys).connection.close()
        except TransferError as error:
            if not isinstance(error.__cause__, ConnectionError):  # a refusal says that it has heard, or has gone
                continue
        return


class _MemfabricEngine:
    """The process's one memfabric engine, which all its links share."""

    def __init__(self, region: Region, options: Options, role: str, protocol: str) -> None:
        self._region = region
        self._role = role
        self._protocol = protocol
        self._url, store = _store()
        self._host = _route_to(store) if options.host in ("0.0.0.0", "::") else options.host
        self._changed = threading.Condition()
        self._writing = 0  # threads in a write
        self._stopping = 0  # threads that wait to stop it
        self._native: Any = None
        if role == "Prefill" and options.rank == 0 and _is_vacant(store) and _library().create_config_store(self._url):
            log.warning("memfabric cannot serve its store at %s, so another process must", self._url)
        self._initialize()

    def write(self, session: str, sources: list[int], targets: list[int], lengths: list[int]) -> int:
        """Write to a peer and wait. Returns memfabric's code, which is 0 for success."""
        with self._changed:
            self._changed.wait_for(lambda: not self._stopping)
            if self._native is None:
                self._initialize()
            native = self._native
            self._writing += 1
        try:
            return int(native.batch_transfer_sync_write(session, sources, targets, lengths))
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        """Destroy it, to end what a failed write left running. Other writes finish first; the next restarts it."""
        with self._changed:
            self._stopping += 1
            self._changed.wait_for(lambda: not self._writing)
            self._stopping -= 1
            self._changed.notify_all()
            if self._native is not None:
                self._native.destroy()
                self._native.unInitialize()
                self._native = None

    def _initialize(self) -> None:
        library = _library()
        host = f"[{self._host}]" if ":" in self._host else self._host
        native = library.TransferEngine()
        operation = library.TransferEngine.TransDataOpType.__members__[self._protocol.upper()]
        # Old releases pick the port before `initialize`; new ones say 0 then, and pick it during the call.
        port = native.get_rpc_port()
        if code := native.initialize(self._url, f"{host}:{port}", self._role, index_of(self._region.device), operation):
            cause = f"its log says why, and its store is {self._url}" if DRIVER.exists() else NO_DRIVER
            raise TransferError(f"memfabric does not start (code {code}): {cause}")
        if code := native.register_memory(self._region.address, self._region.nbytes):
            native.destroy()
            raise TransferError(
                f"memfabric cannot register memory on {self._region.device} (code {code}). It takes NPU memory in "
                "whole blocks of 2 MiB, and host memory only in some releases and never over sdma"
            )
        self._native = native
        self.session = f"{host}:{port or native.get_rpc_port()}"


class _AscendLink(MappedLink):
    def __init__(
        self,
        region: Region,
        engine: _MemfabricEngine,
        peer: AscendDescriptor,
        nbytes: int,
        connection: socket.socket,
        farewell: Callable[[], None],
    ) -> None:
        self._region = region
        self._engine = engine
        self._peer = peer
        self._farewell = farewell
        self._failed = False
        super().__init__(region.nbytes, nbytes, connection)

    def _copy(self, pieces: Pieces) -> None:
        sources = self._region.address + pieces.source
        targets = self._peer.address + pieces.destination
        if code := self._engine.write(self._peer.session, sources.tolist(), targets.tolist(), pieces.length.tolist()):
            self._failed = True
            raise TransferError(f"memfabric cannot write to {self._peer.session} (code {code})")

    def _unmap(self) -> None:
        if self._failed:
            self._engine.stop()
        threading.Thread(target=self._farewell, name="transfer-farewell", daemon=True).start()


def _library() -> ModuleType:
    return require("ascend", "memfabric_hybrid", "mf_adapter")


def _protocol(options: Options) -> str | None:
    protocol = options.protocol or os.environ.get("ASCEND_MF_TRANSFER_PROTOCOL", "").strip().lower() or None
    if protocol not in (None, *AscendBackend.protocols):
        raise TransferError(f"the protocol or ASCEND_MF_TRANSFER_PROTOCOL is {protocol!r}, not sdma or device_rdma")
    return protocol


def _store() -> tuple[str, tuple[str, int]]:
    """The URL of memfabric's configuration store, and its host and port."""
    url = (os.environ.get("ASCEND_MF_STORE_URL") or os.environ.get("MF_CONFIG_STORE_URL", "")).strip()
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme == "tcp" and parts.hostname and parts.port:
            return url, (parts.hostname, parts.port)
    problem = f"is {url!r}" if url else "is not set"
    also = "" if DRIVER.exists() else f". Also, {NO_DRIVER}"
    raise TransferError(f"ASCEND_MF_STORE_URL {problem}. Set it to tcp://HOST:PORT of the first prefill machine{also}")


def _socket_for(address: tuple[str, int], kind: int) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET, kind)


def _is_vacant(address: tuple[str, int]) -> bool:
    """Whether the address is this machine's, and nothing listens there yet."""
    with contextlib.suppress(OSError), _socket_for(address, socket.SOCK_STREAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)
        return True
    return False


def _route_to(address: tuple[str, int]) -> str:
    """The address that this machine would send from. Nothing is sent."""
    try:
        with _socket_for(address, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise TransferError(f"no route to the store at {address[0]}: {error}") from error
