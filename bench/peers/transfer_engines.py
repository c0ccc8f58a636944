"""The backends' baselines: a socket, and the engines called directly, at their best settings for loopback TCP.

Each is built on both sides. The sender's is given the receiver's `descriptor`, which says how to reach it.
"""

import importlib
import os
import secrets
import socket
import threading
from typing import Any

import numpy as np

from transfer_backends import Pieces, Region

Descriptor = dict[str, Any]


class SocketStream:
    """As many bytes as the pieces have, from one buffer into one buffer."""

    def __init__(self, region: Region, peer: Descriptor | None) -> None:
        self._memory = region.memory
        if peer is None:
            listener = socket.create_server(("127.0.0.1", 0))
            self.descriptor = {"port": listener.getsockname()[1]}
            threading.Thread(target=self._receive, args=(listener,), daemon=True).start()
        else:
            self._connection = socket.create_connection(("127.0.0.1", peer["port"]))
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def write(self, pieces: Pieces) -> None:
        self._connection.sendall(pieces.nbytes.to_bytes(8))
        for start in range(0, pieces.nbytes, 1 << 20):  # faster than one call
            self._connection.sendall(self._memory[start : min(start + (1 << 20), pieces.nbytes)])
        self._connection.recv(1)

    def _receive(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        while nbytes := int.from_bytes(connection.recv(8, socket.MSG_WAITALL)):
            connection.recv_into(self._memory, nbytes, socket.MSG_WAITALL)
            connection.sendall(b"!")


class Mooncake:
    QUEUE = 2048  # a longer batch fails

    def __init__(self, region: Region, peer: Descriptor | None) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        self._region, self._peer = region, peer or {}
        self._engine = importlib.import_module("mooncake.engine").TransferEngine()
        self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self._engine.register_memory(region.address, region.nbytes)
        self.descriptor = {"name": f"127.0.0.1:{self._engine.get_rpc_port()}", "address": region.address}

    def write(self, pieces: Pieces) -> None:
        columns = (self._region.address + pieces.source, self._peer["address"] + pieces.destination, pieces.length)
        for start in range(0, len(pieces.length), self.QUEUE // 2):
            lists = [column[start : start + self.QUEUE // 2].tolist() for column in columns]
            if self._engine.batch_transfer_sync_write(self._peer["name"], *lists):
                raise RuntimeError("Mooncake failed a batch")


class Nixl:
    """The sender drives its own progress by spinning, which is faster than waiting for a thread."""

    def __init__(self, region: Region, peer: Descriptor | None) -> None:
        os.environ.update(UCX_TLS="tcp")
        self._region, self._peer = region, peer or {}
        self._nixl = nixl = importlib.import_module("nixl_cu13._bindings")
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = peer is None, 100_000  # at 0 it would spin through the others' turns
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        plugin = self._agent.createBackend("UCX", {})
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(region.address, region.nbytes, 0, "")]), [plugin])
        self.descriptor = {"metadata": self._agent.getLocalMD().hex(), "address": region.address}
        if peer is not None:
            self._name = self._agent.loadRemoteMD(bytes.fromhex(peer["metadata"]))

    def write(self, pieces: Pieces) -> None:
        sides = (self._region.address + pieces.source, self._peer["address"] + pieces.destination)
        rows = [np.column_stack([side, pieces.length, np.zeros_like(side)]) for side in sides]
        lists = [self._nixl.nixlXferDList(self._nixl.DRAM_SEG, side) for side in rows]
        request = self._agent.createXferReq(self._nixl.NIXL_WRITE, *lists, self._name)
        status = self._agent.postXferReq(request)
        while status != self._nixl.NIXL_SUCCESS:
            status = self._agent.getXferStatus(request)
        self._agent.releaseXferReq(request)


PEERS: dict[str, type[SocketStream | Mooncake | Nixl]] = {
    "one socket stream": SocketStream,
    "bare Mooncake": Mooncake,
    "bare NIXL": Nixl,
}
