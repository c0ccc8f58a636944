"""Maps a region at further addresses, so that the address which a fenced peer knows can be unmapped for good."""

import contextlib
import ctypes
import mmap
import secrets
import threading
from collections.abc import Iterator

from transfer_backends.region import Region

SPAN = 1 << 45  # of the address space that aliases are placed in
GAP = 2 << 20

_cursor = secrets.randbelow(SPAN)
_cursor_lock = threading.Lock()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@contextlib.contextmanager
def alias(region: Region) -> Iterator[int]:
    """Map a region once more, and yield the new address.

    No earlier alias has had that address, since aliases go round 32 TiB from a random start.
    """
    global _cursor
    with _cursor_lock:
        _cursor = (_cursor + GAP) // GAP * GAP % SPAN
        wanted = SPAN // 2 + _cursor
        _cursor += region.nbytes
    address = _libc.mmap(wanted, region.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, region.fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map the region again")
    try:
        yield address
    finally:
        _libc.munmap(address, region.nbytes)
