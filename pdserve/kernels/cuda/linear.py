"""Linear layers. One row is bound by memory and takes our GEMV kernel; more go to cuBLAS, and then an epilogue."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import (
    SWIGLU,
    Pointer,
    Value,
    activate,
    await_inputs,
    downcast,
    release_next,
    scale_and_bias,
)
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.weights import PackedWeight


class GemvTile(NamedTuple):
    """The output features of one program, and the input features that it takes at a time."""

    columns: int
    step: int
    warps: int


def gemv_tile(target: GpuTarget, packed: PackedWeight) -> GemvTile:
    if not target.capability:
        return GemvTile(128, 64, 1)
    step = min(2048, next_power_of_2(packed.in_features))
    return GemvTile(8192 // step // (1 + packed.activation.gated), step, 4)


def gemv(target: GpuTarget, x: Tensor, packed: PackedWeight, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A whole linear layer for a single row, in one kernel."""
    out = x.new_empty(1, packed.out_features, dtype=dtype)
    columns, step, warps = gemv_tile(target, packed)
    _gemv[cdiv(packed.out_features, columns),](
        *(x, packed.weight, packed.scale, packed.bias, residual, out, float(packed.limit), float(packed.alpha)),
        *(packed.in_features, packed.out_features, int(packed.activation), columns, step),
        num_warps=warps,
        **target.pdl_options,
    )
    return out


def gemm(x: Tensor, weight: Tensor, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
    """x @ weight.T in `dtype`, or added to `residual` in place."""
    if not x.is_cuda:  # only cuBLAS has 16-bit products with a float32 result
        out = x.float() @ weight.float().T
        return out.to(dtype) if residual is None else residual.add_(out)
    if dtype is weight.dtype:
        return x @ weight.T if residual is None else residual.addmm_(x, weight.T)
    return torch.mm(x, weight.T, dtype) if residual is None else torch.addmm(residual, x, weight.T, dtype, out=residual)


def epilogue(
    target: GpuTarget, sums: Tensor, packed: PackedWeight, residual: Tensor | None, dtype: torch.dtype, splits: int = 1
) -> Tensor:
    """activation(sums * scale + bias) + residual. With `splits`, a row of `sums` is so many parts to be added up."""
    out = sums.new_empty(len(sums), packed.out_features, dtype=dtype)
    columns = min(2048 if splits == 1 else 256, next_power_of_2(packed.out_features))
    _epilogue[len(sums) * cdiv(packed.out_features, columns),](
        *(sums, packed.scale, packed.bias, residual, out, float(packed.limit), float(packed.alpha)),
        *(packed.out_features, int(packed.activation), splits, columns),
        **target.pdl_options,
    )
    return out


@triton.jit
def _gemv(
    x: Pointer,
    weight: Pointer,
    scale: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    limit: Value,
    alpha: Value,
    DEPTH: constexpr,
    WIDTH: constexpr,
    ACTIVATION: constexpr,
    COLUMNS: constexpr,
    STEP: constexpr,
    PDL: constexpr,
) -> None:
    """Each turn of the loop asks for the next weights, so the first are on their way before the input exists."""
    release_next(PDL)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    depths = tl.arange(0, STEP)[None, :]
    inside = columns < WIDTH
    rows = weight + columns[:, None].to(tl.int64) * DEPTH + depths
    up_rows = weight + (columns[:, None].to(tl.int64) + WIDTH) * DEPTH + depths
    part = tl.load(rows, inside[:, None] & (depths < DEPTH), 0.0, eviction_policy="evict_first")
    up_part = part
    if ACTIVATION >= SWIGLU:
        up_part = tl.load(up_rows, inside[:, None] & (depths < DEPTH), 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    total = tl.zeros((COLUMNS,), tl.float32)
    up = tl.zeros((COLUMNS,), tl.float32)
    sums = tl.zeros((COLUMNS, STEP), tl.float32)
    up_sums = tl.zeros((COLUMNS, STEP), tl.float32)
    for start in tl.static_range(0, DEPTH, STEP):
        inputs = tl.load(x + start + depths, start + depths < DEPTH, 0.0).to(tl.float32)
        more = inside[:, None] & (start + STEP + depths < DEPTH)
        sums += part.to(tl.float32) * inputs
        if start + STEP < DEPTH:
            part = tl.load(rows + start + STEP, more, 0.0, eviction_policy="evict_first")
        if ACTIVATION >= SWIGLU:
            up_sums += up_part.to(tl.float32) * inputs
            if start + STEP < DEPTH:
                up_part = tl.load(up_rows + start + STEP, more, 0.0, eviction_policy="evict_first")
    total = tl.sum(sums, 1)
    if ACTIVATION >= SWIGLU:
        up = scale_and_bias(tl.sum(up_sums, 1), scale, bias, WIDTH + columns, inside)
    total = activate(scale_and_bias(total, scale, bias, columns, inside), up, ACTIVATION, limit, alpha)
    if residual is not None:
        total += tl.load(residual + columns, inside).to(tl.float32)
    tl.store(out + columns, downcast(total, out), inside)


@triton.jit
def _add_splits(sums: Pointer, inside: Value, SPLITS: constexpr, STRIDE: constexpr) -> Value:
    total = tl.load(sums, inside).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * STRIDE, inside)
    return total


@triton.jit
def _epilogue(
    sums: Pointer,
    scale: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    limit: Value,
    alpha: Value,
    WIDTH: constexpr,
    ACTIVATION: constexpr,
    SPLITS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    STRIDE: constexpr = 2 * WIDTH if ACTIVATION >= SWIGLU else WIDTH
    row = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    block = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    first = row.to(tl.int64) * WIDTH
    inside = columns < WIDTH
    await_inputs(PDL)
    sums += row.to(tl.int64) * (SPLITS * STRIDE)
    total = scale_and_bias(_add_splits(sums + columns, inside, SPLITS, STRIDE), scale, bias, columns, inside)
    up = total
    if ACTIVATION >= SWIGLU:
        up = _add_splits(sums + WIDTH + columns, inside, SPLITS, STRIDE)
        up = scale_and_bias(up, scale, bias, WIDTH + columns, inside)
    total = activate(total, up, ACTIVATION, limit, alpha)
    if residual is not None:
        total += tl.load(residual + first + columns, inside).to(tl.float32)
    tl.store(out + first + columns, downcast(total, out), inside)
