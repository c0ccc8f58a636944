"""How each backend is run on a machine with no RDMA device and no NPU."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.cluster import free_port

MOVING = ["shm", "tcp", "mooncake", "nixl", "ascend"]
INJECTED = Path(__file__).with_name("injected")
CLONE_NEWNET = 0x40000000


def protocol_for(backend):
    return {"mooncake": "tcp", "nixl": "tcp", "ascend": "sdma"}.get(backend)


def flags_for(backend):
    protocol = protocol_for(backend)
    return {"transfer_backend": backend} | ({"transfer_protocol": protocol} if protocol else {})


def injection(folder):
    """Variables under which a new process has the stand-in for memfabric, whose store is this folder."""
    path = os.pathsep.join(filter(None, (str(INJECTED), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "STAND_IN_STORE": folder, "ASCEND_MF_STORE_URL": f"tcp://127.0.0.1:{free_port()}"}


@contextlib.contextmanager
def private_network():
    """Puts this thread, and all that it starts, where there is only a loopback of its own. Yields whether it could."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as home:
        if not (shutil.which("tc") and os.geteuid() == 0 and libc.unshare(CLONE_NEWNET) == 0):
            yield False
            return
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield True
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0
