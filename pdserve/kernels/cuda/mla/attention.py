"""The middle of MLA: for each absorbed query, the mean of the latents that it sees, weighted by softmax."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import (
    LOG2E,
    Pointer,
    Value,
    await_inputs,
    dot,
    downcast,
    find_block,
    from_cache,
    release_next,
    rounded,
)
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

MAX_SPLITS = 64
MIN_SPLIT_KEYS = constexpr(128)  # of a split


class MLATile(NamedTuple):
    """What a program takes at once. All heads share their keys, and in dense attention a sequence's rows do too."""

    rows: int
    heads: int
    keys: int
    warps: int
    stages: int


def attend_latents(
    target: GpuTarget,
    queries: Tensor,
    kv_cache: Tensor,
    batch: ForwardBatch,
    scale: float,
    topk_indices: Tensor | None,
    max_seq_len: int,
    out: Tensor,
) -> None:
    """Fills `out`. Where there are too few queries to fill the GPU, it splits the keys and merges the results."""
    rows, heads, rank = out.shape
    num_seqs = len(batch.seq_lens)
    top_k = 0 if topk_indices is None else topk_indices.shape[1]
    rope_dim = kv_cache.shape[4] - rank
    tile = _tile(target, kv_cache, heads, sparse=top_k > 0, decode=rows == num_seqs)
    programs = (rows if rows == num_seqs else rows // tile.rows + num_seqs) * cdiv(heads, tile.heads)
    useful = cdiv(min(max_seq_len, top_k or max_seq_len), MIN_SPLIT_KEYS.value)
    busy_programs = cdiv(rows, tile.rows) * cdiv(heads, tile.heads)  # at least; a graph's sequences may have no rows
    splits = max(1, min(2 * target.num_sms // busy_programs, useful, MAX_SPLITS))
    parts = out
    log_sums = None
    if splits > 1:
        parts, log_sums = (out.new_empty(rows, heads, splits, width, dtype=torch.float32) for width in (rank, 1))
    _attend[(programs, splits)](
        *(queries, target.cache_view(kv_cache), topk_indices, parts, log_sums),
        *(
            batch.query_start_loc,
            batch.seq_lens,
            batch.positions,
            batch.page_table_starts,
            batch.page_table,
            rows,
            num_seqs,
            float(scale),
        ),
        *(
            heads,
            rank,
            next_power_of_2(rank, 16),
            rope_dim,
            next_power_of_2(rope_dim, 16),
            top_k,
            kv_cache.shape[3],
            kv_cache.stride(0),
            *tile[:3],
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **target.pdl_options,
    )
    if log_sums is not None:
        merge_splits(target, parts, log_sums, out)


def merge_splits(target: GpuTarget, parts: Tensor, log_sums: Tensor, out: Tensor) -> None:
    """Fills `out` from `parts` of shape (row, head, split, dimension), and log2 of each one's sum of exponentials."""
    rows, heads, splits, rank = parts.shape
    side = 8 if splits <= 8 else MAX_SPLITS
    columns = min(next_power_of_2(rank), 4096 // side)
    _merge[(rows * heads, cdiv(rank, columns))](parts, log_sums, out, splits, rank, side, columns, **target.pdl_options)


def _tile(target: GpuTarget, kv_cache: Tensor, heads: int, sparse: bool, decode: bool) -> MLATile:
    alone = sparse or decode
    exact = kv_cache.dtype is torch.float32
    narrow = exact or target.shared_bytes < 200 << 10 or (alone and heads <= 32)
    queries, warps = (16, 4) if narrow else (64, 8)
    side = queries if alone else min(queries, next_power_of_2(heads))
    # Two tiles are on their way if each load that depends on the last has two stages: top-k index, page and keys.
    keys, stages = (16, 1) if exact else (32, 7 if sparse else 5)
    return MLATile(queries // side, side, keys, warps, stages)


@triton.jit(
    do_not_specialize=[
        "query_start_loc",
        "seq_lens",
        "positions",
        "page_table_starts",
        "page_table",
        "rows",
        "num_seqs",
    ]
)
def _attend(
    queries: Pointer,
    kv_cache: Pointer,
    topk_indices: Pointer,
    out: Pointer,
    log_sums: Pointer,  # with splits: log2 of the sum of each one's exponentials
    query_start_loc: Pointer,
    seq_lens: Pointer,
    positions: Pointer,
    page_table_starts: Pointer,
    page_table: Pointer,
    rows: Value,
    num_seqs: Value,
    scale: Value,
    HEADS: constexpr,
    RANK: constexpr,
    RANK_SIDE: constexpr,
    ROPE_DIM: constexpr,
    ROPE_SIDE: constexpr,
    TOP_K: constexpr,
    PAGE: constexpr,
    PAGE_STRIDE: constexpr,
    ROWS: constexpr,
    HEAD_SIDE: constexpr,
    KEYS: constexpr,
    PDL: constexpr,
) -> None:
    """An online softmax for one tile of rows and heads, over one split of their keys."""
    HEAD_BLOCKS: constexpr = (HEADS + HEAD_SIDE - 1) // HEAD_SIDE
    release_next(PDL)
    await_inputs(PDL)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows have the most keys, so they start first
    sequence = program // HEAD_BLOCKS
    first = sequence
    stop = sequence + 1
    if rows != num_seqs:
        sequence, first = find_block(query_start_loc, num_seqs, program // HEAD_BLOCKS, ROWS)
        first = first + tl.load(query_start_loc + sequence)
        stop = tl.load(query_start_loc + sequence + 1)
    if first >= stop:
        return

    query = tl.arange(0, ROWS * HEAD_SIDE)
    row = first + query // HEAD_SIDE
    head = program % HEAD_BLOCKS * HEAD_SIDE + query % HEAD_SIDE
    present = (row < stop) & (head < HEADS)
    vector = row.to(tl.int64) * HEADS + head
    latent = tl.arange(0, RANK_SIDE)[None, :]
    rope_columns = RANK + tl.arange(0, ROPE_SIDE)[None, :]
    source = queries + vector[:, None] * (RANK + ROPE_DIM)
    q_latent = tl.load(source + latent, present[:, None] & (latent < RANK), 0.0)
    q_rope = tl.load(source + rope_columns, present[:, None] & (rope_columns < RANK + ROPE_DIM), 0.0)

    table = page_table + tl.load(page_table_starts + sequence)
    length = tl.load(seq_lens + sequence)
    count = tl.minimum(tl.load(positions + tl.minimum(first + ROWS, stop) - 1) + 1, length)
    if topk_indices is not None:
        count = tl.minimum(count, TOP_K)
    if ROWS > 1:
        position = tl.load(positions + row, row < stop, 0)
    keys_per_split = tl.maximum(tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS, MIN_SPLIT_KEYS)
    begin = tl.program_id(1) * keys_per_split
    end = tl.minimum(begin + keys_per_split, count)

    row_max = tl.full((ROWS * HEAD_SIDE,), -1e30, tl.float32)  # finite, so that a query may see none of these keys
    row_sum = tl.zeros((ROWS * HEAD_SIDE,), tl.float32)
    total = tl.zeros((ROWS * HEAD_SIDE, RANK_SIDE), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        real = key < end
        if topk_indices is not None:
            key = tl.load(topk_indices + first.to(tl.int64) * TOP_K + key, real, -1.0).to(tl.int32)
            real = (key >= 0) & (key < length)
        page = tl.load(table + key // PAGE, real, 0)
        state = kv_cache + (page.to(tl.int64) * PAGE_STRIDE + key % PAGE * (RANK + ROPE_DIM))[:, None]
        latents = from_cache(tl.load(state + latent, real[:, None] & (latent < RANK), 0.0))
        k_rope = from_cache(tl.load(state + rope_columns, real[:, None] & (rope_columns < RANK + ROPE_DIM), 0.0))
        scores = dot(q_latent, tl.trans(latents), dot(q_rope, tl.trans(k_rope))) * (scale * LOG2E)
        visible = real[None, :]
        if ROWS > 1:
            visible = visible & (key[None, :] <= position[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        total = dot(rounded(probs, latents.dtype), latents, total * rescale[:, None])
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)

    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    if log_sums is not None:
        vector = vector * tl.num_programs(1) + tl.program_id(1)
        tl.store(log_sums + vector, tl.where(empty, -float("inf"), row_max + tl.log2(row_sum)), present)
        present = present & (begin < end)
    means = downcast(total * (1 / row_sum)[:, None], out)
    tl.store(out + vector[:, None] * RANK + latent, means, present[:, None] & (latent < RANK))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: Pointer,
    log_sums: Pointer,
    out: Pointer,
    splits: Value,
    RANK: constexpr,
    SPLIT_SIDE: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """Combines a query's splits. One that had no keys left its part unwritten."""
    release_next(PDL)
    vector = tl.program_id(0)
    split = tl.arange(0, SPLIT_SIDE)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(PDL)
    log_sum = tl.load(log_sums + vector * splits + split, split < splits, -float("inf"))
    written = (log_sum != -float("inf"))[:, None] & (column < RANK)[None, :]
    part = tl.load(parts + (vector * splits + split)[:, None] * RANK + column[None, :], written, 0.0)
    probs = tl.exp2(log_sum - tl.maximum(tl.max(log_sum, 0), -1e30))
    mean = tl.sum(part * probs[:, None], 0) / tl.maximum(tl.sum(probs, 0), 1.0)
    tl.store(out + vector * RANK + column, downcast(mean, out), column < RANK)
