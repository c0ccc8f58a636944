"""A step's columns in one array, so that one copy takes them to the device."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.interface import Batch


class Inputs:
    def __init__(self, columns: list[list[int]]) -> None:
        self.sizes = list(map(len, columns))
        self.starts = [
            0,
            *accumulate(size + -size % 4 for size in self.sizes),
        ]  # Triton recompiles for other alignments
        numbers = np.zeros(self.starts[-1], np.int32)
        for start, column in zip(self.starts, columns, strict=False):
            numbers[start : start + len(column)] = column
        self.packed = torch.from_numpy(numbers)
        self.batch = Batch(
            *(torch.from_numpy(numbers[at : at + n]) for at, n in zip(self.starts, self.sizes, strict=False))
        )

    def on(self, device: torch.device) -> Batch:
        return self.batch if device.type == "cpu" else self.within(upload(self.packed, device))

    def within(self, packed: Tensor) -> Batch:
        return Batch(*(packed[start : start + size] for start, size in zip(self.starts, self.sizes, strict=False)))
