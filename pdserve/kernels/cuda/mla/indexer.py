"""The index of sparse attention: score each row's keys, and keep the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, dot, from_cache, release_next
from pdserve.kernels.cuda.float_keys import MASKED_KEY, to_sort_key
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.interface import ForwardBatch

SCORES = 1 << 26  # held at once


def select_keys(
    target: GpuTarget, queries: Tensor, weights: Tensor, pool: Tensor, batch: ForwardBatch, top_k: int, longest: int
) -> Tensor:
    """`queries` are turned, and have the shape (row, head, dimension)."""
    (rows, heads, dim), sequences = queries.shape, len(batch.seq_lens)
    keys, stages = (16, 1) if pool.dtype is torch.float32 else (64, 5)
    room, scanned = cdiv(longest, keys) * keys, min(next_power_of_2(4 * top_k, 256), 8192)
    slab = min(rows, max(1, SCORES // room))
    out = queries.new_empty(rows, top_k, dtype=torch.float32)
    ranks, counts = (queries.new_empty(slab, width, dtype=torch.int32) for width in (room, 1))
    for first in range(0, rows, slab):
        size = min(slab, rows - first)
        _score[(size, min(cdiv(4 * target.num_sms, size), room // keys))](
            *(queries, weights, target.cache_view(pool), ranks, counts),
            *(batch.query_start_loc, batch.seq_lens, batch.positions, batch.page_table_starts, batch.page_table),
            *(first, rows, sequences, room, heads, next_power_of_2(heads, 16), dim, next_power_of_2(dim, 16)),
            *(top_k, pool.shape[3], pool.stride(0), keys),
            num_stages=stages,
            **target.pdl_options,
        )
        warps = max(4, scanned // 512)
        _keep[(size,)](ranks, counts, out, first, room, top_k, keys, scanned, num_warps=warps, **target.pdl_options)
    return out


@triton.jit
def _sequence_of(starts: Pointer, rows: Value, sequences: Value, row: Value) -> Value:
    low, high = tl.where(rows == sequences, row, 0), tl.where(rows == sequences, row, sequences)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) <= row
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=["starts", "lengths", "positions", "page_starts", "pages", "first", "rows", "sequences"])
def _score(
    queries: Pointer,
    weights: Pointer,
    pool: Pointer,
    ranks: Pointer,
    counts: Pointer,
    starts: Pointer,
    lengths: Pointer,
    positions: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    first: Value,
    rows: Value,
    sequences: Value,
    room: Value,
    HEADS: constexpr,
    HEAD_SIDE: constexpr,
    DIM: constexpr,
    DIM_SIDE: constexpr,
    TOP_K: constexpr,
    PAGE: constexpr,
    PAGE_STRIDE: constexpr,
    KEYS: constexpr,
    EARLY: constexpr,
) -> None:
    """Counts a row's keys and, unless it keeps them all, ranks them. The rest of the last tile is barred."""
    release_next(EARLY)
    await_inputs(EARLY)
    row = first + tl.program_id(0)
    sequence = _sequence_of(starts, rows, sequences, row)
    count = tl.minimum(tl.minimum(tl.load(positions + row) + 1, tl.load(lengths + sequence)), room)
    tl.store(counts + tl.program_id(0), count, tl.program_id(1) == 0)
    share = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * share
    if (count <= TOP_K) | (begin >= count):
        return

    head, column = tl.arange(0, HEAD_SIDE)[None, :], tl.arange(0, DIM_SIDE)
    vector = row.to(tl.int64) * HEADS + head
    q = tl.load(queries + vector * DIM + column[:, None], (head < HEADS) & (column[:, None] < DIM), 0.0)
    weight = tl.load(weights + vector, head < HEADS, 0.0).to(tl.float32)
    table = pages + tl.load(page_starts + sequence)
    for start in range(begin, tl.minimum(begin + share, count), KEYS):
        key = start + tl.arange(0, KEYS)
        page = tl.load(table + key // PAGE, key < count, 0)
        state = pool + (page.to(tl.int64) * PAGE_STRIDE + key % PAGE * DIM)[:, None] + column[None, :]
        products = dot(from_cache(tl.load(state, (key < count)[:, None] & (column < DIM)[None, :], 0.0)), q)
        scores = tl.sum(tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight, 1)
        tl.store(ranks + tl.program_id(0) * room + key, tl.where(key < count, to_sort_key(scores), MASKED_KEY))


@triton.jit
def _find_cut(ranks: Pointer, length: Value, TOP_K: constexpr, SCANNED: constexpr) -> tuple[Value, Value]:
    """Keep all that are above the first result, and at most the second of those that equal it.

    Each pass settles two bits of the cut, until just TOP_K ranks reach it or no bit is left.
    """
    cut, step = tl.full((), MASKED_KEY - 1, tl.int64), tl.full((), 1 << 30, tl.int64)
    reaching, above = length, tl.full((), 0, tl.int32)
    while (step > 0) & (reaching != TOP_K):
        low, middle, high = (cut + step).to(tl.int32), (cut + 2 * step).to(tl.int32), (cut + 3 * step).to(tl.int32)
        lows = tl.zeros((SCANNED,), tl.int32)
        middles, highs = lows, lows
        for start in range(0, length, SCANNED):
            key = start + tl.arange(0, SCANNED)
            rank = tl.load(ranks + key, key < length, MASKED_KEY)
            lows += (rank >= low).to(tl.int32)
            middles += (rank >= middle).to(tl.int32)
            highs += (rank >= high).to(tl.int32)
        counts = (tl.sum(lows, 0), tl.sum(middles, 0), tl.sum(highs, 0))
        for quarter in tl.static_range(3):
            enough = counts[quarter] >= TOP_K
            cut += tl.where(enough, step, 0)
            reaching = tl.where(enough, counts[quarter], reaching)
            above = tl.where(enough, above, tl.maximum(above, counts[quarter]))
        step >>= 2
    return cut.to(tl.int32), TOP_K - above


@triton.jit(do_not_specialize=["first"])
def _keep(
    ranks: Pointer,
    counts: Pointer,
    out: Pointer,
    first: Value,
    room: Value,
    TOP_K: constexpr,
    KEYS: constexpr,
    SCANNED: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    await_inputs(EARLY)
    count, own = tl.load(counts + tl.program_id(0)), ranks + tl.program_id(0) * room
    chosen = out + (first + tl.program_id(0)).to(tl.int64) * TOP_K
    if count <= TOP_K:
        for start in range(0, TOP_K, SCANNED):
            key = start + tl.arange(0, SCANNED)
            tl.store(chosen + key, tl.where(key < count, key, -1).to(tl.float32), key < TOP_K)
    else:
        length = tl.cdiv(count, KEYS) * KEYS  # whole tiles can be loaded as vectors
        cut, quota = _find_cut(own, length, TOP_K, SCANNED)
        higher, equal = 0, 0
        for start in range(0, length, SCANNED):
            key = start + tl.arange(0, SCANNED)
            rank = tl.load(own + key, key < length, MASKED_KEY)
            marks = (rank > cut).to(tl.int32) + ((rank == cut).to(tl.int32) << 16)  # two counts for one scan
            running, both = tl.cumsum(marks, 0), tl.sum(marks, 0)
            ties = equal + (running >> 16)
            place = higher + (running & 0xFFFF) + tl.minimum(ties, quota) - 1
            tl.store(chosen + place, key.to(tl.float32), (rank > cut) | (rank == cut) & (ties <= quota))
            higher, equal = higher + (both & 0xFFFF), equal + (both >> 16)
