"""Stores bfloat16 panels in about 12 bits a weight, with no bit lost. csrc/compressed_panels.h has the format."""

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.cpu.library import KernelLibrary
from pdserve.kernels.weights import PackedWeight


def compress(library: KernelLibrary, packed: PackedWeight) -> PackedWeight:
    """A copy of a weight whose panels are bfloat16, with an even number of inputs."""
    panels = packed.weight
    step_weights = 4 * library.lanes
    num_steps = panels.numel() // step_weights
    compressed = library.weight_memory.zeros((len(panels), panels.shape[1] * 3 // 2), torch.uint8)
    room = torch.empty(1 + num_steps, step_weights, dtype=torch.uint8)  # only the part that is written takes memory
    num_escapes = library.native.pd_compress_panels(
        _address(panels), ctypes.c_int64(num_steps), _address(compressed), _address(room)
    )
    escapes = library.weight_memory.zeros((num_escapes, step_weights), torch.uint8)
    return replace(packed, weight=compressed, escapes=escapes.copy_(room[:num_escapes]))


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())
