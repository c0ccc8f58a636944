"""From a quantized weight's bytes to float32, in registers."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import FP8_MAX, INTERPRETED, Pointer, Value
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.quantized import ValueType
from pdserve.kernels.weights import PackedWeight

INT8, INT4, FP8_E4M3, FP8_E5M2, FP4_E2M1 = (constexpr(int(kind)) for kind in ValueType)

# An integer below 2**23 in the low bits of the float32 2**23 is added to it. That is cheaper than a conversion.
INTEGER_BIAS = constexpr(2.0**23)
INTEGER_BIAS_BITS = constexpr(0x4B000000)


def kernel_view(target: GpuTarget, tensor: Tensor) -> Tensor:
    """A tensor in a type that Triton has. E8M0 becomes signed bytes, and E4M3 unsigned ones where it is not native."""
    if tensor.dtype is torch.float8_e8m0fnu:
        return tensor.view(torch.int8)
    if tensor.dtype is torch.float8_e4m3fn and (target.capability < 89 or INTERPRETED):
        return tensor.view(torch.uint8)
    return tensor


def weight_arguments(target: GpuTarget, packed: PackedWeight, step: int) -> dict[str, Any]:
    """The arguments that describe a weight to a kernel which takes `step` of its columns at a time."""
    assert packed.scheme is not None
    value_type, group_size = packed.scheme
    group_size = group_size or step
    values = packed.weight
    if value_type is ValueType.FP8_E4M3:
        values = kernel_view(target, values.view(torch.float8_e4m3fn))
    elif value_type is ValueType.INT8:
        values = values.view(torch.int8)
    return {
        "weights": values,
        "group_scales": None if packed.group_scales is None else kernel_view(target, packed.group_scales),
        "zeros": packed.zeros,
        "VALUE_TYPE": int(value_type),
        "GROUP": group_size,
        "RUN": math.gcd(group_size, step),
    }


@triton.jit
def load_step(rows: Pointer, step: Value, LENGTH: constexpr, STEP: constexpr) -> Value:
    """The `step`th STEP elements of rows that start at these pointers. Past LENGTH they are 0."""
    along = step * STEP + tl.arange(0, STEP)[None, :]
    if LENGTH % STEP == 0:
        out = tl.load(rows[:, None] + along)
    else:
        out = tl.load(rows[:, None] + along, along < LENGTH, 0.0)
    return out


@triton.jit
def _small_float(leading: Value, EXPONENT_BITS: constexpr, MANTISSA_BITS: constexpr) -> Value:
    """A small float in the highest bits of an int32, as float32.

    Its fields are moved into float32's, where subnormal numbers stay subnormal. A product then corrects the bias.
    """
    FIELDS: constexpr = (1 << EXPONENT_BITS + MANTISSA_BITS) - 1 << 23 - MANTISSA_BITS
    BIAS: constexpr = (1 << EXPONENT_BITS - 1) - 1
    bits = leading >> 8 - EXPONENT_BITS & (FIELDS - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def to_float32(stored: Value) -> Value:
    """Floats in their `kernel_view`, as float32."""
    if stored.dtype == tl.int8:  # E8M0 is float32's exponent, except that 0 is 2**-127
        out = tl.maximum((stored.to(tl.int32) & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.uint8:
        out = _small_float(stored.to(tl.int32) << 24, 4, 3)
        out = tl.where(tl.abs(out) > FP8_MAX, float("nan"), out)
    else:
        out = stored.to(tl.float32)
    return out


@triton.jit
def _decode_bytes(stored: Value, VALUE_TYPE: constexpr) -> Value:
    """8-bit values as float32. An integer has 128 and INTEGER_BIAS added."""
    if VALUE_TYPE == INT8:
        out = (stored.to(tl.int32) & 0xFF ^ (INTEGER_BIAS_BITS | 0x80)).to(tl.float32, bitcast=True)
    elif VALUE_TYPE == FP8_E5M2:  # float16's high byte
        out = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        out = to_float32(stored)
    return out


@triton.jit
def _decode_nibbles(stored: Value, VALUE_TYPE: constexpr) -> Value:
    """Pairs of 4-bit values as float32, in twice as many columns. An integer has INTEGER_BIAS added."""
    pairs = stored.to(tl.int32)
    if VALUE_TYPE == INT4:
        first = (pairs & 15 | INTEGER_BIAS_BITS).to(tl.float32, bitcast=True)
        second = (pairs >> 4 | INTEGER_BIAS_BITS).to(tl.float32, bitcast=True)
    else:
        first = _small_float(pairs << 28, 2, 1)
        second = _small_float(pairs << 24, 2, 1)
    return tl.interleave(first, second)


@triton.jit
def dequantize_step(
    weights: Pointer,
    group_scales: Pointer,
    zeros: Pointer,
    lines: Value,
    step: Value,
    DEPTH: constexpr,
    STEP: constexpr,
    VALUE_TYPE: constexpr,
    GROUP: constexpr,
    RUN: constexpr,  # columns of a step that are sure to be in one group
) -> Value:
    """The `step`th STEP columns of these rows of a weight, before its row scales. Past DEPTH they are finite."""
    LINES: constexpr = lines.shape[0]
    GROUPS: constexpr = (DEPTH + GROUP - 1) // GROUP
    if VALUE_TYPE == INT4 or VALUE_TYPE == FP4_E2M1:
        BYTES: constexpr = (DEPTH + 1) // 2
        numbers = _decode_nibbles(load_step(weights + lines * BYTES, step, BYTES, STEP // 2), VALUE_TYPE)
    else:
        numbers = _decode_bytes(load_step(weights + lines * DEPTH, step, DEPTH, STEP), VALUE_TYPE)

    runs = step * (STEP // RUN) + tl.arange(0, STEP // RUN)[None, :]
    groups = runs // (GROUP // RUN)
    places = lines[:, None] * GROUPS + groups
    if zeros is not None:
        offsets = tl.load(zeros + places, groups < GROUPS, 0).to(tl.float32)
        offsets += INTEGER_BIAS + (128 if VALUE_TYPE == INT8 else 0)
        numbers -= tl.broadcast_to(offsets[:, :, None], LINES, STEP // RUN, RUN).reshape(LINES, STEP)
    elif VALUE_TYPE == INT8 or VALUE_TYPE == INT4:
        numbers -= INTEGER_BIAS + (128 if VALUE_TYPE == INT8 else 8)
    if group_scales is not None:
        scales = to_float32(tl.load(group_scales + places, groups < GROUPS, 0.0))
        numbers *= tl.broadcast_to(scales[:, :, None], LINES, STEP // RUN, RUN).reshape(LINES, STEP)
    return numbers
