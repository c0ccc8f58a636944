"""Packs a batch's columns into one array, so that one copy takes them all to the device."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch

from pdserve.kernels.copies import upload
from pdserve.kernels.forward_batch import ForwardBatch, HostBatch
from pdserve.kernels.interface import ForwardFn, Kernels, ReplayableForward

ALIGNMENT = 4  # entries, or 16 bytes. Triton would compile a kernel again for a column with another alignment.


def aligned_offsets(lengths: Iterable[int]) -> list[int]:
    """Where each column of these lengths starts in a packed array, and then the length of that array."""
    return list(accumulate((length + -length % ALIGNMENT for length in lengths), initial=0))


class PackedInputs:
    """A batch in one array on the host. `host_batch` has views of that array."""

    def __init__(self, columns: HostBatch) -> None:
        *offsets, total = aligned_offsets(map(len, columns))
        self._slices = [slice(offset, offset + len(column)) for offset, column in zip(offsets, columns, strict=True)]
        self._packed = np.zeros(total, np.int32)
        for where, column in zip(self._slices, columns, strict=True):
            self._packed[where] = column
        self.host_batch = ForwardBatch(*(torch.from_numpy(self._packed[where]) for where in self._slices))

    def to_device(self, device: torch.device) -> ForwardBatch:
        if device.type == "cpu":
            return self.host_batch
        packed = upload(torch.from_numpy(self._packed), device)
        return ForwardBatch(*(packed[where] for where in self._slices))


def load_batch(columns: HostBatch, forward: ForwardFn, kernels: Kernels) -> ForwardBatch:
    """The batch to call `forward` with: in its own buffers if it has any, or else planned and on the device."""
    if isinstance(forward, ReplayableForward):
        return forward.load(columns)
    packed = PackedInputs(columns)
    kernels.plan(packed.host_batch, max(columns.seq_lens, default=0), graph=False)
    return packed.to_device(kernels.device)
