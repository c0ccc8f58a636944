"""Attention over a sliding window and compressed entries. A program takes some heads of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.compressed import Entries, WindowAttention
from pdserve.kernels.cuda.common import (
    LOG2E,
    Pointer,
    Value,
    Values,
    await_inputs,
    dot,
    downcast,
    from_cache,
    release_next,
    rounded,
)
from pdserve.kernels.cuda.compressed.entries import (
    STEP_ARGUMENTS,
    entry_arguments,
    load_newest,
    load_older,
    slot_of,
    step_arguments,
)
from pdserve.kernels.cuda.mla.attention import MAX_SPLITS, MIN_SPLIT_KEYS, merge_splits
from pdserve.kernels.cuda.mla.indexer import sequence_of
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch


def attend(
    target: GpuTarget,
    queries: Tensor,
    window_cache: Tensor,
    batch: ForwardBatch,
    settings: WindowAttention,
    entries: Entries | None,
    topk_indices: Tensor | None,
    max_entries: int,
    out: Tensor,
) -> None:
    """Fills `out`, which is still rotated. Where there are too few queries to fill the GPU, it splits the keys."""
    rows, heads, dim = queries.shape
    top_k = 0 if topk_indices is None else topk_indices.shape[1]
    exact = window_cache.dtype is torch.float32
    narrow = exact or target.shared_bytes < 200 << 10 or heads <= 32
    head_side, warps = (16, 4) if narrow else (64, 8)
    # Two tiles are on their way if each load that depends on the last has two stages: top-k index, page and keys.
    has_room = target.shared_bytes >= 128 << 10
    keys, stages = (16, 1) if exact else (32, 7 if top_k and has_room else 5)
    programs = rows * cdiv(heads, head_side)
    useful = 1 + cdiv(min(max_entries, top_k or max_entries), MIN_SPLIT_KEYS.value)
    splits = max(1, min(2 * target.num_sms // programs, useful, MAX_SPLITS))
    parts = out
    log_sums = None
    if splits > 1:
        parts, log_sums = (out.new_empty(rows, heads, splits, width, dtype=torch.float32) for width in (dim, 1))
    _attend_compressed[(programs, splits)](
        *(queries, target.cache_view(window_cache), settings.sinks, topk_indices, parts, log_sums),
        float(settings.scale),
        **step_arguments(batch),
        **entry_arguments(target, entries),
        HEADS=heads,
        HEAD_SIDE=head_side,
        DIM=dim,
        SIDE=next_power_of_2(dim, 16),
        WINDOW=settings.window,
        TOP_K=top_k,
        PAGE=window_cache.shape[3],
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
        **target.pdl_options,
    )
    if log_sums is not None:
        merge_splits(target, parts, log_sums, out)


@triton.jit
def _add_keys(running: Values, q: Value, keys: Value, present: Value, scale: Value) -> tuple[Value, Value, Value]:
    """Takes a tile of keys, which are the values too, into each head's sum of values, maximum and sum."""
    total, row_max, row_sum = running
    scores = tl.where(present[None, :], dot(q, tl.trans(keys)) * (scale * LOG2E), -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    probs = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    total = dot(rounded(probs, keys.dtype), keys, total * rescale[:, None])
    return total, new_max, row_sum * rescale + tl.sum(probs, 1)


@triton.jit(do_not_specialize=STEP_ARGUMENTS)
def _attend_compressed(
    queries: Pointer,
    window_cache: Pointer,
    sinks: Pointer,
    topk_indices: Pointer,
    out: Pointer,
    log_sums: Pointer,  # with splits: log2 of the sum of each one's exponentials
    scale: Value,
    query_start_loc: Pointer,
    seq_lens: Pointer,
    positions: Pointer,
    page_table_starts: Pointer,
    page_table: Pointer,
    window_page_table_starts: Pointer,
    window_page_table: Pointer,
    rows: Value,
    num_seqs: Value,
    inputs: Pointer,
    slices: Pointer,
    RATIO: constexpr,
    INPUT_DIM: constexpr,
    NEWEST: constexpr,
    SLICE: constexpr,
    RUN: constexpr,
    HEADS: constexpr,
    HEAD_SIDE: constexpr,
    DIM: constexpr,
    SIDE: constexpr,
    WINDOW: constexpr,
    TOP_K: constexpr,
    PAGE: constexpr,
    KEYS: constexpr,
    PDL: constexpr,
) -> None:
    """The first split has the sink, the window and the newest entry. Any others share the older entries."""
    HEAD_BLOCKS: constexpr = (HEADS + HEAD_SIDE - 1) // HEAD_SIDE
    release_next(PDL)
    await_inputs(PDL)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows have the most keys, so they start first
    split = tl.program_id(1)
    row = program // HEAD_BLOCKS
    sequence = sequence_of(query_start_loc, rows, num_seqs, row)
    length = tl.minimum(tl.load(positions + row) + 1, tl.load(seq_lens + sequence))
    head = program % HEAD_BLOCKS * HEAD_SIDE + tl.arange(0, HEAD_SIDE)
    vector = row.to(tl.int64) * HEADS + head
    column = tl.arange(0, SIDE)[None, :]
    inside = (head < HEADS)[:, None] & (column < DIM)
    q = tl.load(queries + vector[:, None] * DIM + column, inside, 0.0)

    sink = tl.maximum(tl.load(sinks + head, head < HEADS, 0.0) * LOG2E, -1e30)
    running = (
        tl.zeros((HEAD_SIDE, SIDE), tl.float32),
        tl.where(split == 0, sink, -1e30),
        tl.zeros((HEAD_SIDE,), tl.float32) + (split == 0).to(tl.float32),
    )
    window_table = window_page_table + tl.load(window_page_table_starts + sequence)
    for start in range(tl.maximum(length - WINDOW, 0), tl.where(split == 0, length, 0), KEYS):
        token = start + tl.arange(0, KEYS)
        source = window_cache + slot_of(window_table, token, token < length, PAGE)[:, None] * DIM + column
        keys = from_cache(tl.load(source, (token < length)[:, None] & (column < DIM), 0.0))
        running = _add_keys(running, q, keys, token < length, scale)

    if slices is not None:
        visible = length // RATIO
        count = visible
        has_newest = visible > 0
        if topk_indices is not None:
            chosen = topk_indices + row.to(tl.int64) * TOP_K
            count = tl.minimum(visible, TOP_K)
            has_newest &= tl.load(chosen + count - 1, has_newest, 0.0).to(tl.int32) == visible - 1
        if has_newest & (split == 0):
            finished = inputs + slot_of(window_table, visible * RATIO - 1, has_newest, PAGE) * INPUT_DIM + NEWEST
            newest = load_newest(finished, has_newest, queries, DIM, SIDE, 16)
            running = _add_keys(running, q, newest, tl.arange(0, 16) == 0, scale)

        count -= has_newest.to(tl.int32)
        begin = 0
        end = count
        if log_sums is not None:
            keys_per_split = tl.maximum(tl.cdiv(count, (tl.num_programs(1) - 1) * KEYS) * KEYS, MIN_SPLIT_KEYS)
            begin = tl.maximum(split - 1, 0) * keys_per_split
            end = tl.minimum(split * keys_per_split, count)
        table = page_table + tl.load(page_table_starts + sequence)
        for start in range(begin, end, KEYS):
            index = start + tl.arange(0, KEYS)
            present = index < end
            if topk_indices is not None:
                index = tl.load(chosen + index, present, -1.0).to(tl.int32)
                present = (index >= 0) & (index < visible - 1)
            older = load_older(slices, table, index, present, PAGE, RATIO, SLICE, RUN, DIM, SIDE)
            running = _add_keys(running, q, older, present, scale)

    total, row_max, row_sum = running
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    if log_sums is not None:
        vector = vector * tl.num_programs(1) + split
        tl.store(log_sums + vector, tl.where(empty, -float("inf"), row_max + tl.log2(row_sum)), head < HEADS)
    tl.store(out + vector[:, None] * DIM + column, downcast(total * (1 / row_sum)[:, None], out), inside)
