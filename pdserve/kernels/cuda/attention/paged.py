"""Paged attention. A sequence with one new token is split over its keys, and any other over its queries.

A tile's rows are the query heads that share a KV head, so each key is read once for all of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from pdserve.kernels.cuda.attention.online_softmax import INITIAL_MAX, accumulate, store_output
from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, find_block, release_next
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.interface import ForwardBatch

MAX_SPLITS = 32


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def prefill_tile(target: GpuTarget, pool: Tensor) -> AttentionTile:
    dim = next_power_of_2(pool.shape[4])
    if pool.dtype is torch.float32:
        return AttentionTile(64, 32, 4, 1) if dim <= 32 else AttentionTile(16, 16, 4, 1)
    if dim > 128:
        return AttentionTile(64, 32, 4, 2)
    return AttentionTile(128, 64, 8 if dim == 128 else 4, 3 if target.shared_bytes > 128 << 10 else 2)


def decode_tile(target: GpuTarget, pool: Tensor) -> AttentionTile:
    wide = pool.dtype is torch.float32 or pool.shape[4] > 128
    return AttentionTile(16, 32, 4, 2) if wide else AttentionTile(16, 64, 4, 3)


def splits_for(target: GpuTarget, programs: int) -> int:
    """Enough to fill the GPU, and two at least, since one sequence may be far longer than the rest."""
    return min(MAX_SPLITS, max(2, cdiv(2 * target.num_sms, programs)))


def paged_attention(
    target: GpuTarget,
    q: Tensor,
    pool: Tensor,
    batch: ForwardBatch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    gate: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    _, kv_heads, _, page_size, dim = pool.shape
    out, sequences, group = torch.empty_like(q, dtype=dtype), len(batch.seq_lens), q.shape[1] // dim // kv_heads
    shape, columns = (kv_heads, page_size, dim, window or 0, float(softcap or 0)), next_power_of_2(dim, 16)
    inputs = (
        q,
        target.cache_view(pool),
        batch.query_start_loc,
        batch.seq_lens,
        batch.page_table_starts,
        batch.page_table,
        float(scale),
    )
    if len(q) > sequences:
        rows, keys, warps, stages = prefill_tile(target, pool)
        rows, tiles = max(rows, next_power_of_2(group)), None
        if target.capability >= 90 and pool.itemsize == 2 and page_size % keys == 0 and dim == columns:
            tiles = TensorDescriptor.from_tensor(pool.view(-1, dim), [keys, dim])
        _prefill[(len(q) // (rows // group) + sequences) * kv_heads,](
            *(*inputs, tiles, sinks, gate, out, sequences, *shape, keys, group, rows, columns),
            num_warps=warps,
            num_stages=stages,
        )
    if sequences > 1 or len(q) == 1:
        (rows, keys, warps, stages), splits = decode_tile(target, pool), splits_for(target, sequences * kv_heads)
        totals = q.new_empty(sequences, kv_heads * group, splits, dim, dtype=torch.float32)
        peaks, weights = (totals.new_empty(totals.shape[:3]) for _ in range(2))
        _decode[sequences, kv_heads, splits](
            *(*inputs, totals, peaks, weights, *shape, keys, group, next_power_of_2(group, rows), columns),
            num_warps=warps,
            num_stages=stages,
            **target.pdl_options,
        )
        together = (
            1 if target.capability else next_power_of_2(kv_heads * group)
        )  # the interpreter is slow for each program
        _merge[sequences, cdiv(kv_heads * group, together)](
            *(totals, peaks, weights, batch.query_start_loc, sinks, gate, out, splits),
            *(kv_heads * group, dim, together, 4 if splits <= 4 else MAX_SPLITS, columns),
            num_warps=1 if splits <= 4 else 4,
            **target.pdl_options,
        )
    return out


@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    q: Pointer,
    pool: Pointer,
    starts: Pointer,
    lengths: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    scale: Value,
    tiles: Pointer,
    sinks: Pointer,
    gate: Pointer,
    out: Pointer,
    sequences: Value,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    SOFTCAP: constexpr,
    KEYS: constexpr,
    GROUP: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    TOKENS: constexpr = ROWS // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late tokens have most to do, and so go first
    head = program % KV_HEADS
    sequence, first = find_block(starts, sequences, program // KV_HEADS, TOKENS)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if (first >= count) | (count == 1):
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    tokens, heads = rows // GROUP, head * GROUP + rows % GROUP
    at = ((start + first + tokens).to(tl.int64) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    own = tl.minimum(TOKENS, count - first)
    inside = (tokens < own)[:, None] & (dims < DIM)
    queries = tl.load(q + at, inside, 0.0)

    earliest = tl.load(lengths + sequence) - count + first
    low, high = tl.maximum(0, earliest - WINDOW + 1) if WINDOW else 0, earliest + own
    keys, positions = (pool, pages + tl.load(page_starts + sequence), head, low, high), earliest + tokens
    running = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.full((ROWS,), INITIAL_MAX, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    shared, diagonal = 0, (earliest + 1) // KEYS * KEYS  # every row sees the keys between these
    if WINDOW:
        shared = tl.minimum(diagonal, tl.cdiv(tl.maximum(0, high - WINDOW), KEYS) * KEYS)
        running = accumulate(
            running,
            queries,
            positions,
            keys,
            None,
            low // KEYS * KEYS,
            shared,
            scale,
            KV_HEADS,
            PAGE,
            DIM,
            WINDOW,
            SOFTCAP,
            KEYS,
            True,
        )
    running = accumulate(
        running,
        queries,
        positions,
        keys,
        tiles,
        shared,
        diagonal,
        scale,
        KV_HEADS,
        PAGE,
        DIM,
        WINDOW,
        SOFTCAP,
        KEYS,
        False,
    )
    running = accumulate(
        running, queries, positions, keys, None, diagonal, high, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True
    )
    store_output(running, heads, sinks, gate, out, at, inside)


@triton.jit
def _decode(
    q: Pointer,
    pool: Pointer,
    starts: Pointer,
    lengths: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    scale: Value,
    totals: Pointer,
    peaks: Pointer,
    weights: Pointer,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    SOFTCAP: constexpr,
    KEYS: constexpr,
    GROUP: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    sequence, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    token, high = tl.load(starts + sequence), tl.load(lengths + sequence)
    low = tl.maximum(0, high - WINDOW) if WINDOW else 0
    keys = pool, pages + tl.load(page_starts + sequence), head, low, high
    each = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits) * KEYS
    first = low // KEYS * KEYS + split * each
    alone = tl.load(starts + sequence + 1) - token == 1
    await_inputs(EARLY)
    if not alone:
        return
    rows, dims = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    heads, inside = head * GROUP + rows, (rows < GROUP)[:, None] & (dims < DIM)
    queries = tl.load(q + (token.to(tl.int64) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims, inside, 0.0)
    running = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.full((ROWS,), INITIAL_MAX, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    positions, stop = tl.full((ROWS,), high - 1, tl.int32), tl.minimum(high, first + each)
    total, peak, weight = accumulate(
        running, queries, positions, keys, None, first, stop, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True
    )
    parts = (sequence * KV_HEADS * GROUP + heads) * splits + split
    tl.store(totals + parts[:, None] * DIM + dims, total, inside)
    tl.store(peaks + parts, peak, rows < GROUP)
    tl.store(weights + parts, weight, rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    totals: Pointer,
    peaks: Pointer,
    weights: Pointer,
    starts: Pointer,
    sinks: Pointer,
    gate: Pointer,
    out: Pointer,
    splits: Value,
    HEADS: constexpr,
    DIM: constexpr,
    TOGETHER: constexpr,
    SPLITS: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    sequence, dims, each = tl.program_id(0), tl.arange(0, COLUMNS)[None, :], tl.arange(0, SPLITS)[None, :]
    heads = tl.minimum(tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER), HEADS - 1)
    parts, used = (sequence * HEADS + heads)[:, None] * splits + each, each < splits
    token = tl.load(starts + sequence)
    alone = tl.load(starts + sequence + 1) - token == 1
    await_inputs(EARLY)
    if not alone:
        return
    part_peaks = tl.load(peaks + parts, used, INITIAL_MAX)
    part_totals = tl.load(
        totals + parts[:, :, None] * DIM + dims[:, None], used[:, :, None] & (dims[:, None] < DIM), 0.0
    )
    peak = tl.max(part_peaks, 1)
    faded = tl.exp2(part_peaks - peak[:, None])
    running = tl.sum(part_totals * faded[:, :, None], 1), peak, tl.sum(tl.load(weights + parts, used, 0.0) * faded, 1)
    store_output(
        running, heads, sinks, gate, out, (token.to(tl.int64) * HEADS + heads)[:, None] * DIM + dims, dims < DIM
    )
