"""Copies many pieces of host memory in one call, outside the GIL."""

import ctypes
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

MISSING: str | None = None  # if the native routine does not load: what that means, and the remedy
try:
    _native = ctypes.CDLL(str(Path(__file__).with_name("_copy.abi3.so")))
    _native.pd_copy.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool]
    _native.pd_copy.restype = None
except OSError:
    MISSING = "small pieces are copied slowly, from Python. Reinstall pdserve with a C++17 compiler"


@functools.cache
def warn_if_slow() -> None:
    """Log once that the native copy routine is missing, if it is."""
    if MISSING:
        log.warning("%s.", MISSING)


def copy(targets: NDArray[np.int64], sources: NDArray[np.int64], lengths: NDArray[np.int64], read_soon: bool) -> None:
    """Copy pieces between addresses that the caller has checked. Unless `read_soon`, they bypass the CPU cache."""
    rows = np.column_stack([targets, sources, lengths]).astype(np.int64, order="C", copy=False)
    if MISSING:
        for target, source, length in rows.tolist():
            ctypes.memmove(target, source, length)
    else:
        _native.pd_copy(rows.ctypes.data, len(rows), read_soon)


def portions(
    addresses: NDArray[np.int64], lengths: NDArray[np.int64], nbytes: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]]:
    """Lay pieces end to end and cut them into portions of `nbytes`.

    Yields, for each portion, the addresses of its pieces, their offsets within the portion, and their lengths.
    """
    ends = np.cumsum(lengths)
    starts = ends - lengths
    for first in range(0, int(lengths.sum()), nbytes):
        overlapping = slice(ends.searchsorted(first, "right"), starts.searchsorted(first + nbytes))
        low = np.maximum(starts[overlapping], first)
        high = np.minimum(ends[overlapping], first + nbytes)
        yield addresses[overlapping] + low - starts[overlapping], low - first, high - low
