"""The kernels that treat each token alone: embedding look-ups, norms and RoPE's angles."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, release_next
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.weights import Norm


def look_up(target: GpuTarget, ids: Tensor, table: Tensor, residual: Tensor | None, first: int, scale: float) -> Tensor:
    """table[ids - first] * scale + residual, where a row that the table lacks is zero."""
    width = table.shape[1]
    out = table.new_empty(len(ids), width, dtype=torch.float32)
    columns = min(1024, next_power_of_2(width))
    grid = len(ids), cdiv(width, columns)
    _look_up[grid](ids, table, residual, out, first, len(table), float(scale), width, columns, **target.pdl_options)
    return out


def normalize(
    target: GpuTarget, x: Tensor, norm: Norm, residual: Tensor | None, dtype: torch.dtype, scale: float = 1.0
) -> Tensor:
    """(norm(x) + residual) * scale, with one program for each row."""
    out = torch.empty_like(x, dtype=dtype)
    columns = next_power_of_2(x.shape[1])
    _norm[len(x),](
        *(x, norm.weight, norm.bias, residual, out, float(norm.eps), float(scale), x.shape[1], columns, norm.center),
        num_warps=min(16, max(1, columns // 512)),
        **target.pdl_options,
    )
    return out


def multiply(target: GpuTarget, x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    width = x.shape[1]
    columns = min(1024, next_power_of_2(width))
    _multiply[len(x), cdiv(width, columns)](x, y, out, width, columns, **target.pdl_options)
    return out


def rope_cos_sin(target: GpuTarget, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    out = inv_freq.new_empty(len(positions), 2 * len(inv_freq))
    pairs = len(inv_freq)
    _rope_cos_sin[len(out),](
        positions, inv_freq, out, float(scale), pairs, next_power_of_2(pairs), num_warps=2, **target.pdl_options
    )
    return out


@triton.jit(do_not_specialize=["first", "count"])
def _look_up(
    ids: Pointer,
    table: Pointer,
    residual: Pointer,
    out: Pointer,
    first: Value,
    count: Value,
    scale: Value,
    WIDTH: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    await_inputs(PDL)
    source = tl.load(ids + row).to(tl.int64) - first
    x = tl.load(table + source * WIDTH + columns, inside & (source >= 0) & (source < count), 0.0).to(tl.float32) * scale
    if residual is not None:
        x += tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, inside)


@triton.jit
def _norm(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    eps: Value,
    scale: Value,
    WIDTH: constexpr,
    COLUMNS: constexpr,
    CENTER: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    columns = tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside)
    await_inputs(PDL)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if CENTER:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains
    if bias is not None:
        row += tl.load(bias + columns, inside)
    if residual is not None:
        row += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, downcast(row * scale, out), inside)


@triton.jit
def _multiply(x: Pointer, y: Pointer, out: Pointer, WIDTH: constexpr, COLUMNS: constexpr, PDL: constexpr) -> None:
    release_next(PDL)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    await_inputs(PDL)
    product = tl.load(x + at, inside, 0.0).to(tl.float32) * tl.load(y + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, downcast(product, out), inside)


@triton.jit
def _rope_cos_sin(
    positions: Pointer,
    inv_freq: Pointer,
    out: Pointer,
    scale: Value,
    PAIRS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, COLUMNS)
    await_inputs(PDL)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(inv_freq + pairs, pairs < PAIRS, 0.0)
    tl.store(out + row * 2 * PAIRS + pairs, tl.cos(angles) * scale, pairs < PAIRS)
    tl.store(out + row * 2 * PAIRS + PAIRS + pairs, tl.sin(angles) * scale, pairs < PAIRS)
