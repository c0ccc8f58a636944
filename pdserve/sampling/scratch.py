"""Buffers of the size of a step's logits, which each step uses again.

Allocated anew, they fragment glibc's heap: small results come to lie between them, and the process grows by gigabytes.
"""

import threading

from torch import Tensor


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.by_use: dict[str, Tensor] = {}


_buffers = _Buffers()


def scratch(use: str, rows: int, logits: Tensor) -> Tensor:
    """An uninitialized buffer with so many rows like those of `logits`, valid until the next call for this `use`."""
    shape = rows, logits.shape[1]
    if not logits.is_cpu:
        return logits.new_empty(shape)  # torch keeps a device's freed blocks for reuse
    size = rows * logits.shape[1]
    buffer = _buffers.by_use.get(use)
    if buffer is None or len(buffer) < size or buffer.dtype != logits.dtype:
        doubled = 1 << (rows - 1).bit_length()  # so that a growing batch seldom needs a new one
        buffer = _buffers.by_use[use] = logits.new_empty(doubled * logits.shape[1])
    return buffer[:size].view(shape)
