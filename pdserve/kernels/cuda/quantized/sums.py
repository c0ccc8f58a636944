"""The inner loop of every matmul with a quantized weight, and its tiles.

The weight is the tensor core's left operand. That one may come from registers, where it is dequantized, and it is the
side that must have 64 rows on Hopper, which a decode step's tokens do not fill.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, dot, rounded
from pdserve.kernels.cuda.quantized.dequantize import (
    dequantize_step,
    kernel_view,
    load_step,
    to_float32,
    weight_arguments,
)
from pdserve.kernels.cuda.quantized.rounding import INPUT_GROUP, MatmulInputs
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.cuda.tiles import GemmTile
from pdserve.kernels.weights import PackedWeight


def quantized_tile(target: GpuTarget, packed: PackedWeight, rows: int) -> GemmTile:
    """The tile for this weight, in a batch that suits tiles of 16, 64 or 128 rows."""
    dtype, input_group = packed.input_rounding
    if dtype is torch.float32:  # which no tensor core takes
        return GemmTile(16, 64, 32, 4, 2)
    if dtype.itemsize == 1:  # a step's sums and scales lie beside the total, and fill the registers sooner
        depth = input_group or INPUT_GROUP
        warps = 8 if target.capability >= 100 else 4  # with four, Triton 3.6 spills registers on Blackwell
        return GemmTile(64, 128, depth, warps, 3) if rows == 128 else GemmTile(rows, 64, depth, 4, 4)
    return GemmTile(128, 128, 64, 8, 3) if rows == 128 else GemmTile(rows, 64, 128 if rows == 16 else 64, 4, 4)


def operand_arguments(target: GpuTarget, inputs: MatmulInputs, packed: PackedWeight, tile: GemmTile) -> dict[str, Any]:
    """The arguments that a kernel passes on to `quantized_sums`, beside the sizes of its tile."""
    return weight_arguments(target, packed, tile.depth) | {
        "x": kernel_view(target, inputs.values),
        "x_scales": inputs.scales,
        "X_GROUPS": 0 if inputs.scales is None else inputs.scales.shape[1],
        "STAGES": tile.stages,
    }


@triton.jit
def _dot_8_bit(a: Value, b: Value) -> Value:
    if a.dtype == tl.uint8:  # E4M3 in the interpreter
        out = dot(to_float32(a), to_float32(b))
    elif a.dtype == tl.int8:
        out = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
    else:
        out = tl.dot(a, b)
    return out


@triton.jit
def quantized_sums(
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    group_scales: Pointer,
    zeros: Pointer,
    x_rows: Value,
    lines: Value,
    first_step: Value,
    end_step: Value,
    X_STRIDE: constexpr,
    X_GROUPS: constexpr,  # of a row of `x_scales`: one, or one for each step
    DEPTH: constexpr,
    STEP: constexpr,
    VALUE_TYPE: constexpr,
    GROUP: constexpr,
    RUN: constexpr,
    STAGES: constexpr,
) -> Value:
    """x[x_rows] @ weight[lines].T over these steps of the depth, in float32 and before the weight's row scales."""
    GROUPS: constexpr = (DEPTH + GROUP - 1) // GROUP
    x_rows = x_rows.to(tl.int64)
    lines = lines.to(tl.int64)
    total = tl.zeros((lines.shape[0], x_rows.shape[0]), tl.float32)
    for step in tl.range(first_step, end_step, num_stages=STAGES):  # named here, the stages prefetch scales too
        inputs = tl.trans(load_step(x + x_rows * X_STRIDE, step, DEPTH, STEP))
        if x_scales is None:
            numbers = dequantize_step(weights, group_scales, zeros, lines, step, DEPTH, STEP, VALUE_TYPE, GROUP, RUN)
            total = dot(rounded(numbers, x.dtype.element_ty), inputs, total)
        else:  # FP8 tensor cores keep fewer bits than float32, so each step's sums start from zero
            scales = tl.load(x_scales + x_rows * X_GROUPS + (step if X_GROUPS > 1 else 0))[None, :]
            if group_scales is not None:
                scales *= to_float32(tl.load(group_scales + lines * GROUPS + step // (GROUP // STEP)))[:, None]
            total += _dot_8_bit(load_step(weights + lines * DEPTH, step, DEPTH, STEP), inputs) * scales
    return tl.trans(total)
