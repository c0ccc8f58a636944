"""Paged attention. A sequence with one new token is split over its keys, and any other over its queries.

In a step of only *short queries*, such as one that verifies drafts, every sequence is split over its keys.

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
MAX_SHORT_QUERY = 16  # tokens: a sequence's newest, and the longest chain of drafts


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


def short_query_tile(target: GpuTarget, kv_cache: Tensor) -> AttentionTile:
    """A decode's tile, with as many more rows as the registers hold. Reading the keys still takes longer."""
    tile = decode_tile(target, kv_cache)
    dim = kv_cache.shape[4]
    if kv_cache.dtype is torch.float32 or dim > 256:
        return tile
    return tile._replace(rows=32 if dim > 128 else 64)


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
    has_short_queries: bool,
) -> Tensor:
    """`Kernels.attention`. The prefill and the decode kernel each skip the sequences that are the other's."""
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
    if len(q) > num_seqs and has_short_queries:
        rows, keys, warps, stages = short_query_tile(target, kv_cache)
        # A graph's sequences may be mostly padding, so the fewest that can have these rows must fill the GPU.
        splits = splits_for(target, cdiv(len(q), MAX_SHORT_QUERY) * kv_heads)
        partials = _new_partials(q, len(q), splits, dim)
        _short_queries[splits, kv_heads, num_seqs](
            *(*inputs, *partials, *shape, keys, group, next_power_of_2(group, rows), columns),
            num_warps=warps,
            num_stages=stages,
            **target.pdl_options,
        )
        _merge_splits(target, partials, None, sinks, gate, out)
        return out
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
        partials = _new_partials(q, num_seqs, splits, dim)
        _decode[num_seqs, kv_heads, splits](
            *(*inputs, *partials, *shape, keys, group, next_power_of_2(group, rows), columns),
            num_warps=warps,
            num_stages=stages,
            **target.pdl_options,
        )
        _merge_splits(target, partials, batch.query_start_loc, sinks, gate, out)
    return out


def _new_partials(q: Tensor, rows: int, splits: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, head and split: a softmax's sum of values, its maximum and its sum."""
    totals = q.new_empty(rows, q.shape[1] // dim, splits, dim, dtype=torch.float32)
    return totals, totals.new_empty(totals.shape[:3]), totals.new_empty(totals.shape[:3])


def _merge_splits(
    target: GpuTarget,
    partials: tuple[Tensor, Tensor, Tensor],
    query_start_loc: Tensor | None,
    sinks: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    """With `query_start_loc`, the partial results have a row for each sequence, and otherwise for each token."""
    rows, heads, splits, dim = partials[0].shape
    # The interpreter is slow for each program, so there one takes all the heads.
    heads_per_program = 1 if target.capability else next_power_of_2(heads)
    _merge[rows, cdiv(heads, heads_per_program)](
        *(*partials, query_start_loc, sinks, gate, out, splits),
        *(heads, dim, heads_per_program, 4 if splits <= 4 else MAX_SPLITS, next_power_of_2(dim, 16)),
        num_warps=1 if splits <= 4 else 4,
        **target.pdl_options,
    )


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


@triton.jit
def _short_queries(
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
    """Flash-decoding for any number of new tokens. A program takes a sequence's over one split of a KV head's keys."""
    TOKENS: constexpr = ROWS // GROUP
    release_next(PDL)
    split = tl.program_id(0)
    splits = tl.num_programs(0)
    head = tl.program_id(1)
    sequence = tl.program_id(2)  # so a graph's padding starts last
    start = tl.load(query_start_loc + sequence)
    count = tl.load(query_start_loc + sequence + 1) - start
    length = tl.load(seq_lens + sequence)
    table = page_table + tl.load(page_table_starts + sequence)
    await_inputs(PDL)
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, COLUMNS)[None, :]
    tokens = rows // GROUP
    heads = head * GROUP + rows % GROUP
    for first in range(0, count, TOKENS):
        own = tl.minimum(TOKENS, count - first)
        vectors = (start + first + tokens).to(tl.int64) * KV_HEADS * GROUP + heads
        inside = (tokens < own)[:, None] & (dims < DIM)
        queries = tl.load(q + vectors[:, None] * DIM + dims, inside, 0.0)

        earliest = length - count + first  # negative for padding, which has no keys
        low = _first_key(earliest, WINDOW, CHUNKED) if WINDOW else 0
        high = tl.maximum(0, earliest + own)
        each = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits) * KEYS
        begin = low // KEYS * KEYS + split * each
        end = tl.minimum(high, begin + each)
        keys = (kv_cache, table, head, low, high)
        positions = earliest + tokens
        visible = (_first_key(positions, WINDOW, CHUNKED), positions)
        running = (
            tl.zeros((ROWS, COLUMNS), tl.float32),
            tl.full((ROWS,), INITIAL_MAX, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        total, row_max, row_sum = accumulate(
            running, queries, visible, keys, None, begin, end, scale, KV_HEADS, PAGE, DIM, WINDOW, SOFTCAP, KEYS, True
        )
        parts = vectors * splits + split
        tl.store(totals + parts[:, None] * DIM + dims, total, inside)
        tl.store(maxima + parts, row_max, tokens < own)
        tl.store(sums + parts, row_sum, tokens < own)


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
    """Combines the partial softmaxes of each row's splits. With `query_start_loc`, only those of decodes."""
    release_next(PDL)
    row = tl.program_id(0)
    dims = tl.arange(0, COLUMNS)[None, :]
    each = tl.arange(0, SPLITS)[None, :]
    heads = tl.minimum(tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM), HEADS - 1)
    parts = (row * HEADS + heads)[:, None] * splits + each
    used = each < splits
    token = row
    count = tl.full((), 1, tl.int32)
    if query_start_loc is not None:
        token = tl.load(query_start_loc + row)
        count = tl.load(query_start_loc + row + 1) - token
    await_inputs(PDL)
    if count != 1:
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
