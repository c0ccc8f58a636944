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
from pdserve.kernels.forward_batch import ForwardBatch

MAX_SPLITS = 32


class AttentionTile(NamedTuple):
    """The query rows and the keys that a program takes at once, and its launch options."""

    rows: int
    keys: int
    warps: int
    stages: int


def prefill_tile(target: GpuTarget, kv_cache: Tensor) -> AttentionTile:
    dim = next_power_of_2(kv_cache.shape[4])
    if kv_cache.dtype is torch.float32:
        return AttentionTile(64, 32, 4, 1) if dim <= 32 else AttentionTile(16, 16, 4, 1)
    if dim > 256:
        return AttentionTile(64, 32, 8, 2) if target.shared_bytes > 200 << 10 else AttentionTile(32, 16, 8, 2)
    if dim > 128:
        return AttentionTile(64, 32, 4, 2)
    return AttentionTile(128, 64, 8 if dim == 128 else 4, 3 if target.shared_bytes > 128 << 10 else 2)


def decode_tile(target: GpuTarget, kv_cache: Tensor) -> AttentionTile:
    if kv_cache.shape[4] > 256:
        return AttentionTile(16, 16, 8, 1 if kv_cache.dtype is torch.float32 else 2)
    wide = kv_cache.dtype is torch.float32 or kv_cache.shape[4] > 128
    return AttentionTile(16, 32, 4, 2) if wide else AttentionTile(16, 64, 4, 3)


def splits_for(target: GpuTarget, programs: int) -> int:
    """How many ways a decode's keys are split: enough to fill the GPU.

    It is two at least, since one sequence may be far longer than the rest.
    """
    return min(MAX_SPLITS, max(2, cdiv(2 * target.num_sms, programs)))


def paged_attention(
    target: GpuTarget,
    q: Tensor,
    kv_cache: Tensor,
    batch: ForwardBatch,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    gate: Tensor | None,
    chunked: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`Kernels.attention`. Each kernel skips the sequences that are the other's."""
    _, kv_heads, _, page_size, dim = kv_cache.shape
    out = torch.empty_like(q, dtype=dtype)
    num_seqs = len(batch.seq_lens)
    group = q.shape[1] // dim // kv_heads
    shape = (kv_heads, page_size, dim, window or 0, chunked, float(softcap or 0))
    columns = next_power_of_2(dim, 16)
    inputs = (
        q,
        target.cache_view(kv_cache),
        batch.query_start_loc,
        batch.seq_lens,
        batch.page_table_starts,
        batch.page_table,
        float(scale),
    )
    if len(q) > num_seqs:
        rows, keys, warps, stages = prefill_tile(target, kv_cache)
        rows = max(rows, next_power_of_2(group))
        descriptor = None
        if target.capability >= 90 and kv_cache.itemsize == 2 and page_size % keys == 0 and dim == columns:
            descriptor = TensorDescriptor.from_tensor(kv_cache.view(-1, dim), [keys, dim])
        _prefill[(len(q) // (rows // group) + num_seqs) * kv_heads,](
            *(*inputs, descriptor, sinks, gate, out, num_seqs, *shape, keys, group, rows, columns),
            num_warps=warps,
            num_stages=stages,
        )
    if num_seqs > 1 or len(q) == 1:
        rows, keys, warps, stages = decode_tile(target, kv_cache)
        splits = splits_for(target, num_seqs * kv_heads)
        totals = q.new_empty(num_seqs, kv_heads * group, splits, dim, dtype=torch.float32)
        maxima, sums = (totals.new_empty(totals.shape[:3]) for _ in range(2))
        _decode[num_seqs, kv_heads, splits](
            *(*inputs, totals, maxima, sums, *shape, keys, group, next_power_of_2(group, rows), columns),
            num_warps=warps,
            num_stages=stages,
            **target.pdl_options,
        )
        # The interpreter is slow for each program, so there one takes all the heads.
        heads_per_program = 1 if target.capability else next_power_of_2(kv_heads * group)
        _merge[num_seqs, cdiv(kv_heads * group, heads_per_program)](
            *(totals, maxima, sums, batch.query_start_loc, sinks, gate, out, splits),
            *(kv_heads * group, dim, heads_per_program, 4 if splits <= 4 else MAX_SPLITS, columns),
            num_warps=1 if splits <= 4 else 4,
            **target.pdl_options,
        )
    return out


@triton.jit
def _first_key(position: Value, WINDOW: constexpr, CHUNKED: constexpr) -> Value:
    """The first key in the window of the query at `position`, which is -1 for padding."""
    return tl.maximum(0, position) // WINDOW * WINDOW if CHUNKED else tl.maximum(0, position - WINDOW + 1)


@triton.jit(do_not_specialize=["num_seqs"])
def _prefill(
    q: Pointer,
    kv_cache: Pointer,
    query_start_loc: Pointer,
    seq_lens: Pointer,
    page_table_starts: Pointer,
    page_table: Pointer,
    scale: Value,
    descriptor: Pointer,
    sinks: Pointer,
    gate: Pointer,
    out: Pointer,
    num_seqs: Value,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    CHUNKED: constexpr,
    SOFTCAP: constexpr,
    KEYS: constexpr,
    GROUP: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """FlashAttention for the sequences with several new tokens. A program has some of those, for one KV head."""
    TOKENS: constexpr = ROWS // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late tokens have most to do, and so go first
    head = program % KV_HEADS
    sequence, first = find_block(query_start_loc, num_seqs, program // KV_HEADS, TOKENS)
    start = tl.load(query_start_loc + sequence)
    count = tl.load(query_start_loc + sequence + 1) - start
    if (first >= count) | (count == 1):
        return
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, COLUMNS)[None, :]
    tokens = rows // GROUP
    heads = head * GROUP + rows % GROUP
    at = ((start + first + tokens).to(tl.int64) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    own = tl.minimum(TOKENS, count - first)
    inside = (tokens < own)[:, None] & (dims < DIM)
    queries = tl.load(q + at, inside, 0.0)

    earliest = tl.load(seq_lens + sequence) - count + first
    low = _first_key(earliest, WINDOW, CHUNKED) if WINDOW else 0
    high = earliest + own
    keys = (kv_cache, page_table + tl.load(page_table_starts + sequence), head, low, high)
    positions = earliest + tokens
    visible = (_first_key(positions, WINDOW, CHUNKED), positions)
    running = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.full((ROWS,), INITIAL_MAX, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    # Every row sees the keys between these.
    shared = 0
    diagonal = (earliest + 1) // KEYS * KEYS
    if WINDOW:
        shared = tl.minimum(diagonal, tl.cdiv(_first_key(high - 1, WINDOW, CHUNKED), KEYS) * KEYS)
        running = accumulate(
            running,
            queries,
            visible,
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
        visible,
        keys,
        descriptor,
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
        running, queries, visible, keys, None, diagonal, high, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True
    )
    store_output(running, heads, sinks, gate, out, at, inside)


@triton.jit
def _decode(
    q: Pointer,
    kv_cache: Pointer,
    query_start_loc: Pointer,
    seq_lens: Pointer,
    page_table_starts: Pointer,
    page_table: Pointer,
    scale: Value,
    totals: Pointer,
    maxima: Pointer,
    sums: Pointer,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    CHUNKED: constexpr,
    SOFTCAP: constexpr,
    KEYS: constexpr,
    GROUP: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """Flash-decoding for the sequences with one new token. A program has one split of one KV head's keys."""
    release_next(PDL)
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    token = tl.load(query_start_loc + sequence)
    high = tl.load(seq_lens + sequence)
    low = _first_key(high - 1, WINDOW, CHUNKED) if WINDOW else 0
    keys = kv_cache, page_table + tl.load(page_table_starts + sequence), head, low, high
    each = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits) * KEYS
    first = low // KEYS * KEYS + split * each
    is_decode = tl.load(query_start_loc + sequence + 1) - token == 1
    await_inputs(PDL)
    if not is_decode:
        return
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, COLUMNS)[None, :]
    heads = head * GROUP + rows
    inside = (rows < GROUP)[:, None] & (dims < DIM)
    queries = tl.load(q + (token.to(tl.int64) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims, inside, 0.0)
    running = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.full((ROWS,), INITIAL_MAX, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    positions = tl.full((ROWS,), high - 1, tl.int32)
    visible = (_first_key(positions, WINDOW, CHUNKED), positions)
    stop = tl.minimum(high, first + each)
    total, row_max, row_sum = accumulate(
        running, queries, visible, keys, None, first, stop, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True
    )
    parts = (sequence * KV_HEADS * GROUP + heads) * splits + split
    tl.store(totals + parts[:, None] * DIM + dims, total, inside)
    tl.store(maxima + parts, row_max, rows < GROUP)
    tl.store(sums + parts, row_sum, rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    totals: Pointer,
    maxima: Pointer,
    sums: Pointer,
    query_start_loc: Pointer,
    sinks: Pointer,
    gate: Pointer,
    out: Pointer,
    splits: Value,
    HEADS: constexpr,
    DIM: constexpr,
    HEADS_PER_PROGRAM: constexpr,
    SPLITS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """Combines the partial softmaxes of each decode's splits."""
    release_next(PDL)
    sequence = tl.program_id(0)
    dims = tl.arange(0, COLUMNS)[None, :]
    each = tl.arange(0, SPLITS)[None, :]
    heads = tl.minimum(tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM), HEADS - 1)
    parts = (sequence * HEADS + heads)[:, None] * splits + each
    used = each < splits
    token = tl.load(query_start_loc + sequence)
    is_decode = tl.load(query_start_loc + sequence + 1) - token == 1
    await_inputs(PDL)
    if not is_decode:
        return
    split_maxima = tl.load(maxima + parts, used, INITIAL_MAX)
    split_totals = tl.load(
        totals + parts[:, :, None] * DIM + dims[:, None], used[:, :, None] & (dims[:, None] < DIM), 0.0
    )
    row_max = tl.max(split_maxima, 1)
    rescale = tl.exp2(split_maxima - row_max[:, None])
    running = (
        tl.sum(split_totals * rescale[:, :, None], 1),
        row_max,
        tl.sum(tl.load(sums + parts, used, 0.0) * rescale, 1),
    )
    store_output(
        running, heads, sinks, gate, out, (token.to(tl.int64) * HEADS + heads)[:, None] * DIM + dims, dims < DIM
    )
