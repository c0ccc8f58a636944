"""Runs decode steps as CUDA graphs. One is captured for each of some batch sizes, and a batch is padded to the next.

Steps that verify drafts have graphs of their own, for some numbers of rows. Kernels read on the device which rows are
whose, so one graph serves every mix of draft lengths. Its spare rows go to padding sequences, and the rest have none.

On other devices the same buffers and padding feed a plain call, which is how they are tested.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.copies import pinned
from pdserve.kernels.forward_batch import COLUMNS, Axis, ForwardBatch, HostBatch, column_lengths, empty_host_batch
from pdserve.kernels.interface import BatchLimits, ForwardFn, Kernels
from pdserve.runner.input_packing import aligned_offsets

CAPTURING_DEVICES = ("cuda",)

# Page tables are not padded, since a padding sequence has no pages. All other columns are.
PAGE_TABLES = [name for name, column in COLUMNS.items() if column.axis is Axis.PAGE]
PADDED_COLUMNS = [name for name in COLUMNS if name not in PAGE_TABLES]


# The rows of the graphs that verify drafts. They lie closer once rows cost time. Larger steps run without a graph.
VERIFICATION_ROWS = (
    2,
    4,
    8,
    12,
    16,
    24,
    32,
    48,
    64,
    96,
    *range(128, 256, 32),
    *range(256, 512, 64),
    512,
    640,
    768,
    1024,
)


class GraphSize(NamedTuple):
    """What a graph's batch is padded to. Kernels take a batch with more rows than sequences to have drafts."""

    rows: int
    seqs: int


def capture_sizes(max_seqs: int) -> list[int]:
    """The batch sizes that get a graph, in ascending order."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_seqs, 64)]
    return [*(size for size in sizes if size < max_seqs), max_seqs]


def verification_sizes(max_seqs: int, max_draft_tokens: int) -> list[GraphSize]:
    """The sizes of the graphs that verify drafts, in ascending order. Each has room for a padding sequence."""
    if not max_draft_tokens:
        return []
    max_rows = min(max_seqs + max_draft_tokens, VERIFICATION_ROWS[-1])
    all_rows = [*(rows for rows in VERIFICATION_ROWS if rows < max_rows), max_rows]
    return [GraphSize(rows, min(rows - 1, max_seqs + 1)) for rows in all_rows]


class CudaGraphRunner:
    """The graphs of a model's decode steps, and the static buffers that they read their inputs from."""

    def __init__(
        self, kernels: Kernels, forward: ForwardFn, limits: BatchLimits, vocab_size: int, *, is_drafter: bool = False
    ) -> None:
        """A drafter's batches have the same sizes as the target's, but at most one row of logits for each sequence."""
        self._kernels = kernels
        self._is_drafter = is_drafter
        self._forward = forward
        self._max_seq_len = limits.max_seq_len
        self._decode_sizes = [GraphSize(size, size) for size in capture_sizes(limits.max_seqs)]
        self._verification_sizes = verification_sizes(limits.max_seqs, limits.max_draft_tokens)
        sizes = sorted(self._decode_sizes + self._verification_sizes)
        largest = GraphSize(max(size.rows for size in sizes), max(size.seqs for size in sizes))
        max_logits = limits.max_seqs if is_drafter else largest.rows
        device = kernels.device

        # All graphs read one buffer, in which each column has a fixed offset. The page tables come last, so that one
        # copy takes the padded columns and the used part of the first table. Only sliding windows need a second.
        self._lengths = {size: _padded_lengths(size, limits.max_pages, max_logits) for size in sizes}
        capacities = _padded_lengths(largest, limits.max_pages, max_logits)
        names = PADDED_COLUMNS + PAGE_TABLES
        *offsets, total = aligned_offsets(capacities[name] for name in names)
        self._offsets = dict(zip(names, offsets, strict=True))
        self._inputs = torch.zeros(total, dtype=torch.int32, device=device)
        self._logits = torch.empty(max_logits, vocab_size, device=device)
        self._batches = {size: self._static_batch(size) for size in sizes}

        # The padded columns of a batch that is all padding. Each step starts from a copy.
        self._padding = np.zeros(self._offsets[PAGE_TABLES[0]], np.int32)
        for name in PADDED_COLUMNS:
            padding = COLUMNS[name].padding
            entries = self._padding[self._offsets[name] :][: capacities[name]]
            entries[:] = np.arange(len(entries)) if padding == "index" else padding

        # The largest graph is captured first, so that the others can reuse its memory.
        memory_pool = torch.cuda.graph_pool_handle() if device.type in CAPTURING_DEVICES else None
        self._replays = {size: self._capture(size, memory_pool) for size in reversed(sizes)}

    def fits(self, columns: HostBatch) -> bool:
        """Whether there is a graph for a batch in which each sequence has one token and any drafts."""
        sizes = self._sizes_for(columns)
        return bool(sizes) and 0 < len(columns.input_ids) <= sizes[-1].rows

    def load(self, columns: HostBatch) -> ForwardBatch:
        """Pads a batch that `fits`, and copies it into the static buffers."""
        sizes = self._sizes_for(columns)
        index = bisect_left(sizes, len(columns.input_ids), key=lambda size: size.rows)
        return self._load(columns, sizes[index])

    def replay(self, batch: ForwardBatch) -> Tensor:
        """Runs the graph for a batch that `load` returned. The logits that it wants are the first rows."""
        self._replays[GraphSize(len(batch.input_ids), len(batch.seq_lens))]()
        return self._logits

    def _sizes_for(self, columns: HostBatch) -> list[GraphSize]:
        return self._verification_sizes if len(columns.input_ids) > len(columns.seq_lens) else self._decode_sizes

    def _load(self, columns: HostBatch, size: GraphSize) -> ForwardBatch:
        given = columns._asdict()
        on_host = {name: np.asarray(given[name], np.int32) for name in PAGE_TABLES}
        first_table, *other_tables = PAGE_TABLES
        packed = np.concatenate([self._padding, on_host[first_table]])
        for name in PADDED_COLUMNS:
            on_host[name] = packed[self._offsets[name] :][: self._lengths[size][name]]
            on_host[name][: len(given[name])] = given[name]

        # The padding sequences' rows follow the drafts. The last of them takes any rows that are left over.
        starts = on_host["query_start_loc"]
        padding_starts = starts[len(columns.query_start_loc) :]
        num_drafts = len(columns.input_ids) - len(columns.seq_lens)
        padding_starts[:] = np.minimum(padding_starts + num_drafts, size.rows)
        starts[-1] = size.rows

        self._copy_to_device(packed, 0)
        for name in other_tables:
            self._copy_to_device(on_host[name], self._offsets[name])
        host_batch = ForwardBatch(*(torch.from_numpy(on_host[name]) for name in COLUMNS))
        self._kernels.plan(host_batch, self._max_seq_len, graph=True, is_drafter=self._is_drafter)
        return self._batches[size]

    def _static_batch(self, size: GraphSize) -> ForwardBatch:
        lengths = self._lengths[size]
        return ForwardBatch(*(self._inputs[self._offsets[name] :][: lengths[name]] for name in COLUMNS))

    def _copy_to_device(self, entries: NDArray[np.int32], offset: int) -> None:
        if len(entries):
            source = pinned(torch.from_numpy(entries), self._inputs.device)
            self._inputs[offset : offset + len(entries)].copy_(source, non_blocking=True)

    def _run(self, size: GraphSize) -> None:
        batch = self._batches[size]
        self._logits[: len(batch.logits_indices)] = self._forward(batch, None)

    def _capture(self, size: GraphSize, memory_pool: Any) -> Callable[[], None]:
        """Records the step of this size on a batch that is all padding, and returns what replays it."""
        if memory_pool is None:
            return partial(self._run, size)
        self._load(empty_host_batch(), size)
        self._run(size)  # compiles its kernels
        self._load(empty_host_batch(), size)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
            self._run(size)
        return graph.replay


def _padded_lengths(size: GraphSize, num_pages: int, max_logits: int) -> dict[str, int]:
    """The length of each column in a graph's batch."""
    lengths = column_lengths(tokens=size.rows, seqs=size.seqs, pages=num_pages, logits=min(size.rows, max_logits))
    return dict(zip(COLUMNS, lengths, strict=True))
