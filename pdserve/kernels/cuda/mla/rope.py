"""RoPE for a part of each vector, as the latent kernels need it: on the way into a pool, and for queries."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, poisoned_key, release_next, rows_fit
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.interface import Norm
from pdserve.kernels.mla import RopeSlice

ELEMENTS = 1024  # of a tile


def rope_and_write(target: GpuTarget, x: Tensor, pool: Tensor, slots: Tensor, norm: Norm, turn: RopeSlice) -> None:
    (rows, dim), side = x.shape, next_power_of_2(x.shape[1])
    tile = max(1, ELEMENTS // side)
    _write[(cdiv(rows, tile),)](
        *(x, target.cache_view(pool), slots, norm.weight, norm.bias, turn.cos_sin, rows, float(norm.eps)),
        *(dim, len(norm.weight), norm.center, pool.shape[3], pool.stride(0), *_part(turn), tile, side),
        **target.pdl_options,
    )


def rope_heads(target: GpuTarget, q: Tensor, turn: RopeSlice, out: Tensor, skip: int = 0) -> None:
    """Fills the end of each head of `out` with that of `q`, turned and less its first `skip` columns."""
    rows, heads, width = out.shape
    dim = q.shape[1] // heads
    side = next_power_of_2(dim - skip)
    tile = max(1, ELEMENTS // side)
    _rope_heads[(cdiv(rows * heads, tile),)](
        q, turn.cos_sin, out, rows, heads, dim, skip, width, *_part(turn), tile, side, **target.pdl_options
    )


def _part(turn: RopeSlice) -> tuple[int, int, bool]:
    return turn.start, turn.cos_sin.shape[1] // 2, turn.interleaved


@triton.jit
def _terms(
    rotation: Pointer, column: Value, present: Value, START: constexpr, PAIRS: constexpr, INTERLEAVED: constexpr
) -> tuple[Value, Value, Value, Value]:
    """Each column of a turned vector is the sum of two columns, each times a factor. `rotation` is each row's."""
    turned, second = (column >= START) & (column < START + 2 * PAIRS), column >= START + PAIRS
    pair = column - tl.where(second, START + PAIRS, START)
    if INTERLEAVED:
        a, b = START + 2 * pair, START + 2 * pair + 1
    else:
        a, b = START + pair, START + PAIRS + pair
    cos, sin = tl.load(rotation + pair, present & turned, 1.0), tl.load(rotation + PAIRS + pair, present & turned, 0.0)
    own, other = tl.where(turned, tl.where(second, b, a), column), tl.where(turned, tl.where(second, a, b), column)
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
    plain = tl.load(x + column, inside, 0.0).to(tl.float32)
    normed = (plain - mean) * gain * tl.load(weight + column, column < NORMED, 0.0)
    if bias is not None:
        normed += tl.load(bias + column, column < NORMED, 0.0)
    return tl.where(column < NORMED, normed, plain)


@triton.jit(do_not_specialize=["slots", "rows"])
def _write(
    x: Pointer,
    pool: Pointer,
    slots: Pointer,
    weight: Pointer,
    bias: Pointer,
    rotation: Pointer,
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
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SIDE)[None, :]
    present, inside = row < rows, (row < rows) & (column < DIM)
    source = x + row * DIM
    await_inputs(EARLY)
    slot = tl.load(slots + row, present, -1)
    values = tl.load(source + column, present & (column < NORMED), 0.0).to(tl.float32)
    mean = 0.0
    if CENTER:
        mean = tl.sum(values, 1)[:, None] / NORMED
        values = tl.where(column < NORMED, values - mean, 0.0)
    gain = tl.rsqrt(tl.sum(values * values, 1)[:, None] / NORMED + eps)
    own, cos, other, sin = _terms(rotation + row * (2 * PAIRS), column, present, START, PAIRS, INTERLEAVED)
    state = _normed(source, own, inside, mean, gain, weight, bias, NORMED) * cos
    state += tl.where(own == other, 0.0, _normed(source, other, inside, mean, gain, weight, bias, NORMED)) * sin
    state = tl.where(rows_fit(state, inside, pool), state, poisoned_key(column, DIM))
    place = (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * DIM
    tl.store(pool + place + column, downcast(state, pool), inside & (slot >= 0))


@triton.jit(do_not_specialize=["rows"])
def _rope_heads(
    q: Pointer,
    rotation: Pointer,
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
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    vector, column = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], SKIP + tl.arange(0, SIDE)[None, :]
    row = vector // HEADS
    source, inside = q + vector.to(tl.int64) * DIM, (row < rows) & (column < DIM)
    await_inputs(EARLY)
    own, cos, other, sin = _terms(rotation + row * (2 * PAIRS), column, row < rows, START, PAIRS, INTERLEAVED)
    turned = tl.load(source + own, inside, 0.0).to(tl.float32) * cos
    turned += tl.load(source + other, inside & (own != other), 0.0).to(tl.float32) * sin
    tl.store(out + vector.to(tl.int64) * WIDTH + (WIDTH - DIM) + column, downcast(turned, out), inside)
