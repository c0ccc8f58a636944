"""Memory that a backend can register."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from typing import Self

SPAN, GAP = 1 << 45, 2 << 20

_cursor, _moving = secrets.randbelow(SPAN), threading.Lock()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype, _libc.munmap.argtypes = ctypes.c_ssize_t, [ctypes.c_void_p, ctypes.c_size_t]


class Region:
    """Zeroed host memory, committed as it is touched. It has no name, so not even SIGKILL leaves it behind."""

    device = "cpu"
    pci: str | None = None
    fd: int | None = None
    _owner: object

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.fd = os.memfd_create("pdserve-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)  # a peer cannot resize it
        self._owner = mapping = mmap.mmap(self.fd, nbytes)
        self.address = address_of(mapping)

    @classmethod
    def wrap(cls, owner: object, address: int, nbytes: int, device: str = "cpu", pci: str | None = None) -> Self:
        """Memory that `owner` keeps alive, such as a tensor on "cuda:0". `pci` is that device's bus address."""
        region = cls.__new__(cls)
        region._owner, region.address, region.nbytes, region.device, region.pci = owner, address, nbytes, device, pci
        return region

    @property
    def kind(self) -> str:
        return kind_of(self.device)

    @property
    def memory(self) -> memoryview:
        if self.kind != "cpu":
            raise ValueError(f"memory on {self.device} has no view on the host")
        array = (ctypes.c_char * self.nbytes).from_address(self.address)
        array.owner = self._owner  # type: ignore[attr-defined]  # the view may outlive the region
        return memoryview(array).cast("B")


@contextlib.contextmanager
def alias(region: Region) -> Iterator[int]:
    """Maps a region's own memory once more, where no alias has been: they go round 32 TiB, from a random start."""
    global _cursor
    with _moving:
        _cursor = (_cursor + GAP) // GAP * GAP % SPAN
        wanted, _cursor = SPAN // 2 + _cursor, _cursor + region.nbytes
    address = _libc.mmap(wanted, region.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, region.fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map the region again")
    try:
        yield address
    finally:
        _libc.munmap(address, region.nbytes)


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)
