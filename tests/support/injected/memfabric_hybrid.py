"""A stand-in for Huawei's library, for machines with no NPU.

Like the real engine it writes one-sidedly into another process, only from Prefill to Decode, and only
between registered ranges. Sessions find each other in the folder STAND_IN_STORE, where calls are also logged.
"""

import ctypes
import enum
import json
import os
import random
from pathlib import Path

PR_SET_PTRACER, PR_SET_PTRACER_ANY = 0x59616D61, -1
_libc = ctypes.CDLL(None)
_libc.process_vm_writev.restype = ctypes.c_ssize_t


def _store():
    return Path(os.environ["STAND_IN_STORE"])


def _record(*call):
    with (_store() / "calls").open("a") as file:
        print(json.dumps(call), file=file)


def _covered(ranges, address, length):
    return any(start <= address and address + length <= start + size for start, size in ranges)


class TransDataOpType(enum.Enum):
    SDMA = 1
    HOST_RDMA = 2
    DEVICE_RDMA = 8


def create_config_store(store_url):
    _record("create_config_store", store_url)
    return 0


class TransferEngine:
    TransDataOpType = TransDataOpType

    def __init__(self):
        self._port, self._entry = 0, None

    def get_rpc_port(self):
        return self._port

    def initialize(
        self,
        store_url,
        session_id,
        role,
        device_id,
        data_op_type=TransDataOpType.SDMA,
        store_server_role="Decode",
        nic="",
    ):
        _record("initialize", store_url, session_id, role, device_id, data_op_type.name)
        if role not in ("Prefill", "Decode") or not store_url.startswith("tcp://"):
            return -1
        host, _, port = session_id.rpartition(":")
        self._port = int(port) or random.SystemRandom().randrange(1024, 2**31)
        self._file = _store() / f"{host}:{self._port}"
        self._entry = {"pid": os.getpid(), "role": role, "operation": data_op_type.name, "ranges": []}
        _libc.prctl(PR_SET_PTRACER, ctypes.c_long(PR_SET_PTRACER_ANY), 0, 0, 0)
        return 0

    def register_memory(self, buffer_addr, capacity):
        self._entry["ranges"].append((buffer_addr, capacity))
        self._file.write_text(json.dumps(self._entry))
        return 0

    def batch_transfer_sync_write(self, dest_session, buffers, peer_buffers, lengths, flags=0):
        if self._entry is None or not (file := _store() / dest_session).exists():
            return -1
        ours, peer = self._entry, json.loads(file.read_text())
        if (ours["role"], peer["role"], ours["operation"]) != ("Prefill", "Decode", peer["operation"]):
            return -1
        for source, target, length in zip(buffers, peer_buffers, lengths, strict=True):
            if not (_covered(ours["ranges"], source, length) and _covered(peer["ranges"], target, length)):
                return -1
            here, there = ((ctypes.c_size_t * 2)(address, length) for address in (source, target))
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            if _libc.process_vm_writev(peer["pid"], here, one, there, one, none) != length:
                return -1
        return 0

    def destroy(self):
        _record("destroy")
        self._file.unlink(missing_ok=True)
        self._entry = None

    def unInitialize(self):
        _record("unInitialize")
