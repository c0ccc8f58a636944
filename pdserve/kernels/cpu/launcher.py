"""Runs a kernel call at once or, while a forward pass is being recorded, adds it to the recording."""

import ctypes

import torch
from torch import Tensor

from pdserve.kernels.cpu.library import Argument, KernelLibrary, Program
from pdserve.kernels.cpu.packing import weight_arguments
from pdserve.kernels.cpu.recording import RecordedForward
from pdserve.kernels.weights import PackedWeight


class KernelLauncher:
    """The one way in which the CPU kernels get output buffers and reach the C++ library."""

    def __init__(self, library: KernelLibrary) -> None:
        self._library = library
        self.recording: RecordedForward | None = None

    def empty(self, rows: int, width: int) -> Tensor:
        """An uninitialised float32 matrix for a kernel to write to."""
        if self.recording is not None:
            return self.recording.empty(rows, width)
        return torch.empty(rows, width)

    def weight_arguments(self, packed: PackedWeight) -> tuple[Argument, ...]:
        """A weight or a stack of them, as the arguments of a call."""
        return weight_arguments(self._library, packed)

    def call(self, kernel: str, count: int, *arguments: Argument) -> None:
        """Calls `pd_<kernel>` for `count` rows or sequences. The arguments are the fields of its struct in csrc/."""
        if self.recording is not None:
            self.recording.add_call(kernel, count, *arguments)
            return
        program = Program(self._library)
        count_cell = ctypes.c_int64(count)  # the program has only its address, so it must outlive the run
        program.add(kernel, count_cell, *arguments)
        program.run(0, 1)
