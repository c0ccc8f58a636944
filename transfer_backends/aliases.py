"""Second addresses for a region, so that one which a fenced peer knows can be retired."""

import contextlib
import ctypes
import mmap
import secrets
import threading
from collections.abc import Iterator

from transfer_backends.region import Region

SPAN, GAP = 1 << 45, 2 << 20

_cursor, _moving = secrets.randbelow(SPAN), threading.Lock()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype, _libc.munmap.argtypes = ctypes.c_ssize_t, [ctypes.c_void_p, ctypes.c_size_t]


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
