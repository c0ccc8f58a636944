"""RoPE for a slice of each vector, as MLA needs it: for keys on their way into the KV cache, and for queries."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, poisoned_key, release_next, rows_fit
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import Norm

ELEMENTS = 1024  # of a tile


def rope_and_write(
    target: GpuTarget, x: Tensor, kv_cache: Tensor, slot_mapping: Tensor, norm: Norm, rope: RopeSlice
) -> None:
    """`MLAKernels.write`, in one kernel."""
    rows, dim = x.shape
    side = next_power_of_2(x.shape[1])
    tile = max(1, ELEMENTS // side)
    _write[(cdiv(rows, tile),)](
        *(x, target.cache_view(kv_cache), slot_mapping, norm.weight, norm.bias, rope.cos_sin, rows, float(norm.eps)),
        *(dim, len(norm.weight), norm.center, kv_cache.shape[3], kv_cache.stride(0), *_part(rope), tile, side),
        **target.pdl_options,
    )


def rope_heads(target: GpuTarget, q: Tensor, rope: RopeSlice, out: Tensor, skip: int = 0) -> None:
    """Fills the end of each head of `out` with that of `q`, rotated and less its first `skip` columns."""
    rows, heads, width = out.shape
    dim = q.shape[1] // heads
    side = next_power_of_2(dim - skip)
    tile = max(1, ELEMENTS // side)
    _rope_heads[(cdiv(rows * heads, tile),)](
        q, rope.cos_sin, out, rows, heads, dim, skip, width, *_part(rope), tile, side, **target.pdl_options
    )


def _part(rope: RopeSlice) -> tuple[int, int, bool]:
    return rope.start, rope.cos_sin.shape[1] // 2, rope.interleaved


@triton.jit
def _terms(
    cos_sin: Pointer, column: Value, present: Value, START: constexpr, PAIRS: constexpr, INTERLEAVED: constexpr
) -> tuple[Value, Value, Value, Value]:
    """Each column of a rotated vector is the sum of two columns, each times a factor. `cos_sin` is each row's."""
    rotated = (column >= START) & (column < START + 2 * PAIRS)
    second = column >= START + PAIRS
    pair = column - tl.where(second, START + PAIRS, START)
    if INTERLEAVED:
        a = START + 2 * pair
        b = START + 2 * pair + 1
    else:
        a = START + pair
        b = START + PAIRS + pair
    cos = tl.load(cos_sin + pair, present & rotated, 1.0)
    sin = tl.load(cos_sin + PAIRS + pair, present & rotated, 0.0)
    own = tl.where(rotated, tl.where(second, b, a), column)
    other = tl.where(rotated, tl.where(second, a, b), column)
    return own, cos, other, tl.where(second, sin, -sin)


@triton.jit
def _normed(
    x: Pointer,
    column: Value,
    inside: Value,
    mean: Value,
    gain: Value,
    weight: Pointer,
    bias: Pointer,
    NORMED: constexpr,
) -> Value:
    """These columns of `x`, of which the first NORMED are normed."""
    plain = tl.load(x + column, inside, 0.0).to(tl.float32)
    normed = (plain - mean) * gain * tl.load(weight + column, column < NORMED, 0.0)
    if bias is not None:
        normed += tl.load(bias + column, column < NORMED, 0.0)
    return tl.where(column < NORMED, normed, plain)


@triton.jit(do_not_specialize=["slot_mapping", "rows"])
def _write(
    x: Pointer,
    kv_cache: Pointer,
    slot_mapping: Pointer,
    weight: Pointer,
    bias: Pointer,
    cos_sin: Pointer,
    rows: Value,
    eps: Value,
    DIM: constexpr,
    NORMED: constexpr,
    CENTER: constexpr,
    PAGE: constexpr,
    PAGE_STRIDE: constexpr,
    START: constexpr,
    PAIRS: constexpr,
    INTERLEAVED: constexpr,
    ROWS: constexpr,
    SIDE: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, SIDE)[None, :]
    present = row < rows
    inside = (row < rows) & (column < DIM)
    source = x + row * DIM
    await_inputs(PDL)
    slot = tl.load(slot_mapping + row, present, -1)
    values = tl.load(source + column, present & (column < NORMED), 0.0).to(tl.float32)
    mean = 0.0
    if CENTER:
        mean = tl.sum(values, 1)[:, None] / NORMED
        values = tl.where(column < NORMED, values - mean, 0.0)
    gain = tl.rsqrt(tl.sum(values * values, 1)[:, None] / NORMED + eps)
    own, cos, other, sin = _terms(cos_sin + row * (2 * PAIRS), column, present, START, PAIRS, INTERLEAVED)
    state = _normed(source, own, inside, mean, gain, weight, bias, NORMED) * cos
    state += tl.where(own == other, 0.0, _normed(source, other, inside, mean, gain, weight, bias, NORMED)) * sin
    state = tl.where(rows_fit(state, inside, kv_cache), state, poisoned_key(column, DIM))
    place = (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * DIM
    tl.store(kv_cache + place + column, downcast(state, kv_cache), inside & (slot >= 0))


@triton.jit(do_not_specialize=["rows"])
def _rope_heads(
    q: Pointer,
    cos_sin: Pointer,
    out: Pointer,
    rows: Value,
    HEADS: constexpr,
    DIM: constexpr,
    SKIP: constexpr,
    WIDTH: constexpr,
    START: constexpr,
    PAIRS: constexpr,
    INTERLEAVED: constexpr,
    VECTORS: constexpr,
    SIDE: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    column = SKIP + tl.arange(0, SIDE)[None, :]
    row = vector // HEADS
    source = q + vector.to(tl.int64) * DIM
    inside = (row < rows) & (column < DIM)
    await_inputs(PDL)
    own, cos, other, sin = _terms(cos_sin + row * (2 * PAIRS), column, row < rows, START, PAIRS, INTERLEAVED)
    rotated = tl.load(source + own, inside, 0.0).to(tl.float32) * cos
    rotated += tl.load(source + other, inside & (own != other), 0.0).to(tl.float32) * sin
    tl.store(out + vector.to(tl.int64) * WIDTH + (WIDTH - DIM) + column, downcast(rotated, out), inside)
