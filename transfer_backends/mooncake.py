"""Mooncake's transfer engine, over RDMA or TCP, with no metadata server.

A sender that wakes after its fence dials the ports that it knew, and a new engine may have drawn them. So each
receiving engine sees the pool at an address of its own, and refuses the old one. Memory that cannot be mapped
twice gets ports that no recent engine had.
"""

import contextlib
import ipaddress
import logging
import math
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from transfer_backends.engines import rdma
from transfer_backends.engines.aliases import alias
from transfer_backends.engines.base import EngineBackend, EngineEndpoint, Poll
from transfer_backends.engines.libraries import require
from transfer_backends.interface import Addresses, Options, TransferError
from transfer_backends.region import Region

log = logging.getLogger(__name__)

STAGE_BELOW = {"tcp": 512 << 10, "rdma": 2 << 10}
POLLED_PIECES = 128  # only single writes can be polled; longer lists take the call that spins until they land

_starting = threading.Lock()
_loaded_with: list[tuple[str | None, ...]] = []
_recent_ports: deque[int] = deque(maxlen=512)  # of the 2,000 that Mooncake draws from by default


class MooncakeBackend(EngineBackend):
    """The `mooncake` backend."""

    protocols = ("rdma", "tcp")
    devices = ("cpu", "cuda")

    def __init__(self, region: Region, options: Options) -> None:
        self._nics = rdma.choose(options, region.pci)
        protocol = "rdma" if self._nics else "tcp"
        super().__init__(region, options, protocol, STAGE_BELOW[protocol])
        if region.kind == "cuda" and not _library().SUPPORT_CUDA:
            raise TransferError("this build of Mooncake has no CUDA. Replace it with that of 'pdserve[mooncake-cuda]'")
        rdma.announce("mooncake", options, self._nics)
        if _loaded_with and _loaded_with[0] != _load_time_settings():
            log.warning("Mooncake is already loaded in this process, and keeps its first traffic class and IP version")
        self._start()

    @classmethod
    def check(cls, options: Options) -> str:
        super().check(options)
        nics = rdma.choose(options)
        _configure("rdma" if nics else "tcp", options)
        _library()
        return rdma.describe(nics)

    def _endpoint(self, host: str, local: str, receives: bool) -> EngineEndpoint:
        if (":" in local) != (":" in self.options.host):
            raise TransferError(
                f"Mooncake speaks the IP version of --host {self.options.host} alone, and the peer is on the other"
            )
        for _ in range(20):
            endpoint = _MooncakeEndpoint(
                host, self.protocol, self._nics, receives, ipaddress.ip_address(local).is_loopback
            )
            if not receives or self.region.fd is not None:
                return endpoint
            if not any(port in _recent_ports for port in endpoint.ports):
                _recent_ports.extend(endpoint.ports)
                return endpoint
            endpoint.close()
        raise TransferError("Mooncake has run out of fresh ports. Widen MC_MIN_RPC_PORT to MC_MAX_RPC_PORT")


class _MooncakeEndpoint(EngineEndpoint):
    def __init__(
        self, host: str, protocol: str, nics: list[rdma.RdmaDevice], receives: bool, loopback_only: bool
    ) -> None:
        self._host = f"[{host}]" if ":" in host else host
        self._peer = ""
        self._receives = receives
        self._registered: list[int] = []
        self._aliases = contextlib.ExitStack()
        self._engine: Any = _library().TransferEngine()
        with _starting:
            before = set(_sockets(listening=True))
            if self._engine.initialize(self._host, "P2PHANDSHAKE", protocol, ",".join(nic.name for nic in nics)):
                raise TransferError(f"Mooncake does not start with {rdma.describe(nics)}; its log says why")
            self._listeners = dict(set(_sockets(listening=True)) - before)
        self._port = self._engine.get_rpc_port()
        self.ports = list(self._listeners.values())
        for fd in self._listeners if loopback_only else ():  # it listens on every interface, whatever it is told
            try:
                with _borrow(fd) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:
                log.warning("Mooncake's port %d stays open on every interface: %s", self._listeners[fd], error)

    def register(self, region: Region) -> int:
        needs_alias = self._receives and region.fd is not None
        address = self._aliases.enter_context(alias(region)) if needs_alias else region.address
        # The batch calls are the ones that release the GIL while they pin.
        if self._engine.batch_register_memory(
            [address], [region.nbytes], "*" if region.kind == "cpu" else region.device
        ):
            raise TransferError(
                f"Mooncake cannot register {region.nbytes} bytes on {region.device}. "
                "RDMA needs `ulimit -l` above that, and GPU memory needs nvidia-peermem or DMA-BUF"
            )
        self._registered.append(address)
        return address

    def name(self) -> bytes:
        return f"{self._host}:{self._port}".encode()

    def meet(self, name: bytes) -> None:
        self._peer = name.decode()

    def start(self, devices: tuple[str, str], sources: Addresses, targets: Addresses, lengths: Addresses) -> Poll:
        columns = (sources.tolist(), targets.tolist(), lengths.tolist())
        failure = TransferError(f"Mooncake cannot write to {self._peer}")
        if len(lengths) > POLLED_PIECES:
            if self._engine.batch_transfer_sync_write(self._peer, *columns):
                raise failure
            return lambda: True
        pending = []
        for piece in zip(*columns, strict=True):
            pending.append(self._engine.transfer_submit_write(self._peer, *piece))
            if not pending[-1]:
                raise failure

        def poll() -> bool:
            while pending and (status := self._engine.transfer_check_status(pending[0])):
                del pending[0]
                if status < 0:
                    raise failure
            return not pending

        return poll

    def close(self) -> None:
        if self._registered:
            self._engine.batch_unregister_memory(self._registered)
        with contextlib.suppress(OSError):  # out of descriptors, say; it is then only slow
            self._speed_up_shutdown()
        self._engine = None  # the only reference, so this joins its threads and closes its connections
        self._aliases.close()

    def _speed_up_shutdown(self) -> None:
        """Make the handshake thread wake every 2 ms, since the engine's destructor holds the GIL until it does."""
        (fd,) = (fd for fd, port in self._listeners.items() if port == self._port)
        with _borrow(fd) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 2000))
            loopback = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
        while True:
            for fd, _ in _sockets(listening=False):  # it serves one caller at a time, however silent
                with contextlib.suppress(OSError), _borrow(fd) as caller:
                    if caller.getsockname()[1:2] == (self._port,):  # asked again, since descriptors are reused
                        caller.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(TimeoutError), socket.create_connection((loopback, self._port), 0.2) as wake_up:
                wake_up.shutdown(socket.SHUT_WR)
                wake_up.recv(1)
                return


def _library() -> ModuleType:
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    library = require("mooncake", "mooncake.engine")
    _loaded_with[:] = _loaded_with or [_load_time_settings()]
    return library


def _load_time_settings() -> tuple[str | None, ...]:
    return os.environ.get("MC_IB_TC"), os.environ.get("MC_USE_IPV6")


def _configure(protocol: str, options: Options) -> None:
    """Set Mooncake's environment variables. It reads most of them as it loads, so this comes first.

    It ignores its protocol argument, and would use TCP for want of RDMA.
    """
    wanted, unwanted = ("MC_FORCE_HCA", "MC_FORCE_TCP") if protocol == "rdma" else ("MC_FORCE_TCP", "MC_FORCE_HCA")
    os.environ[wanted] = "1"
    os.environ.pop(unwanted, None)
    if options.ib_traffic_class is not None:
        os.environ["MC_IB_TC"] = str(options.ib_traffic_class)
    os.environ.pop("MC_USE_IPV6", None)
    if ":" in options.host:
        os.environ["MC_USE_IPV6"] = "1"
    for name in ("MC_TRANSFER_TIMEOUT", "MC_TCP_PROGRESS_TIMEOUT_SEC", "MC_TCP_STATUS_TIMEOUT_SEC"):
        os.environ.setdefault(name, str(min(3600, max(30, math.ceil(options.timeout)))))


def _sockets(*, listening: bool) -> list[tuple[int, int]]:
    """The descriptor and local port of each of this process's IP sockets that listens, or that does not."""
    found = []
    for fd in (int(entry.name) for entry in Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError), _borrow(fd) as one:
            accepts = one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if one.family in (socket.AF_INET, socket.AF_INET6) and accepts == listening:
                found.append((fd, one.getsockname()[1]))
    return found


@contextlib.contextmanager
def _borrow(fd: int) -> Iterator[socket.socket]:
    """A socket object over one of the engine's descriptors, which stays open afterwards."""
    view = socket.socket(fileno=fd)
    try:
        yield view
    finally:
        view.detach()
