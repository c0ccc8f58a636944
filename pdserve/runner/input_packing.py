"""A step's columns in one array, so that one copy takes them to the device."""

from itertools import accumulate

import numpy as np
import torch

from pdserve.kernels.copies import upload
from pdserve.kernels.interface import ForwardBatch


class PackedInputs:
    def __init__(self, columns: list[list[int]]) -> None:
        # Each starts at a multiple of 16 bytes, since Triton would compile again for other alignments.
        starts = [0, *accumulate(len(column) + -len(column) % 4 for column in columns)]
        self._places = [slice(start, start + len(column)) for start, column in zip(starts, columns, strict=False)]
        self._numbers = np.zeros(starts[-1], np.int32)
        for place, column in zip(self._places, columns, strict=True):
            self._numbers[place] = column
        self.batch = ForwardBatch(*(torch.from_numpy(self._numbers[place]) for place in self._places))

    def on(self, device: torch.device) -> ForwardBatch:
        if device.type == "cpu":
            return self.batch
        numbers = upload(torch.from_numpy(self._numbers), device)
        return ForwardBatch(*(numbers[place] for place in self._places))
