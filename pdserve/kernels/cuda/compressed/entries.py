"""How kernels read a compressor's entries, which `kernels/compressed.py` describes."""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.compressed import Entries
from pdserve.kernels.cuda.common import Pointer, Value, downcast, from_cache
from pdserve.kernels.cuda.target import GpuTarget, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

BATCH_COLUMNS = [
    "query_start_loc",
    "seq_lens",
    "positions",
    "page_table_starts",
    "page_table",
    "window_page_table_starts",
    "window_page_table",
]
STEP_ARGUMENTS = [*BATCH_COLUMNS, "rows", "num_seqs"]
"""The arguments that change from step to step, and so must not be specialized on."""


def step_arguments(batch: ForwardBatch) -> dict[str, Any]:
    columns = batch._asdict()
    return {name: columns[name] for name in BATCH_COLUMNS} | {
        "rows": len(batch.positions),
        "num_seqs": len(batch.seq_lens),
    }


def entry_arguments(target: GpuTarget, entries: Entries | None) -> dict[str, Any]:
    """What `load_newest` and `load_older` need. Without entries, the pointers are None."""
    if entries is None:
        return {"inputs": None, "slices": None, "RATIO": 1, "INPUT_DIM": 0, "NEWEST": 0, "SLICE": 0, "RUN": 1}
    compressor, inputs, slices = entries
    page_size, slice_dim = slices.shape[3:]
    unbroken = math.gcd(page_size, compressor.ratio) * slice_dim
    return {
        "inputs": inputs,
        "slices": target.cache_view(slices),
        "RATIO": compressor.ratio,
        "INPUT_DIM": inputs.shape[4],
        "NEWEST": entries.newest_start,
        "SLICE": slice_dim,
        "RUN": math.gcd(unbroken, next_power_of_2(compressor.dim, 16)),  # columns that never cross a page's edge
    }


@triton.jit
def slot_of(table: Pointer, token: Value, present: Value, PAGE: constexpr) -> Value:
    """Where a sequence's token is in a cache: page * page size + offset."""
    return tl.load(table + token // PAGE, present, 0).to(tl.int64) * PAGE + token % PAGE


@triton.jit
def load_newest(
    finished: Pointer, present: Value, operands: Pointer, DIM: constexpr, SIDE: constexpr, KEYS: constexpr
) -> Value:
    """A tile of keys in the type of `operands`, whose first is the entry at `finished`. The others are zeros."""
    key = tl.arange(0, KEYS)[:, None]
    column = tl.arange(0, SIDE)[None, :]
    stored = tl.load(finished + key * 0 + column, present & (key == 0) & (column < DIM), 0.0)
    return downcast(stored.to(tl.float32), operands)


@triton.jit
def load_older(
    slices: Pointer,
    table: Pointer,
    index: Value,
    present: Value,
    PAGE: constexpr,
    RATIO: constexpr,
    SLICE: constexpr,
    RUN: constexpr,
    DIM: constexpr,
    SIDE: constexpr,
) -> Value:
    """A tile of these entries from their slices. It reads in runs of columns, and looks up a page for each run."""
    RUNS_PER_PAGE: constexpr = PAGE * SLICE // RUN
    first_run = (index + 1) * (RATIO * SLICE // RUN)
    if RUN == SIDE:
        column = tl.arange(0, SIDE)[None, :]
        start = slot_of(table, first_run, present, RUNS_PER_PAGE) * RUN
        stored = tl.load(slices + start[:, None] + column, present[:, None] & (column < DIM), 0.0)
    else:
        run = tl.arange(0, SIDE // RUN)[None, :]
        within = tl.arange(0, RUN)[None, None, :]
        wanted = present[:, None] & (run * RUN < DIM)
        starts = slot_of(table, first_run[:, None] + run, wanted, RUNS_PER_PAGE) * RUN
        inside = wanted[:, :, None] & (run[:, :, None] * RUN + within < DIM)
        stored = tl.reshape(tl.load(slices + starts[:, :, None] + within, inside, 0.0), (index.shape[0], SIDE))
    return from_cache(stored)
