"""The middle of latent attention: for each query, the mean of the latents that it sees, weighted by softmax."""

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
from pdserve.kernels.interface import ForwardBatch

MAX_SPLITS = 64
MIN_SPLIT_KEYS = constexpr(128)  # of a split


class MLATile(NamedTuple):
    """All heads share their keys, and without a selection so do a sequence's rows."""

    rows: int
    heads: int
    keys: int
    warps: int
    stages: int


def attend_latents(
    target: GpuTarget,
    queries: Tensor,
    pool: Tensor,
    batch: ForwardBatch,
    scale: float,
    selection: Tensor | None,
    longest: int,
    out: Tensor,
) -> None:
    (rows, heads, rank), sequences = out.shape, len(batch.seq_lens)
    top_k, turned = 0 if selection is None else selection.shape[1], pool.shape[4] - rank
    tile = _tile(target, pool, heads, sparse=top_k > 0, decode=rows == sequences)
    programs = (rows if rows == sequences else rows // tile.rows + sequences) * cdiv(heads, tile.heads)
    useful = cdiv(min(longest, top_k or longest), MIN_SPLIT_KEYS.value)
    splits = max(1, min(2 * target.num_sms // programs, useful, MAX_SPLITS))
    parts, masses = out, None
    if splits > 1:
        parts, masses = (out.new_empty(rows, heads, splits, width, dtype=torch.float32) for width in (rank, 1))
    _attend[(programs, splits)](
        *(queries, target.cache_view(pool), selection, parts, masses),
        *(
            batch.query_start_loc,
            batch.seq_lens,
            batch.positions,
            batch.page_table_starts,
            batch.page_table,
            rows,
            sequences,
            float(scale),
        ),
        *(
            heads,
            rank,
            next_power_of_2(rank, 16),
            turned,
            next_power_of_2(turned, 16),
            top_k,
            pool.shape[3],
            pool.stride(0),
            *tile[:3],
        ),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **target.pdl_options,
    )
    if masses is not None:
        side = 8 if splits <= 8 else MAX_SPLITS
        columns = min(next_power_of_2(rank), 4096 // side)
        _merge[(rows * heads, cdiv(rank, columns))](
            parts, masses, out, splits, rank, side, columns, **target.pdl_options
        )


def _tile(target: GpuTarget, pool: Tensor, heads: int, sparse: bool, decode: bool) -> MLATile:
    alone, exact = sparse or decode, pool.dtype is torch.float32
    narrow = exact or target.shared_bytes < 200 << 10 or (alone and heads <= 32)
    queries, warps = (16, 4) if narrow else (64, 8)
    side = queries if alone else min(queries, next_power_of_2(heads))
    # Two tiles are on their way if each load that depends on the last has two stages: selection, page and keys.
    keys, stages = (16, 1) if exact else (32, 7 if sparse else 5)
    return MLATile(queries // side, side, keys, warps, stages)


@triton.jit(do_not_specialize=["starts", "lengths", "positions", "page_starts", "pages", "rows", "sequences"])
def _attend(
    queries: Pointer,
    pool: Pointer,
    selection: Pointer,
    out: Pointer,
    masses: Pointer,  # with splits: log2 of the sum of each one's exponentials
    starts: Pointer,
    lengths: Pointer,
    positions: Pointer,
    page_starts: Pointer,
    pages: Pointer,
    rows: Value,
    sequences: Value,
    scale: Value,
    HEADS: constexpr,
    RANK: constexpr,
    RANK_SIDE: constexpr,
    TURNED: constexpr,
    TURNED_SIDE: constexpr,
    TOP_K: constexpr,
    PAGE: constexpr,
    PAGE_STRIDE: constexpr,
    ROWS: constexpr,
    HEAD_SIDE: constexpr,
    KEYS: constexpr,
    EARLY: constexpr,
) -> None:
    HEAD_BLOCKS: constexpr = (HEADS + HEAD_SIDE - 1) // HEAD_SIDE
    release_next(EARLY)
    await_inputs(EARLY)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows have the most keys, so they start first
    sequence = program // HEAD_BLOCKS
    first, stop = sequence, sequence + 1
    if rows != sequences:
        sequence, first = find_block(starts, sequences, program // HEAD_BLOCKS, ROWS)
        first, stop = first + tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first >= stop:
        return

    query = tl.arange(0, ROWS * HEAD_SIDE)
    row, head = first + query // HEAD_SIDE, program % HEAD_BLOCKS * HEAD_SIDE + query % HEAD_SIDE
    present, vector = (row < stop) & (head < HEADS), row.to(tl.int64) * HEADS + head
    latent, turned = tl.arange(0, RANK_SIDE)[None, :], RANK + tl.arange(0, TURNED_SIDE)[None, :]
    source = queries + vector[:, None] * (RANK + TURNED)
    q_latent = tl.load(source + latent, present[:, None] & (latent < RANK), 0.0)
    q_turned = tl.load(source + turned, present[:, None] & (turned < RANK + TURNED), 0.0)

    table, length = pages + tl.load(page_starts + sequence), tl.load(lengths + sequence)
    count = tl.minimum(tl.load(positions + tl.minimum(first + ROWS, stop) - 1) + 1, length)
    if selection is not None:
        count = tl.minimum(count, TOP_K)
    if ROWS > 1:
        position = tl.load(positions + row, row < stop, 0)
    share = tl.maximum(tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS, MIN_SPLIT_KEYS)
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, count)

    peak = tl.full((ROWS * HEAD_SIDE,), -1e30, tl.float32)  # finite, so that a query may see none of these keys
    mass = tl.zeros((ROWS * HEAD_SIDE,), tl.float32)
    total = tl.zeros((ROWS * HEAD_SIDE, RANK_SIDE), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        real = key < end
        if selection is not None:
            key = tl.load(selection + first.to(tl.int64) * TOP_K + key, real, -1.0).to(tl.int32)
            real = (key >= 0) & (key < length)
        page = tl.load(table + key // PAGE, real, 0)
        state = pool + (page.to(tl.int64) * PAGE_STRIDE + key % PAGE * (RANK + TURNED))[:, None]
        latents = from_cache(tl.load(state + latent, real[:, None] & (latent < RANK), 0.0))
        k_turned = from_cache(tl.load(state + turned, real[:, None] & (turned < RANK + TURNED), 0.0))
        scores = dot(q_latent, tl.trans(latents), dot(q_turned, tl.trans(k_turned))) * (scale * LOG2E)
        visible = real[None, :]
        if ROWS > 1:
            visible = visible & (key[None, :] <= position[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = dot(rounded(shares, latents.dtype), latents, total * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(shares, 1)

    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    if masses is not None:
        vector = vector * tl.num_programs(1) + tl.program_id(1)
        tl.store(masses + vector, tl.where(empty, -float("inf"), peak + tl.log2(mass)), present)
        present = present & (begin < end)
    means = downcast(total * (1 / mass)[:, None], out)
    tl.store(out + vector[:, None] * RANK + latent, means, present[:, None] & (latent < RANK))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: Pointer,
    masses: Pointer,
    out: Pointer,
    splits: Value,
    RANK: constexpr,
    SPLIT_SIDE: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    """A split that had no keys left its part unwritten."""
    release_next(EARLY)
    vector, split = tl.program_id(0), tl.arange(0, SPLIT_SIDE)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(EARLY)
    mass = tl.load(masses + vector * splits + split, split < splits, -float("inf"))
    written = (mass != -float("inf"))[:, None] & (column < RANK)[None, :]
    part = tl.load(parts + (vector * splits + split)[:, None] * RANK + column[None, :], written, 0.0)
    shares = tl.exp2(mass - tl.maximum(tl.max(mass, 0), -1e30))
    mean = tl.sum(part * shares[:, None], 0) / tl.maximum(tl.sum(shares, 0), 1.0)
    tl.store(out + vector * RANK + column, downcast(mean, out), column < RANK)
