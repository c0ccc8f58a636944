"""Lays out weights in the *panels* that the C++ matmuls read: see csrc/panels.h and csrc/quantized_panels.h.

A panel holds two vectors' worth of output features, its two *halves*, for every input feature in turn. So the inner
loop of a matmul reads its weights from consecutive addresses.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.cpu.compression import compress
from pdserve.kernels.cpu.library import DTYPES, Argument, KernelLibrary
from pdserve.kernels.quantized import GROUP_MULTIPLE, QuantizedWeight, QuantScheme, ValueType, Weight
from pdserve.kernels.weights import Activation, InputRounding, PackedWeight

SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
"""The types of group scales, in the order of `ScaleType` in csrc/packed_weight.h."""

FP8_TYPES = (ValueType.FP8_E4M3, ValueType.FP8_E5M2)
INPUT_GROUP_SIZE = 32  # inputs that share a scale when they are rounded to int8. Quantized panels hold whole groups.
UNQUANTIZED = -1  # in place of a `ValueType`

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


def pack_weight(
    library: KernelLibrary, weight: Weight, dtype: torch.dtype, bias: Tensor | None, activation: Activation
) -> PackedWeight:
    """Copies a weight of shape (out_features, in_features) into panels for this library's instruction set."""
    layout = _PanelLayout(library, activation.gated, len(weight))
    packed_bias = None if bias is None else layout.by_column(bias[:, None].float())
    packed = PackedWeight(torch.empty(0), packed_bias, weight.shape[1], layout.out_features, activation)
    if isinstance(weight, Tensor):
        if dtype is torch.bfloat16 and library.compresses_panels:
            return compress(library, replace(packed, weight=_dense_panels(library, layout, weight, dtype, _zeros)))
        return replace(packed, weight=_dense_panels(library, layout, weight, dtype, library.weight_memory.zeros))

    group_size = weight.scheme.group_size
    if group_size is not None and group_size % GROUP_MULTIPLE:
        raise ValueError(f"the size of a group must be a multiple of {GROUP_MULTIPLE}, not {group_size}")
    return replace(
        packed,
        weight=_quantized_panels(layout, weight),
        scale=None if weight.row_scales is None else weight.row_scales.clone(memory_format=torch.contiguous_format),
        scheme=weight.scheme,
        group_scales=None if weight.group_scales is None else layout.by_column(weight.group_scales),
        zeros=None if weight.zeros is None else layout.by_column(weight.zeros),
        input_rounding=_input_rounding(library, weight.scheme, dtype),
    )


def weight_arguments(library: KernelLibrary, packed: PackedWeight) -> tuple[Argument, ...]:
    """A weight or a stack of them, as the fields of `PackedWeight` in csrc/packed_weight.h."""
    tensors = (packed.weight, packed.bias, packed.scale, packed.group_scales, packed.zeros, packed.escapes)
    panel_bytes = packed.weight.shape[-1] * packed.weight.itemsize
    escape_bytes = 0 if packed.escapes is None else packed.escapes.shape[-2:].numel()
    shape = (packed.in_features, packed.out_features, panel_bytes, escape_bytes)
    epilogue = (packed.activation, float(packed.limit), float(packed.alpha))
    if packed.scheme is None:
        dtype = packed.weight.dtype if packed.escapes is None else torch.bfloat16
        return *tensors, *shape, DTYPES[dtype], *epilogue, UNQUANTIZED, 0, 0, 0, 0

    value_type, group_size = packed.scheme
    scale_type = 0 if packed.group_scales is None else SCALE_TYPES.index(packed.group_scales.dtype)
    groups = (value_type, scale_type, group_size or _padded_inputs(packed.in_features))
    rounding = packed.input_rounding
    dtype = torch.bfloat16 if rounding.dtype is torch.bfloat16 else torch.float32
    return *tensors, *shape, DTYPES[dtype], *epilogue, *groups, rounding.group_size, library.has_int8_dot


class _PanelLayout:
    """Which panel, half and lane each row of a weight goes to. A gate and its up row share a lane."""

    def __init__(self, library: KernelLibrary, gated: bool, num_rows: int) -> None:
        self._memory = library.weight_memory
        self.lanes = library.lanes
        self._gated = gated
        self.out_features = num_rows // 2 if gated else num_rows
        self.num_panels = math.ceil(self.out_features / (self.lanes if gated else 2 * self.lanes))

    def fill(self, panels: Tensor, rows: Tensor) -> None:
        """Copies the rows into a view of shape (panel, half, lane, *the shape of a row)."""
        if self._gated:
            for half, half_rows in enumerate(rows.chunk(2)):
                self._fill_in_order(panels[:, half : half + 1], half_rows)
        else:
            self._fill_in_order(panels, rows)

    def by_column(self, rows: Tensor) -> Tensor:
        """A copy of a matrix, in the shape (panel, column, half, lane)."""
        packed = self._memory.zeros((self.num_panels, rows.shape[1], 2, self.lanes), rows.dtype)
        self.fill(packed.permute(0, 2, 3, 1), rows)
        return packed

    def _fill_in_order(self, panels: Tensor, rows: Tensor) -> None:
        halves = panels.shape[1]
        full_panels = len(rows) // (halves * self.lanes)
        full_rows = full_panels * halves * self.lanes
        panels[:full_panels] = rows[:full_rows].unflatten(0, (full_panels, halves, self.lanes))
        for half, rest in enumerate(rows[full_rows:].split(self.lanes)):
            if len(rest):
                panels[full_panels, half, : len(rest)] = rest


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory for panels that are dropped again."""
    return torch.zeros(shape, dtype=dtype)


def _dense_panels(
    library: KernelLibrary, layout: _PanelLayout, weight: Tensor, dtype: torch.dtype, zeros: Allocator
) -> Tensor:
    """An unquantized weight, with one panel in each row."""
    in_features = weight.shape[1]
    if dtype is torch.bfloat16 and library.has_bf16_dot:
        # These instructions multiply two neighbouring inputs at once, and AMX takes 32 at a time.
        multiple = 32 if library.has_amx else 2
        padded_inputs = math.ceil(in_features / multiple) * multiple
        panels = zeros((layout.num_panels, padded_inputs // 2, 2, layout.lanes, 2), dtype)
        for parity in (0, 1):
            columns = weight[:, parity::2]
            layout.fill(panels[:, : columns.shape[1], ..., parity].permute(0, 2, 3, 1), columns)
    elif dtype is torch.bfloat16:
        # The two halves share each 32-bit lane, so that a shift and a mask upcast them.
        padded_inputs = in_features + in_features % 2 if library.compresses_panels else in_features
        panels = zeros((layout.num_panels, padded_inputs, layout.lanes, 2), dtype)
        layout.fill(panels[:, :in_features].permute(0, 3, 2, 1), weight)
    else:
        panels = zeros((layout.num_panels, in_features, 2, layout.lanes), dtype)
        layout.fill(panels.permute(0, 2, 3, 1), weight)
    return panels.flatten(1)


def _quantized_panels(layout: _PanelLayout, weight: QuantizedWeight) -> Tensor:
    """A quantized weight's values as bytes, with one panel in each row.

    The kernels would read E4M3's NaN as 480, so they rely on the checkpoint readers to refuse it.
    """
    value_type = weight.scheme.value_type
    row_bytes = _padded_inputs(weight.in_features) // value_type.per_byte
    values = functional.pad(weight.values, (0, row_bytes - weight.values.shape[1])).contiguous()

    # The values of one row that a step holds move together, as one word.
    words = values.view(torch.int32 if value_type is ValueType.INT8 else torch.int16)
    steps = layout.by_column(words).view(torch.uint8)
    if value_type is ValueType.INT8:
        steps ^= 0x80  # adds 128
    elif value_type.per_byte == 2:
        # Neighbouring inputs share a byte so far. In a panel, the two halves do.
        first = steps[:, :, 0]
        second = steps[:, :, 1]
        even_inputs = first & 0x0F | second << 4
        odd_inputs = first >> 4 | second & 0xF0
        torch.stack([even_inputs, odd_inputs], dim=-1, out=steps.view(*first.shape, 2))
    return steps.flatten(1)


def _padded_inputs(in_features: int) -> int:
    return math.ceil(in_features / INPUT_GROUP_SIZE) * INPUT_GROUP_SIZE


def _input_rounding(library: KernelLibrary, scheme: QuantScheme, dtype: torch.dtype) -> InputRounding:
    """Integer dot products for every weight whose values are small integers. FP8 is multiplied as `dtype` would be."""
    if dtype is torch.float32:
        return InputRounding()
    if scheme.value_type in FP8_TYPES:
        return InputRounding(dtype) if dtype is torch.bfloat16 and library.has_bf16_dot else InputRounding()
    return InputRounding(torch.int8, math.gcd(INPUT_GROUP_SIZE, scheme.group_size or INPUT_GROUP_SIZE))
