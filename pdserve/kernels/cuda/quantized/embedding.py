"""The look-up in a quantized embedding table."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, release_next
from pdserve.kernels.cuda.quantized.dequantize import dequantize_step, weight_arguments
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.weights import PackedWeight


def quantized_look_up(
    target: GpuTarget, ids: Tensor, table: PackedWeight, residual: Tensor | None, first: int, scale: float
) -> Tensor:
    """table[ids - first] * scale + residual, where a row that the table lacks is zero."""
    width = table.in_features
    out = ids.new_empty(len(ids), width, dtype=torch.float32)
    columns = min(1024, next_power_of_2(width, 16))
    _look_up[len(ids), cdiv(width, columns)](
        *(ids, table.scale, residual, out, first, table.out_features, float(scale)),
        **weight_arguments(target, table, columns),
        WIDTH=width,
        COLUMNS=columns,
        **target.pdl_options,
    )
    return out


@triton.jit(do_not_specialize=["first", "count"])
def _look_up(
    ids: Pointer,
    row_scales: Pointer,
    residual: Pointer,
    out: Pointer,
    first: Value,
    count: Value,
    scale: Value,
    weights: Pointer,
    group_scales: Pointer,
    zeros: Pointer,
    VALUE_TYPE: constexpr,
    GROUP: constexpr,
    RUN: constexpr,
    WIDTH: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    step = tl.program_id(1)
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(PDL)
    source = tl.load(ids + row).to(tl.int64) - first
    is_held = (source >= 0) & (source < count)
    line = tl.where(is_held, source, 0)
    x = dequantize_step(weights, group_scales, zeros, line, step, WIDTH, COLUMNS, VALUE_TYPE, GROUP, RUN)
    if row_scales is not None:
        x *= tl.load(row_scales + line)[:, None]
    x = tl.where(is_held[:, None], x * scale, 0.0)
    places = row[:, None] * WIDTH + columns
    if residual is not None:
        x += tl.load(residual + places, columns < WIDTH).to(tl.float32)
    tl.store(out + places, x, columns < WIDTH)
