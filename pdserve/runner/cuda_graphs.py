"""Decode steps as CUDA graphs, one for each of some batch sizes. A batch is padded to the next of those.

On other devices the same buffers and padding feed a plain call, which is how they are tested.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import pinned
from pdserve.kernels.interface import BatchLimits, ForwardBatch, ForwardFn
from pdserve.layers.decoder import Decoder

CAPTURING = ("cuda",)
TABLES = ("pages", "window_pages")
PADDING = {"slots": -1, "window_slots": -1, "states": -1, "snapshots": -1, "snapshot_rows": 1}  # and otherwise 0


def capture_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 64)]
    return [*(size for size in sizes if size < most), most]


class CudaGraphRunner:
    def __init__(self, decoder: Decoder, forward: ForwardFn, limits: BatchLimits) -> None:
        self._kernels, self._forward, self._longest = decoder.kernels, forward, limits.max_seq_len
        self._sizes, device = capture_sizes(limits.max_seqs), decoder.kernels.device
        # The tables come last, so that one copy takes all that is used, unless the model has windows.
        names = [*(name for name in ForwardBatch._fields if name not in TABLES), *TABLES]
        stride = limits.max_seqs // 4 * 4 + 4
        sizes = [limits.max_pages + -limits.max_pages % 4 if name in TABLES else stride for name in names]
        self._starts = dict(zip(names, accumulate(sizes, initial=0), strict=False))
        self._blank = np.concatenate([np.full(stride, PADDING.get(name, 0), np.int32) for name in names[:-2]])
        self._blank[self._starts["starts"] :][:stride] = range(stride)
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._batches = {
            size: ForwardBatch(
                *(
                    self._inputs[self._starts[name] :][: _length(name, size, limits.max_pages)]
                    for name in ForwardBatch._fields
                )
            )
            for size in self._sizes
        }
        self._logits = torch.empty(limits.max_seqs, decoder.vocab_size, device=device)
        memory = torch.cuda.graph_pool_handle() if device.type in CAPTURING else None
        self._replays = {size: self._capture(size, memory) for size in reversed(self._sizes)}

    def load(self, columns: list[list[int]]) -> ForwardBatch:
        """Put a batch of one token a sequence into the buffers."""
        given = dict(zip(ForwardBatch._fields, columns, strict=True))
        size = self._sizes[bisect_left(self._sizes, len(given["tokens"]))]
        numbers = np.concatenate([self._blank, np.array(given["pages"], np.int32)])
        host = {"window_pages": np.array(given.pop("window_pages"), np.int32)}
        for name, column in given.items():
            host[name] = numbers[self._starts[name] :][: _length(name, size, len(column))]
            if name != "pages":
                host[name][: len(column)] = column
        for start, part in ((0, numbers), (self._starts["window_pages"], host["window_pages"])):
            if len(part):
                source = pinned(torch.from_numpy(part), self._inputs.device)
                self._inputs[start : start + len(part)].copy_(source, non_blocking=True)
        self._kernels.plan(
            ForwardBatch(*(torch.from_numpy(host[name]) for name in ForwardBatch._fields)), self._longest, graph=True
        )
        return self._batches[size]

    def replay(self, batch: ForwardBatch) -> Tensor:
        self._replays[len(batch.input_ids)]()
        return self._logits

    def _step(self, size: int) -> None:
        self._logits[:size] = self._forward(self._batches[size], None)

    def _capture(self, size: int, memory: Any) -> Callable[[], None]:
        if memory is None:
            return partial(self._step, size)
        padding, graph = (
            [[0] * size if name == "tokens" else [] for name in ForwardBatch._fields],
            torch.cuda.CUDAGraph(),
        )
        self.load(padding)
        self._step(size)  # compiles its kernels
        self.load(padding)
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            self._step(size)
        return graph.replay


def _length(name: str, size: int, table: int) -> int:
    return table if name in TABLES else size + (name == "starts")
