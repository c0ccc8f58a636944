"""Memory for packed weights: in huge pages, and outside the heap that loading fragments.

A decode step reads every weight once, so with small pages it would miss the TLB every 4 KiB. Many weights are smaller
than a huge page, and so they share mappings.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from pdserve.system.machine import map_huge_pages

ALIGNMENT = 64  # a cache line
CHUNK_BYTES = 64 << 20  # of a mapping that small weights share. Only the part that they fill takes memory.
LARGE_BYTES = 16 << 20  # from this size on, a weight has a mapping of its own, which is unmapped with it


class WeightMemory:
    """Gives out zeroed tensors. A small one's memory, once it is dropped, goes to the next of its size."""

    def __init__(self) -> None:
        self._unused = memoryview(b"")  # the rest of the newest chunk
        self._dropped: dict[int, list[memoryview]] = defaultdict(list)  # by size

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= LARGE_BYTES:
            return torch.frombuffer(map_huge_pages(nbytes), dtype=dtype).view(shape)

        dropped = self._dropped[nbytes]
        is_reused = bool(dropped)
        memory = dropped.pop() if is_reused else self._take(nbytes)
        loan = np.frombuffer(memory, np.uint8)
        if is_reused:
            loan.fill(0)
        weakref.finalize(loan, dropped.append, memory)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def _take(self, nbytes: int) -> memoryview:
        if nbytes > len(self._unused):
            self._unused = memoryview(map_huge_pages(CHUNK_BYTES))
        taken = self._unused[:nbytes]
        self._unused = self._unused[math.ceil(nbytes / ALIGNMENT) * ALIGNMENT :]
        return taken
