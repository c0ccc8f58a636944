"""NVIDIA's NIXL on its UCX plugin, over RDMA or TCP.

UCX's same-host transports stay off. With them the sender's process writes the receiver's memory
itself, so destroying the receiver's agent would be no fence. `shm` and `cuda_ipc` are for one host.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from transfer_backends.engines import rdma
from transfer_backends.engines.base import EngineBackend, EngineEndpoint, Poll
from transfer_backends.engines.libraries import require
from transfer_backends.interface import Addresses, Options, TransferError
from transfer_backends.region import Region, index_of, kind_of

STAGE_BELOW = {"tcp": 20 << 10, "rdma": 2 << 10}
IDLE_MICROSECONDS = 100_000  # the progress thread sleeps this long unless an event wakes it; at 0 it spins


class NixlBackend(EngineBackend):
    """The `nixl` backend."""

    protocols = ("rdma", "tcp")
    devices = ("cpu", "cuda")

    def __init__(self, region: Region, options: Options) -> None:
        nics = rdma.choose(options, region.pci)
        protocol = "rdma" if nics else "tcp"
        super().__init__(region, options, protocol, STAGE_BELOW[protocol])
        rdma.announce("nixl", options, nics)
        # Through the environment, which wins over NIXL's parameters and alone can hold a list.
        transport = "ib" if nics else "tcp"
        os.environ["UCX_TLS"] = f"{transport},cuda_copy" if region.kind == "cuda" else transport
        if nics and (options.ib_device or "UCX_NET_DEVICES" not in os.environ):
            os.environ["UCX_NET_DEVICES"] = ",".join(f"{nic.name}:{nic.port}" for nic in nics)
        if options.ib_traffic_class is not None:
            os.environ["UCX_IB_TRAFFIC_CLASS"] = str(options.ib_traffic_class)
        self._start()

    @classmethod
    def check(cls, options: Options) -> str:
        super().check(options)
        _library()
        return rdma.describe(rdma.choose(options))

    def _endpoint(self, host: str, local: str, receives: bool) -> EngineEndpoint:
        parameters = {"ucx_error_handling_mode": "peer"}
        if self.protocol == "tcp":  # listen only where this peer is
            family = "inet6" if ":" in local else "inet"
            parameters["engine_config"] = f"NET_DEVICES={_interface(local)},TCP_AF_PRIO={family}"
        return _NixlEndpoint(parameters, receives)


class _NixlEndpoint(EngineEndpoint):
    def __init__(self, parameters: dict[str, str], receives: bool) -> None:
        self._nixl = _library()
        self._peer = ""
        self._requests: set[int] = set()
        config = self._nixl.nixlAgentConfig()
        # A sender makes progress as it polls. A thread beside it would fight it for the lock, and cost a third.
        config.useProgThread = receives
        config.pthrDelay = IDLE_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        with _errors("does not start, and UCX's log says why"):
            self._agent: Any = self._nixl.nixlAgent(f"pdserve-{secrets.token_hex(8)}", config)  # never a used name
            self._plugin = [self._agent.createBackend("UCX", parameters)]

    def register(self, region: Region) -> int:
        with _errors(f"cannot register {region.nbytes} bytes on {region.device}"):
            described = [(region.address, region.nbytes, index_of(region.device), "")]
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment(region.device), described), self._plugin)
        return region.address

    def name(self) -> bytes:
        with _errors("cannot describe itself"):
            return bytes(self._agent.getLocalMD())

    def meet(self, name: bytes) -> None:
        with _errors("cannot reach the peer"):
            self._peer = self._agent.loadRemoteMD(name).decode()

    def start(self, devices: tuple[str, str], sources: Addresses, targets: Addresses, lengths: Addresses) -> Poll:
        with _errors("cannot write"):
            ends = [self._list(device, side, lengths) for device, side in zip(devices, (sources, targets), strict=True)]
            request = self._agent.createXferReq(self._nixl.NIXL_WRITE, *ends, self._peer, "", self._plugin)
            self._requests.add(request)
            self._agent.postXferReq(request)

        def poll() -> bool:
            with _errors("cannot write"):
                if self._agent.getXferStatus(request) != self._nixl.NIXL_SUCCESS:
                    return False
                self._requests.remove(request)
                self._agent.releaseXferReq(request)
                return True

        return poll

    def close(self) -> None:
        for request in self._requests:
            with contextlib.suppress(TransferError), _errors("cannot release"):
                self._agent.releaseXferReq(request)
        self._agent = None  # the only reference, so this joins its thread and closes its connections

    def _segment(self, device: str) -> object:
        return self._nixl.DRAM_SEG if kind_of(device) == "cpu" else self._nixl.VRAM_SEG

    def _list(self, device: str, addresses: Addresses, lengths: Addresses) -> object:
        rows = np.column_stack([addresses, lengths, np.full_like(lengths, index_of(device))])
        return self._nixl.nixlXferDList(self._segment(device), rows)


@contextlib.contextmanager
def _errors(what: str) -> Iterator[None]:
    """Turn any exception into a TransferError, in which `what` says what NIXL failed to do."""
    try:
        yield
    except Exception as error:  # NIXL's exceptions share no narrower base
        raise TransferError(f"NIXL {what}: {error}") from error


def _library() -> ModuleType:
    """NIXL's raw bindings. Its Python layer above them needs torch, spins a core, and serialises with pickle."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    return require("nixl", "nixl_cu13._bindings", "nixl_cu12._bindings")


def _interface(local: str) -> str:
    """The name of the network interface that has this address."""
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family in (socket.AF_INET, socket.AF_INET6) and address.address.partition("%")[0] == local:
                return name.partition(":")[0]
    if local.startswith("127."):
        return "lo"
    raise TransferError(f"no network interface has the address {local}")
