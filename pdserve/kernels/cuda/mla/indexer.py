"""The indexer of sparse attention: scores each row's keys, and keeps the top k."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, dot, from_cache, release_next
from pdserve.kernels.cuda.float_keys import MASKED_KEY, to_sort_key
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

MAX_SCORES = 1 << 26  # held at once


class Slab(NamedTuple):
    """Some rows whose keys a kernel is to count and score, with a program for each row and each split of its keys."""

    grid: tuple[int, int]
    first: int  # row
    sort_keys: Tensor  # to fill: the scores of each row that has more keys than are kept, in whole tiles
    counts: Tensor  # to fill: how many keys each row has
    keys: int  # of a tile
    stages: int


def select_keys(
    target: GpuTarget,
    queries: Tensor,
    weights: Tensor,
    kv_cache: Tensor,
    batch: ForwardBatch,
    top_k: int,
    max_seq_len: int,
) -> Tensor:
    """`MLAKernels.select_tokens`, for `queries` of shape (row, head, dimension) that have had their RoPE."""
    rows, heads, dim = queries.shape

    def score(slab: Slab) -> None:
        _score[slab.grid](
            *(queries, weights, target.cache_view(kv_cache), slab.sort_keys, slab.counts),
            *(batch.query_start_loc, batch.seq_lens, batch.positions, batch.page_table_starts, batch.page_table),
            *(slab.first, rows, len(batch.seq_lens), slab.sort_keys.shape[1]),
            *(heads, next_power_of_2(heads, 16), dim, next_power_of_2(dim, 16)),
            *(top_k, kv_cache.shape[3], kv_cache.stride(0), slab.keys),
            num_stages=slab.stages,
            **target.pdl_options,
        )

    return keep_best(target, queries, top_k, max_seq_len, score)


def keep_best(target: GpuTarget, queries: Tensor, top_k: int, most_keys: int, score: Callable[[Slab], None]) -> Tensor:
    """Each row's top k keys. Rows go in slabs, to bound the memory for their scores."""
    rows = len(queries)
    keys, stages = (16, 1) if queries.dtype is torch.float32 else (64, 5)
    max_keys = cdiv(most_keys, keys) * keys
    scanned = min(next_power_of_2(4 * top_k, 256), 8192)
    slab = min(rows, max(1, MAX_SCORES // max_keys))
    out = queries.new_empty(rows, top_k, dtype=torch.float32)
    sort_keys, counts = (queries.new_empty(slab, width, dtype=torch.int32) for width in (max_keys, 1))
    for first in range(0, rows, slab):
        size = min(slab, rows - first)
        splits = min(cdiv(4 * target.num_sms, size), max_keys // keys)
        score(Slab((size, splits), first, sort_keys, counts, keys, stages))
        warps = max(4, scanned // 512)
        _keep[(size,)](
            sort_keys, counts, out, first, max_keys, top_k, keys, scanned, num_warps=warps, **target.pdl_options
        )
    return out


@triton.jit
def sequence_of(query_start_loc: Pointer, rows: Value, num_seqs: Value, row: Value) -> Value:
    """The sequence that a row belongs to, by bisection."""
    low = tl.where(rows == num_seqs, row, 0)
    high = tl.where(rows == num_seqs, row, num_seqs)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_start_loc + middle) <= row
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def index_scores(keys: Value, q: Value, weight: Value) -> Value:
    """Each key's score. `q` and `weight` have a column for each head."""
    return tl.sum(tl.maximum(dot(keys, q), 0.0, propagate_nan=tl.PropagateNan.ALL) * weight, 1)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "positions",
        "page_table_starts",
        "page_table",
        "first",
        "rows",
        "num_seqs",
    ]
)
def _score(
    queries: Pointer,
    weights: Pointer,
    kv_cache: Pointer,
    sort_keys: Pointer,
    counts: Pointer,
    query_start_loc: Pointer,
    seq_lens: Pointer,
    positions: Pointer,
    page_table_starts: Pointer,
    page_table: Pointer,
    first: Value,
    rows: Value,
    num_seqs: Value,
    max_keys: Value,
    HEADS: constexpr,
    HEAD_SIDE: constexpr,
    DIM: constexpr,
    DIM_SIDE: constexpr,
    TOP_K: constexpr,
    PAGE: constexpr,
    PAGE_STRIDE: constexpr,
    KEYS: constexpr,
    PDL: constexpr,
) -> None:
    """Counts a row's keys and, unless it keeps them all, scores them. The rest of the last tile is masked."""
    release_next(PDL)
    await_inputs(PDL)
    row = first + tl.program_id(0)
    sequence = sequence_of(query_start_loc, rows, num_seqs, row)
    count = tl.minimum(tl.minimum(tl.load(positions + row) + 1, tl.load(seq_lens + sequence)), max_keys)
    tl.store(counts + tl.program_id(0), count, tl.program_id(1) == 0)
    keys_per_program = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * keys_per_program
    if (count <= TOP_K) | (begin >= count):
        return

    head = tl.arange(0, HEAD_SIDE)[None, :]
    column = tl.arange(0, DIM_SIDE)
    vector = row.to(tl.int64) * HEADS + head
    q = tl.load(queries + vector * DIM + column[:, None], (head < HEADS) & (column[:, None] < DIM), 0.0)
    weight = tl.load(weights + vector, head < HEADS, 0.0).to(tl.float32)
    table = page_table + tl.load(page_table_starts + sequence)
    for start in range(begin, tl.minimum(begin + keys_per_program, count), KEYS):
        key = start + tl.arange(0, KEYS)
        page = tl.load(table + key // PAGE, key < count, 0)
        state = kv_cache + (page.to(tl.int64) * PAGE_STRIDE + key % PAGE * DIM)[:, None] + column[None, :]
        keys = from_cache(tl.load(state, (key < count)[:, None] & (column < DIM)[None, :], 0.0))
        scores = index_scores(keys, q, weight)
        tl.store(sort_keys + tl.program_id(0) * max_keys + key, tl.where(key < count, to_sort_key(scores), MASKED_KEY))


@triton.jit
def _find_cut(sort_keys: Pointer, length: Value, TOP_K: constexpr, SCANNED: constexpr) -> tuple[Value, Value]:
    """The top-k threshold: keep all that are above the first result, and at most the second of those that equal it.

    Each pass settles two bits of it, until just TOP_K keys reach it or no bit is left.
    """
    cut = tl.full((), MASKED_KEY - 1, tl.int64)
    step = tl.full((), 1 << 30, tl.int64)
    reaching = length
    above = tl.full((), 0, tl.int32)
    while (step > 0) & (reaching != TOP_K):
        low = (cut + step).to(tl.int32)
        middle = (cut + 2 * step).to(tl.int32)
        high = (cut + 3 * step).to(tl.int32)
        lows = tl.zeros((SCANNED,), tl.int32)
        middles = lows
        highs = lows
        for start in range(0, length, SCANNED):
            key = start + tl.arange(0, SCANNED)
            sort_key = tl.load(sort_keys + key, key < length, MASKED_KEY)
            lows += (sort_key >= low).to(tl.int32)
            middles += (sort_key >= middle).to(tl.int32)
            highs += (sort_key >= high).to(tl.int32)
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
    sort_keys: Pointer,
    counts: Pointer,
    out: Pointer,
    first: Value,
    max_keys: Value,
    TOP_K: constexpr,
    KEYS: constexpr,
    SCANNED: constexpr,
    PDL: constexpr,
) -> None:
    """Writes the positions of a row's top k keys, in rising order."""
    release_next(PDL)
    await_inputs(PDL)
    count = tl.load(counts + tl.program_id(0))
    own = sort_keys + tl.program_id(0) * max_keys
    chosen = out + (first + tl.program_id(0)).to(tl.int64) * TOP_K
    if count <= TOP_K:
        for start in range(0, TOP_K, SCANNED):
            key = start + tl.arange(0, SCANNED)
            tl.store(chosen + key, tl.where(key < count, key, -1).to(tl.float32), key < TOP_K)
    else:
        length = tl.cdiv(count, KEYS) * KEYS  # whole tiles can be loaded as vectors
        cut, quota = _find_cut(own, length, TOP_K, SCANNED)
        higher = 0
        equal = 0
        for start in range(0, length, SCANNED):
            key = start + tl.arange(0, SCANNED)
            sort_key = tl.load(own + key, key < length, MASKED_KEY)
            marks = (sort_key > cut).to(tl.int32) + ((sort_key == cut).to(tl.int32) << 16)  # two counts for one scan
            running = tl.cumsum(marks, 0)
            both = tl.sum(marks, 0)
            ties = equal + (running >> 16)
            place = higher + (running & 0xFFFF) + tl.minimum(ties, quota) - 1
            tl.store(chosen + place, key.to(tl.float32), (sort_key > cut) | (sort_key == cut) & (ties <= quota))
            higher = higher + (both & 0xFFFF)
            equal = equal + (both >> 16)
