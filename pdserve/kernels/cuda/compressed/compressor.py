"""The compressor: three kernels, which store the inputs, pool each block that ends, and store the slices."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.compressed import Entries
from pdserve.kernels.cuda.common import LOG2E, Pointer, Value, Values, await_inputs, downcast, release_next
from pdserve.kernels.cuda.compressed.entries import slot_of
from pdserve.kernels.cuda.mla.indexer import sequence_of
from pdserve.kernels.cuda.target import GpuTarget, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

POOLED_TOKENS = 16  # at once
_STEP_ARGUMENTS = ["slot_mapping", "query_start_loc", "positions", "table_starts", "tables", "rows", "num_seqs"]


def compress(target: GpuTarget, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
    """`CompressedKernels.compress`. Each kernel has a program for each row."""
    compressor, inputs, slices = entries
    rows, input_dim = x.shape
    page_size, slice_dim = slices.shape[3:]
    pairs = len(compressor.inv_freq)
    window = (batch.window_page_table_starts, batch.window_page_table)
    step = (batch.query_start_loc, batch.positions, *window, rows, len(batch.seq_lens))
    layout = (page_size, compressor.ratio, compressor.dim, input_dim, entries.newest_start)
    options = target.pdl_options

    _store_inputs[(rows,)](x, inputs, batch.window_slot_mapping, input_dim, next_power_of_2(input_dim), **options)
    weights = (compressor.position_bias, compressor.norm.weight, compressor.inv_freq)
    factors = (float(compressor.norm.eps), float(compressor.rope_scale))
    tokens = min(POOLED_TOKENS, next_power_of_2(compressor.ratio * (2 if compressor.overlaps else 1)))
    sides = (next_power_of_2(compressor.dim - 2 * pairs), next_power_of_2(pairs), tokens)
    _finish_entry[(rows,)](
        inputs, *weights, *factors, batch.window_slot_mapping, *step, *layout, pairs, *sides, num_warps=8, **options
    )
    slice_shape = (slice_dim, next_power_of_2(slice_dim))
    _store_slice[(rows,)](
        inputs, target.cache_view(slices), batch.slot_mapping, *step, *layout, *slice_shape, num_warps=1, **options
    )


@triton.jit(do_not_specialize=["slot_mapping"])
def _store_inputs(
    x: Pointer, inputs: Pointer, slot_mapping: Pointer, INPUT_DIM: constexpr, SIDE: constexpr, PDL: constexpr
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, SIDE)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    values = tl.load(x + row * INPUT_DIM + column, column < INPUT_DIM, 0.0).to(tl.float32)
    tl.store(inputs + slot * INPUT_DIM + column, downcast(values, inputs), (column < INPUT_DIM) & (slot >= 0))


@triton.jit
def _pool(
    block: Values,
    column: Value,
    inside: Value,
    PAGE: constexpr,
    RATIO: constexpr,
    INPUT_DIM: constexpr,
    NEWEST: constexpr,
    TOKENS: constexpr,
) -> Value:
    """For these columns, the mean of a block's values, weighted by an online softmax of its gates."""
    inputs, position_bias, table, first = block
    oldest = tl.maximum(first - RATIO, 0) if NEWEST else first
    peak = tl.full(column.shape, -1e30, tl.float32)
    total = tl.zeros(column.shape, tl.float32)
    weighted = tl.zeros(column.shape, tl.float32)
    for start in range(oldest, first + RATIO, TOKENS):
        token = start + tl.arange(0, TOKENS)
        present = token < first + RATIO
        wanted = present[:, None] & inside[None, :]
        own = tl.where(token < first, 0, NEWEST)[:, None] + column[None, :]
        source = inputs + slot_of(table, token, present, PAGE)[:, None] * INPUT_DIM + own
        gates = tl.load(source + INPUT_DIM // 2, wanted, 0.0).to(tl.float32)
        gates += tl.load(position_bias + (token % RATIO)[:, None] * (INPUT_DIM // 2) + own, wanted, 0.0)
        gates = tl.where(present[:, None], gates * LOG2E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(gates, 0))
        shares = tl.exp2(gates - new_peak[None, :])
        rescale = tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(shares, 0)
        weighted = weighted * rescale + tl.sum(shares * tl.load(source, wanted, 0.0).to(tl.float32), 0)
        peak = new_peak
    return weighted / total


@triton.jit(do_not_specialize=_STEP_ARGUMENTS)
def _finish_entry(
    inputs: Pointer,
    position_bias: Pointer,
    weight: Pointer,
    inv_freq: Pointer,
    eps: Value,
    rope_scale: Value,
    slot_mapping: Pointer,
    query_start_loc: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    rows: Value,
    num_seqs: Value,
    PAGE: constexpr,
    RATIO: constexpr,
    DIM: constexpr,
    INPUT_DIM: constexpr,
    NEWEST: constexpr,
    PAIRS: constexpr,
    PLAIN_SIDE: constexpr,
    PAIR_SIDE: constexpr,
    TOKENS: constexpr,
    PDL: constexpr,
) -> None:
    """If the row ends a block, this makes its entry, in three parts: unrotated columns, pairs' firsts and seconds."""
    PLAIN: constexpr = DIM - 2 * PAIRS
    release_next(PDL)
    await_inputs(PDL)
    row = tl.program_id(0)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    length = tl.load(positions + row) + 1
    if (slot < 0) | (length % RATIO != 0):
        return

    table = tables + tl.load(table_starts + sequence_of(query_start_loc, rows, num_seqs, row))
    block = (inputs, position_bias, table, length - RATIO)
    column = tl.arange(0, PLAIN_SIDE)
    pair = tl.arange(0, PAIR_SIDE)
    plain = _pool(block, column, column < PLAIN, PAGE, RATIO, INPUT_DIM, NEWEST, TOKENS)
    a = _pool(block, PLAIN + 2 * pair, pair < PAIRS, PAGE, RATIO, INPUT_DIM, NEWEST, TOKENS)
    b = _pool(block, PLAIN + 2 * pair + 1, pair < PAIRS, PAGE, RATIO, INPUT_DIM, NEWEST, TOKENS)

    gain = tl.rsqrt((tl.sum(plain * plain, 0) + tl.sum(a * a + b * b, 0)) / DIM + eps)
    plain *= gain * tl.load(weight + column, column < PLAIN, 0.0)
    a *= gain * tl.load(weight + PLAIN + 2 * pair, pair < PAIRS, 0.0)
    b *= gain * tl.load(weight + PLAIN + 2 * pair + 1, pair < PAIRS, 0.0)
    angles = (length - RATIO).to(tl.float32) * tl.load(inv_freq + pair, pair < PAIRS, 0.0)
    cos = tl.cos(angles) * rope_scale
    sin = tl.sin(angles) * rope_scale

    tl.debug_barrier()  # the entry overwrites values that other threads have read
    entry = inputs + slot * INPUT_DIM + NEWEST
    tl.store(entry + column, downcast(plain, inputs), column < PLAIN)
    tl.store(entry + PLAIN + pair, downcast(a * cos - b * sin, inputs), pair < PAIRS)
    tl.store(entry + PLAIN + PAIRS + pair, downcast(b * cos + a * sin, inputs), pair < PAIRS)


@triton.jit(do_not_specialize=_STEP_ARGUMENTS)
def _store_slice(
    inputs: Pointer,
    slices: Pointer,
    slot_mapping: Pointer,
    query_start_loc: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    tables: Pointer,
    rows: Value,
    num_seqs: Value,
    PAGE: constexpr,
    RATIO: constexpr,
    DIM: constexpr,
    INPUT_DIM: constexpr,
    NEWEST: constexpr,
    SLICE: constexpr,
    SIDE: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    row = tl.program_id(0)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    position = tl.load(positions + row)
    table = tables + tl.load(table_starts + sequence_of(query_start_loc, rows, num_seqs, row))
    has_entry = position >= RATIO
    block_end = tl.maximum(position // RATIO * RATIO - 1, 0)
    entry = inputs + slot_of(table, block_end, has_entry, PAGE) * INPUT_DIM + NEWEST
    within = tl.arange(0, SIDE)
    column = position % RATIO * SLICE + within
    values = tl.load(entry + column, has_entry & (column < DIM), 0.0).to(tl.float32)
    tl.store(slices + slot * SLICE + within, downcast(values, slices), (within < SLICE) & (slot >= 0))
