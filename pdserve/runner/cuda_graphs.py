"""Runs decode steps as CUDA graphs. One is captured for each of some batch sizes, and a batch is padded to the next.

On other devices the same buffers and padding feed a plain call, which is how they are tested.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.copies import pinned
from pdserve.kernels.forward_batch import COLUMNS, Axis, ForwardBatch, HostBatch, column_lengths, empty_host_batch
from pdserve.kernels.interface import BatchLimits, ForwardFn
from pdserve.layers.model import Model
from pdserve.runner.input_packing import aligned_offsets

CAPTURING_DEVICES = ("cuda",)

# Page tables are not padded, since a padding sequence has no pages. All other columns are.
PAGE_TABLES = [name for name, column in COLUMNS.items() if column.axis is Axis.PAGE]
PADDED_COLUMNS = [name for name in COLUMNS if name not in PAGE_TABLES]


def capture_sizes(max_seqs: int) -> list[int]:
    """The batch sizes that get a graph, in ascending order."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_seqs, 64)]
    return [*(size for size in sizes if size < max_seqs), max_seqs]


class CudaGraphRunner:
    """The graphs of a model's decode steps, and the static buffers that they read their inputs from."""

    def __init__(self, decoder: Model, forward: ForwardFn, limits: BatchLimits) -> None:
        self._kernels = decoder.kernels
        self._forward = forward
        self._max_seq_len = limits.max_seq_len
        self._sizes = capture_sizes(limits.max_seqs)
        device = decoder.kernels.device

        # All graphs read one buffer, in which each column has a fixed offset. The page tables come last, so that one
        # copy takes the padded columns and the used part of the first table. Only sliding windows need a second.
        self._lengths = {size: _decode_lengths(size, limits.max_pages) for size in self._sizes}
        capacities = self._lengths[limits.max_seqs]
        names = PADDED_COLUMNS + PAGE_TABLES
        *offsets, total = aligned_offsets(capacities[name] for name in names)
        self._offsets = dict(zip(names, offsets, strict=True))
        self._inputs = torch.zeros(total, dtype=torch.int32, device=device)
        self._logits = torch.empty(limits.max_seqs, decoder.vocab_size, device=device)
        self._batches = {size: self._static_batch(size) for size in self._sizes}

        # The padded columns of a batch that is all padding. Each step starts from a copy.
        self._padding = np.zeros(self._offsets[PAGE_TABLES[0]], np.int32)
        for name in PADDED_COLUMNS:
            padding = COLUMNS[name].padding
            entries = self._padding[self._offsets[name] :][: capacities[name]]
            entries[:] = np.arange(len(entries)) if padding == "index" else padding

        # The largest graph is captured first, so that the others can reuse its memory.
        memory_pool = torch.cuda.graph_pool_handle() if device.type in CAPTURING_DEVICES else None
        self._replays = {size: self._capture(size, memory_pool) for size in reversed(self._sizes)}

    def load(self, columns: HostBatch) -> ForwardBatch:
        """Pads a batch with one token for each sequence, and copies it into the static buffers."""
        size = self._sizes[bisect_left(self._sizes, len(columns.input_ids))]
        given = columns._asdict()
        on_host = {name: np.asarray(given[name], np.int32) for name in PAGE_TABLES}
        first_table, *other_tables = PAGE_TABLES
        packed = np.concatenate([self._padding, on_host[first_table]])
        for name in PADDED_COLUMNS:
            on_host[name] = packed[self._offsets[name] :][: self._lengths[size][name]]
            on_host[name][: len(given[name])] = given[name]

        self._copy_to_device(packed, 0)
        for name in other_tables:
            self._copy_to_device(on_host[name], self._offsets[name])
        host_batch = ForwardBatch(*(torch.from_numpy(on_host[name]) for name in COLUMNS))
        self._kernels.plan(host_batch, self._max_seq_len, graph=True)
        return self._batches[size]

    def replay(self, batch: ForwardBatch) -> Tensor:
        """Runs the graph for a batch that `load` returned. The logits of its own sequences are the first rows."""
        self._replays[len(batch.input_ids)]()
        return self._logits

    def _static_batch(self, size: int) -> ForwardBatch:
        lengths = self._lengths[size]
        return ForwardBatch(*(self._inputs[self._offsets[name] :][: lengths[name]] for name in COLUMNS))

    def _copy_to_device(self, entries: NDArray[np.int32], offset: int) -> None:
        if len(entries):
            source = pinned(torch.from_numpy(entries), self._inputs.device)
            self._inputs[offset : offset + len(entries)].copy_(source, non_blocking=True)

    def _run(self, size: int) -> None:
        self._logits[:size] = self._forward(self._batches[size], None)

    def _capture(self, size: int, memory_pool: Any) -> Callable[[], None]:
        """Records the step of this size on a batch that is all padding, and returns what replays it."""
        if memory_pool is None:
            return partial(self._run, size)
        all_padding = empty_host_batch()
        all_padding.input_ids.extend([0] * size)
        self.load(all_padding)
        self._run(size)  # compiles its kernels
        self.load(all_padding)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
            self._run(size)
        return graph.replay


def _decode_lengths(num_seqs: int, num_pages: int) -> dict[str, int]:
    """The length of each column in a decode step, where a sequence has one token and one row of logits."""
    lengths = column_lengths(tokens=num_seqs, seqs=num_seqs, pages=num_pages, logits=num_seqs)
    return dict(zip(COLUMNS, lengths, strict=True))
