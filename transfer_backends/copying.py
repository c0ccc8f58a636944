"""Copies many pieces of host memory in one call, outside the GIL."""

import ctypes
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

MISSING: str | None = None
try:
    _native = ctypes.CDLL(str(Path(__file__).with_name("_copy.abi3.so")))
    _native.pd_copy.argtypes, _native.pd_copy.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool], None
except OSError:
    MISSING = "small pieces are copied slowly, from Python. Reinstall pdserve with a C++17 compiler"


@functools.cache
def warn_if_slow() -> None:
    if MISSING:
        log.warning("%s.", MISSING)


def copy(targets: NDArray[np.int64], sources: NDArray[np.int64], lengths: NDArray[np.int64], read_soon: bool) -> None:
    """Between addresses that the caller has checked. Unless they are read soon, the targets bypass the cache."""
    rows = np.column_stack([targets, sources, lengths]).astype(np.int64, order="C", copy=False)
    if MISSING:
        for target, source, length in rows.tolist():
            ctypes.memmove(target, source, length)
    else:
        _native.pd_copy(rows.ctypes.data, len(rows), read_soon)


def portions(
    addresses: NDArray[np.int64], lengths: NDArray[np.int64], nbytes: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]]:
    """Pieces laid end to end and cut every `nbytes`: their addresses, places within the portion, and lengths."""
    ends = np.cumsum(lengths)
    starts = ends - lengths
    for first in range(0, int(lengths.sum()), nbytes):
        some = slice(ends.searchsorted(first, "right"), starts.searchsorted(first + nbytes))
        low, high = np.maximum(starts[some], first), np.minimum(ends[some], first + nbytes)
        yield addresses[some] + low - starts[some], low - first, high - low
