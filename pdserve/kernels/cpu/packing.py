"""Lays out weights in the *panels* that the C++ matmuls read. csrc/panels.h describes those.

A panel holds two vectors' worth of output features, its two *halves*, for every input feature in turn. So the inner
loop of a matmul reads its weights from consecutive addresses.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from pdserve.kernels.cpu.library import DTYPES, Argument, KernelLibrary
from pdserve.kernels.weights import Activation, PackedWeight


def pack_weight(
    library: KernelLibrary, weight: Tensor, dtype: torch.dtype, bias: Tensor | None, activation: Activation
) -> PackedWeight:
    """Copies a weight of shape (out_features, in_features) into panels for this library's instruction set."""
    lanes = library.lanes
    gated = activation.gated
    in_features = weight.shape[1]
    out_features = len(weight) // 2 if gated else len(weight)
    outputs_per_panel = lanes if gated else 2 * lanes  # gates fill one half of a gated panel
    num_panels = math.ceil(out_features / outputs_per_panel)

    # Each case allocates its own order of dimensions, and fills it through a view as (panel, half, lane, input).
    if dtype is torch.bfloat16 and library.has_bf16_dot:
        # These instructions multiply two neighbouring inputs at once, and AMX takes 32 at a time.
        multiple = 32 if library.has_amx else 2
        padded_inputs = math.ceil(in_features / multiple) * multiple
        panels = allocate_weight((num_panels, padded_inputs // 2, 2, lanes, 2), dtype)
        for parity in (0, 1):
            columns = weight[:, parity::2]
            _fill_panels(panels[:, : columns.shape[1], ..., parity].permute(0, 2, 3, 1), columns, gated)
    elif dtype is torch.bfloat16:
        # The two halves share each 32-bit lane, so that a shift and a mask upcast them.
        panels = allocate_weight((num_panels, in_features, lanes, 2), dtype)
        _fill_panels(panels.permute(0, 3, 2, 1), weight, gated)
    else:
        panels = allocate_weight((num_panels, in_features, 2, lanes), dtype)
        _fill_panels(panels.permute(0, 2, 3, 1), weight, gated)

    packed_bias = None
    if bias is not None:
        packed_bias = torch.zeros(num_panels, 2, lanes, 1)
        _fill_panels(packed_bias, bias[:, None], gated)
    return PackedWeight(panels, packed_bias, in_features, out_features, activation)


def stack_arguments(stack: PackedWeight) -> tuple[Argument, ...]:
    """A stack of weights, as the fields of `Stack` in csrc/grouped_gemm.h."""
    shape = (stack.in_features, stack.out_features, DTYPES[stack.weight.dtype], stack.activation)
    return stack.weight, stack.bias, stack.scale, *shape, float(stack.limit), float(stack.alpha)


def allocate_weight(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros in a mapping of their own, outside the heap that loading fragments, and in huge pages if possible."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # only a hint, which some operating systems do not know
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _fill_panels(panels: Tensor, rows: Tensor, gated: bool) -> None:
    """Copies a weight's rows into a view of shape (panel, half, lane, input). A gate and its up row share a lane."""
    if gated:
        for half, half_rows in enumerate(rows.chunk(2)):
            _fill_panels(panels[:, half : half + 1], half_rows, gated=False)
        return
    _, halves, lanes, in_features = panels.shape
    full_panels = len(rows) // (halves * lanes)
    full_rows = full_panels * halves * lanes
    panels[:full_panels] = rows[:full_rows].reshape(full_panels, halves, lanes, in_features)
    for half, rest in enumerate(rows[full_rows:].split(lanes)):
        if len(rest):
            panels[full_panels, half, : len(rest)] = rest
