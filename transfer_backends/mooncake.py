"""Mooncake's transfer engine, over RDMA or TCP, with no metadata server."""

import contextlib
import ipaddress
import logging
import math
import os
import socket
import struct
import threading
from types import ModuleType
from typing import Any

import psutil

from transfer_backends import rdma
from transfer_backends.engine import Addresses, Endpoint, EngineBackend, Poll
from transfer_backends.interface import Options, TransferError
from transfer_backends.libraries import require
from transfer_backends.region import Region

log = logging.getLogger(__name__)

STAGE_BELOW = {"tcp": 512 << 10, "rdma": 2 << 10}
POLLED_PIECES = 128  # only single writes can be polled; longer lists take the call that spins until they land

_starting = threading.Lock()


class MooncakeBackend(EngineBackend):
    protocols = ("rdma", "tcp")
    devices = ("cpu", "cuda")

    def __init__(self, region: Region, options: Options) -> None:
        self._nics = rdma.choose(options, region.pci)
        protocol = "rdma" if self._nics else "tcp"
        super().__init__(region, options, protocol, STAGE_BELOW[protocol])
        if region.kind == "cuda" and not _library().SUPPORT_CUDA:
            raise TransferError("this build of Mooncake has no CUDA. Replace it with that of 'pdserve[mooncake-cuda]'")
        rdma.announce("mooncake", options, self._nics)
        _configure(protocol, options)
        self._start()

    @classmethod
    def check(cls, options: Options) -> str:
        super().check(options)
        _library()
        return rdma.describe(rdma.choose(options))

    def _endpoint(self, host: str, local: str, receives: bool) -> Endpoint:
        return _Endpoint(host, self.protocol, self._nics, confined=ipaddress.ip_address(local).is_loopback)


class _Endpoint(Endpoint):
    def __init__(self, host: str, protocol: str, nics: list[rdma.Device], confined: bool) -> None:
        self._host, self._peer = f"[{host}]" if ":" in host else host, ""
        self._engine: Any = _library().TransferEngine()
        with _starting:
            before = set(_listeners())
            if self._engine.initialize(self._host, "P2PHANDSHAKE", protocol, ",".join(nic.name for nic in nics)):
                raise TransferError(f"Mooncake does not start with {rdma.describe(nics)}; its log says why")
            self._listeners = {address: fd for address, fd in _listeners().items() if address not in before}
        self._port = self._engine.get_rpc_port()
        if confined:  # it listens on every interface, whatever it is told
            for address in self._listeners:
                self._set(address, socket.SO_BINDTODEVICE, b"lo")

    def register(self, region: Region) -> None:
        if self._engine.register_memory(region.address, region.nbytes, "*" if region.kind == "cpu" else region.device):
            raise TransferError(
                f"Mooncake cannot register {region.nbytes} bytes on {region.device}. "
                "RDMA needs `ulimit -l` above that, and GPU memory needs nvidia-peermem or DMA-BUF"
            )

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
        # The destructor holds the GIL until its handshake thread's accept times out. Make that 2 ms, not a second.
        for address in self._listeners:
            if address[1] == self._port:
                self._set(address, socket.SO_RCVTIMEO, struct.pack("ll", 0, 2000))
                with contextlib.suppress(OSError), socket.create_connection(_reach(address), 1) as knock:
                    knock.shutdown(socket.SHUT_WR)
                    knock.recv(1)
        self._engine = None  # the only reference, so this joins its threads and closes its connections

    def _set(self, address: tuple[str, int], option: int, value: bytes) -> None:
        with socket.socket(fileno=os.dup(self._listeners[address])) as listener:
            try:
                listener.setsockopt(socket.SOL_SOCKET, option, value)
            except OSError as error:
                log.warning("Mooncake's port %d stays open on every interface: %s", address[1], error)


def _library() -> ModuleType:
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    return require("mooncake", "mooncake.engine")


def _configure(protocol: str, options: Options) -> None:
    """Mooncake reads these once in a process. It ignores its protocol argument, and would use TCP for want of RDMA."""
    wanted, unwanted = ("MC_FORCE_HCA", "MC_FORCE_TCP") if protocol == "rdma" else ("MC_FORCE_TCP", "MC_FORCE_HCA")
    os.environ[wanted] = "1"
    os.environ.pop(unwanted, None)
    if options.ib_traffic_class is not None:
        os.environ["MC_IB_TC"] = str(options.ib_traffic_class)
    if ":" in options.host:
        os.environ.setdefault("MC_USE_IPV6", "1")
    for name in ("MC_TRANSFER_TIMEOUT", "MC_TCP_PROGRESS_TIMEOUT_SEC", "MC_TCP_STATUS_TIMEOUT_SEC"):
        os.environ.setdefault(name, str(min(3600, max(30, math.ceil(options.timeout)))))


def _listeners() -> dict[tuple[str, int], int]:
    """The descriptor of each of this process's listening TCP sockets."""
    sockets = psutil.Process().net_connections("tcp")
    return {(one.laddr.ip, one.laddr.port): one.fd for one in sockets if one.status == psutil.CONN_LISTEN}


def _reach(address: tuple[str, int]) -> tuple[str, int]:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0]), address[1]
