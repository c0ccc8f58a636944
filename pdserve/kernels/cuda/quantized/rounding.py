"""The type that a matmul with a quantized weight multiplies in, and the kernel that quantizes its inputs."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import (
    FLOAT32_MAX,
    FP8_MAX,
    Pointer,
    Value,
    await_inputs,
    clamp,
    downcast,
    release_next,
)
from pdserve.kernels.cuda.quantized.dequantize import kernel_view
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.quantized import QuantScheme, ValueType
from pdserve.kernels.weights import InputRounding, PackedWeight

INPUT_GROUP = 128  # the most columns that are summed in an 8-bit tensor core before the sum is added to a float32
MIN_INPUT_GROUP = 64  # with smaller groups, scaling each one's sums costs more than dequantizing the weight
ROW_MULTIPLE = 16  # with column-major scales. Libraries need each column of them to be aligned.

FLOAT32_TINY = constexpr(torch.finfo(torch.float32).tiny)
ROUNDER = constexpr(1.5 * 2**23)  # a sum with it has no fraction, and ends in the bits of the nearest integer


class MatmulInputs(NamedTuple):
    """A matmul's rows, in the type of its `input_rounding`."""

    values: Tensor
    scales: Tensor | None  # for an 8-bit type: float32, (rows, groups)


def choose_rounding(target: GpuTarget, scheme: QuantScheme, dtype: torch.dtype) -> InputRounding:
    """An 8-bit type where the GPU has tensor cores for the weight's values as they are, and otherwise `dtype`."""
    value_type, group_size = scheme
    if dtype is torch.float32:
        return InputRounding()
    if value_type is ValueType.INT8 and group_size is None:
        return InputRounding(torch.int8, INPUT_GROUP)  # one scale for a row would let an outlier erase the rest
    if value_type is ValueType.FP8_E4M3 and target.capability >= 89:
        if group_size is None:
            return InputRounding(torch.float8_e4m3fn)
        if group_size % MIN_INPUT_GROUP == 0:
            return InputRounding(torch.float8_e4m3fn, math.gcd(group_size, INPUT_GROUP))
    return InputRounding(dtype)


def round_for_matmul(
    target: GpuTarget, x: Tensor, packed: PackedWeight, *, column_major_scales: bool = False
) -> MatmulInputs:
    """The inputs of this weight's matmul, which are the first `in_features` columns of `x`.

    With `column_major_scales`, rows of zeros follow them, up to a multiple of `ROW_MULTIPLE`.
    """
    dtype, group_size = packed.input_rounding
    x = x.contiguous()
    if dtype.itemsize > 1:
        return MatmulInputs(x.to(dtype), None)
    depth = packed.in_features
    group_size = group_size or next_power_of_2(depth)
    num_groups = cdiv(depth, group_size)
    groups_at_once = min(next_power_of_2(num_groups), max(1, 2048 // group_size))
    if column_major_scales:
        padded_rows = cdiv(len(x), ROW_MULTIPLE) * ROW_MULTIPLE
        scales = x.new_empty(num_groups, padded_rows, dtype=torch.float32).T
    else:
        scales = x.new_empty(len(x), num_groups, dtype=torch.float32)
    values = x.new_empty(len(scales), depth, dtype=dtype)
    _quantize_inputs[len(values), cdiv(num_groups, groups_at_once)](
        *(x, kernel_view(target, values), scales, len(x)),
        *(x.shape[1], depth, group_size, groups_at_once, column_major_scales),
        num_warps=min(32, max(1, groups_at_once * group_size // 512)),
        **target.pdl_options,
    )
    return MatmulInputs(values, scales)


@triton.jit(do_not_specialize=["rows"])
def _quantize_inputs(
    x: Pointer,
    values: Pointer,
    scales: Pointer,
    rows: Value,  # of `x`. There is a program for each row of padding too.
    X_STRIDE: constexpr,
    DEPTH: constexpr,
    GROUP: constexpr,
    GROUPS_AT_ONCE: constexpr,
    COLUMN_MAJOR_SCALES: constexpr,
    PDL: constexpr,
) -> None:
    """Scales each group to fill the range of `values`. One with a NaN or an infinity gets the scale NaN."""
    GROUPS: constexpr = (DEPTH + GROUP - 1) // GROUP
    IS_INTEGER: constexpr = values.dtype.element_ty == tl.int8
    LIMIT: constexpr = 127.0 if IS_INTEGER else FP8_MAX
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS_AT_ONCE + tl.arange(0, GROUPS_AT_ONCE)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(PDL)
    numbers = tl.load(x + row * X_STRIDE + columns, (columns < DEPTH) & (row < rows), 0.0).to(tl.float32)
    sizes = tl.abs(numbers)
    largest = tl.max(tl.where(sizes <= FLOAT32_MAX, sizes, float("inf")), 1)  # a maximum would skip a NaN
    scale = tl.maximum(tl.div_rn(largest, LIMIT), FLOAT32_TINY)
    scaled = clamp(numbers * tl.div_rn(1.0, scale)[:, None], LIMIT)
    if IS_INTEGER:
        quantized = (scaled + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        quantized = downcast(scaled, values)
    tl.store(values + row * DEPTH + columns, quantized, columns < DEPTH)
    if COLUMN_MAJOR_SCALES:
        places = groups * tl.num_programs(0) + row
    else:
        places = row * GROUPS + groups
    tl.store(scales + places, tl.where(largest <= FLOAT32_MAX, scale, float("nan")), groups < GROUPS)
