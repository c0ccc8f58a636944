"""The indexer over compressed entries. It scores them, and MLA's indexer keeps the top k."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.compressed import Entries
from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, release_next
from pdserve.kernels.cuda.compressed.entries import (
    STEP_ARGUMENTS,
    entry_arguments,
    load_newest,
    load_older,
    slot_of,
    step_arguments,
)
from pdserve.kernels.cuda.float_keys import MASKED_KEY, to_sort_key
from pdserve.kernels.cuda.mla.indexer import Slab, index_scores, keep_best, sequence_of
from pdserve.kernels.cuda.target import GpuTarget, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch


def select_entries(
    target: GpuTarget,
    queries: Tensor,
    weights: Tensor,
    entries: Entries,
    batch: ForwardBatch,
    top_k: int,
    max_entries: int,
) -> Tensor:
    """`CompressedKernels.select_entries`, for `queries` of shape (row, head, dimension) that have had their RoPE."""
    _, heads, dim = queries.shape

    def score(slab: Slab) -> None:
        _score_entries[slab.grid](
            *(queries, weights, slab.sort_keys, slab.counts, slab.first, slab.sort_keys.shape[1]),
            **step_arguments(batch),
            **entry_arguments(target, entries),
            HEADS=heads,
            HEAD_SIDE=next_power_of_2(heads, 16),
            DIM=dim,
            SIDE=next_power_of_2(dim, 16),
            TOP_K=top_k,
            PAGE=entries.slices.shape[3],
            KEYS=slab.keys,
            num_stages=slab.stages,
            **target.pdl_options,
        )

    return keep_best(target, queries, top_k, max_entries, score)


@triton.jit(do_not_specialize=[*STEP_ARGUMENTS, "first"])
def _score_entries(
    queries: Pointer,
    weights: Pointer,
    sort_keys: Pointer,
    counts: Pointer,
    first: Value,
    max_keys: Value,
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
    TOP_K: constexpr,
    PAGE: constexpr,
    KEYS: constexpr,
    PDL: constexpr,
) -> None:
    """Counts a row's entries and, unless it keeps them all, scores them. The rest of the last tile is masked."""
    release_next(PDL)
    await_inputs(PDL)
    row = first + tl.program_id(0)
    sequence = sequence_of(query_start_loc, rows, num_seqs, row)
    count = tl.minimum(tl.minimum(tl.load(positions + row) + 1, tl.load(seq_lens + sequence)) // RATIO, max_keys)
    tl.store(counts + tl.program_id(0), count, tl.program_id(1) == 0)
    keys_per_program = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * keys_per_program
    if (count <= TOP_K) | (begin >= count):
        return

    head = tl.arange(0, HEAD_SIDE)[None, :]
    column = tl.arange(0, SIDE)[:, None]
    vector = row.to(tl.int64) * HEADS + head
    q = tl.load(queries + vector * DIM + column, (head < HEADS) & (column < DIM), 0.0)
    weight = tl.load(weights + vector, head < HEADS, 0.0).to(tl.float32)

    window_table = window_page_table + tl.load(window_page_table_starts + sequence)
    finished = inputs + slot_of(window_table, count * RATIO - 1, count > 0, PAGE) * INPUT_DIM + NEWEST
    newest = index_scores(load_newest(finished, count > 0, queries, DIM, SIDE, 16), q, weight)
    newest_score = tl.sum(tl.where(tl.arange(0, 16) == 0, newest, 0.0), 0)

    table = page_table + tl.load(page_table_starts + sequence)
    for start in range(begin, tl.minimum(begin + keys_per_program, count), KEYS):
        key = start + tl.arange(0, KEYS)
        older = load_older(slices, table, key, key < count - 1, PAGE, RATIO, SLICE, RUN, DIM, SIDE)
        scores = tl.where(key == count - 1, newest_score, index_scores(older, q, weight))
        tl.store(sort_keys + tl.program_id(0) * max_keys + key, tl.where(key < count, to_sort_key(scores), MASKED_KEY))
