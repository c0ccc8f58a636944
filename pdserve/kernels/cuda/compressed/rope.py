"""What each head goes through before compressed attention, and after it."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, release_next
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2

ELEMENTS = 2048  # of a tile


def norm_and_rotate(target: GpuTarget, q: Tensor, cos_sin: Tensor, eps: float, out: Tensor) -> None:
    """Fills `out`, of shape (row, head, dimension), with the heads of `q` after an RMS norm and RoPE."""
    rows, heads, dim = out.shape
    pairs = cos_sin.shape[1] // 2
    side = next_power_of_2(dim)
    vectors = max(1, ELEMENTS // side)
    shape = (heads, dim, pairs, vectors, side, next_power_of_2(pairs))
    _norm_and_rotate[(cdiv(rows * heads, vectors),)](q, cos_sin, out, rows, float(eps), *shape, **target.pdl_options)


def rotate_back(target: GpuTarget, x: Tensor, cos_sin: Tensor) -> None:
    """Undoes RoPE in place, in `x` of shape (row, head, dimension)."""
    rows, heads, dim = x.shape
    pairs = cos_sin.shape[1] // 2
    side = next_power_of_2(pairs)
    vectors = max(1, ELEMENTS // (2 * side))
    shape = (heads, dim, pairs, vectors, side)
    _rotate_back[(cdiv(rows * heads, vectors),)](x, cos_sin, rows, *shape, **target.pdl_options)


@triton.jit
def _load_cos_sin(cos_sin: Pointer, row: Value, pair: Value, wanted: Value, PAIRS: constexpr) -> tuple[Value, Value]:
    source = cos_sin + row * (2 * PAIRS) + pair
    return tl.load(source, wanted, 0.0), tl.load(source + PAIRS, wanted, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _norm_and_rotate(
    q: Pointer,
    cos_sin: Pointer,
    out: Pointer,
    rows: Value,
    eps: Value,
    HEADS: constexpr,
    DIM: constexpr,
    PAIRS: constexpr,
    VECTORS: constexpr,
    SIDE: constexpr,
    PAIR_SIDE: constexpr,
    PDL: constexpr,
) -> None:
    PLAIN: constexpr = DIM - 2 * PAIRS
    release_next(PDL)
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    start = vector.to(tl.int64) * DIM
    present = vector < rows * HEADS
    column = tl.arange(0, SIDE)[None, :]
    pair = tl.arange(0, PAIR_SIDE)[None, :]
    await_inputs(PDL)
    values = tl.load(q + start + column, present & (column < DIM), 0.0).to(tl.float32)
    gain = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
    tl.store(out + start + column, downcast(values * gain, out), present & (column < PLAIN))

    wanted = present & (pair < PAIRS)
    cos, sin = _load_cos_sin(cos_sin, vector // HEADS, pair, wanted, PAIRS)
    a = tl.load(q + start + PLAIN + 2 * pair, wanted, 0.0).to(tl.float32) * gain
    b = tl.load(q + start + PLAIN + 2 * pair + 1, wanted, 0.0).to(tl.float32) * gain
    tl.store(out + start + PLAIN + pair, downcast(a * cos - b * sin, out), wanted)
    tl.store(out + start + PLAIN + PAIRS + pair, downcast(b * cos + a * sin, out), wanted)


@triton.jit(do_not_specialize=["rows"])
def _rotate_back(
    x: Pointer,
    cos_sin: Pointer,
    rows: Value,
    HEADS: constexpr,
    DIM: constexpr,
    PAIRS: constexpr,
    VECTORS: constexpr,
    PAIR_SIDE: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    pair = tl.arange(0, PAIR_SIDE)[None, :]
    rotated = x + vector.to(tl.int64) * DIM + (DIM - 2 * PAIRS)
    wanted = (vector < rows * HEADS) & (pair < PAIRS)
    await_inputs(PDL)
    cos, sin = _load_cos_sin(cos_sin, vector // HEADS, pair, wanted, PAIRS)
    a = tl.load(rotated + pair, wanted, 0.0).to(tl.float32)
    b = tl.load(rotated + PAIRS + pair, wanted, 0.0).to(tl.float32)
    tl.debug_barrier()  # a thread writes columns that others have read
    tl.store(rotated + 2 * pair, downcast(a * cos + b * sin, x), wanted)
    tl.store(rotated + 2 * pair + 1, downcast(b * cos - a * sin, x), wanted)
