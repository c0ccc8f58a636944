"""Runs a kernel call at once or, while a forward pass is being recorded, adds it to the recording."""

import weakref

import torch
from torch import Tensor

from pdserve.kernels.cpu.library import Argument, KernelLibrary, encode
from pdserve.kernels.cpu.packing import weight_arguments
from pdserve.kernels.cpu.recording import RecordedForward
from pdserve.kernels.weights import PackedWeight


class KernelLauncher:
    """The one way in which the CPU kernels get output buffers and reach the C++ library."""

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self.recording: RecordedForward | None = None
        self._encoded_weights: dict[int, bytes] = {}  # by the `id` of each weight that is alive

    def empty(self, rows: int, width: int) -> Tensor:
        """An uninitialised float32 matrix for a kernel to write to."""
        if self.recording is not None:
            return self.recording.empty(rows, width)
        return torch.empty(rows, width)

    def weight_arguments(self, packed: PackedWeight) -> tuple[Argument, ...]:
        """A weight or a stack of them, as the arguments of a call. They are encoded once, for every later call."""
        key = id(packed)
        if key not in self._encoded_weights:
            self._encoded_weights[key] = encode(weight_arguments(self._library, packed))
            weakref.finalize(packed, self._encoded_weights.pop, key)
        return (self._encoded_weights[key],)

    def call(self, kernel: str, count: int, *arguments: Argument) -> None:
        """Calls `pd_<kernel>` for `count` rows or sequences. The arguments are the fields of its struct in csrc/."""
        if self.recording is not None:
            self.recording.add_call(kernel, count, *arguments)
            return
        self._library.call(kernel, count, arguments)
