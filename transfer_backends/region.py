"""Memory that a backend can register."""

import ctypes
import fcntl
import mmap
import os
import weakref
from typing import Self

# Linux's own numbers. Python's builds for an old libc, such as conda-forge's, lack their names and `os.memfd_create`.
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 2, 4


class Region:
    """A range of memory that a backend can register. `wrap` makes one from memory that already exists.

    The constructor allocates zeroed host memory, which is committed as it is touched. Another process can map it
    through `fd`. It has no name, so not even SIGKILL leaves it behind.
    """

    device = "cpu"
    pci: str | None = None
    fd: int | None = None
    _owner: object

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.fd = int(ctypes.CDLL(None, use_errno=True).memfd_create(b"pdserve-pool", MFD_CLOEXEC | MFD_ALLOW_SEALING))
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        fcntl.fcntl(self.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)  # a peer cannot resize it
        mapping = mmap.mmap(self.fd, nbytes)
        self._owner = mapping
        self.address = address_of(mapping)

    @classmethod
    def wrap(cls, owner: object, address: int, nbytes: int, device: str = "cpu", pci: str | None = None) -> Self:
        """Memory that `owner` keeps alive, such as a tensor on "cuda:0". `pci` is that device's bus address."""
        region = cls.__new__(cls)
        region._owner = owner
        region.address = address
        region.nbytes = nbytes
        region.device = device
        region.pci = pci
        return region

    @property
    def kind(self) -> str:
        """The kind of its device, such as "cpu" or "cuda"."""
        return kind_of(self.device)

    @property
    def memory(self) -> memoryview:
        """A view of its bytes, if it is in host memory."""
        if self.kind != "cpu":
            raise ValueError(f"memory on {self.device} has no view on the host")
        array = (ctypes.c_char * self.nbytes).from_address(self.address)
        array.owner = self._owner  # type: ignore[attr-defined]  # the view may outlive the region
        return memoryview(array).cast("B")


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def kind_of(device: str) -> str:
    """The kind of a device: "cuda" for "cuda:1"."""
    return device.partition(":")[0]


def index_of(device: str) -> int:
    """The index of a device: 1 for "cuda:1", and 0 if it has none."""
    return int(device.partition(":")[2] or 0)
