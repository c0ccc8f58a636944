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

from pdserve.kernels.copies import staged
from pdserve.kernels.interface import Batch, Forward, Limits
from pdserve.layers.decoder import Decoder

CAPTURING = ("cuda",)
TABLES = ("pages", "window_pages")
PADDING = {"slots": -1, "window_slots": -1, "states": -1, "snapshots": -1, "snapshot_rows": 1}  # and otherwise 0


def buckets(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 64)]
    return [*(size for size in sizes if size < most), most]


class Graphs:
    def __init__(self, decoder: Decoder, forward: Forward, limits: Limits) -> None:
        self._kernels, self._forward, self._longest = decoder.kernels, forward, limits.length
        self._sizes, device = buckets(limits.sequences), decoder.kernels.device
        # The tables come last, so that one copy takes all that is used, unless the model has windows.
        names = [*(name for name in Batch._fields if name not in TABLES), *TABLES]
        stride = limits.sequences // 4 * 4 + 4
        sizes = [limits.pages + -limits.pages % 4 if name in TABLES else stride for name in names]
        self._starts = dict(zip(names, accumulate(sizes, initial=0), strict=False))
        self._blank = np.concatenate([np.full(stride, PADDING.get(name, 0), np.int32) for name in names[:-2]])
        self._blank[self._starts["starts"] :][:stride] = range(stride)
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._batches = {
            size: Batch(
                *(self._inputs[self._starts[name] :][: _length(name, size, limits.pages)] for name in Batch._fields)
            )
            for size in self._sizes
        }
        self._logits = torch.empty(limits.sequences, decoder.vocab, device=device)
        memory = torch.cuda.graph_pool_handle() if device.type in CAPTURING else None
        self._replays = {size: self._capture(size, memory) for size in reversed(self._sizes)}

    def load(self, columns: list[list[int]]) -> Batch:
        """Put a batch of one token a sequence into the buffers."""
        given = dict(zip(Batch._fields, columns, strict=True))
        size = self._sizes[bisect_left(self._sizes, len(given["tokens"]))]
        numbers = np.concatenate([self._blank, np.array(given["pages"], np.int32)])
        host = {"window_pages": np.array(given.pop("window_pages"), np.int32)}
        for name, column in given.items():
            host[name] = numbers[self._starts[name] :][: _length(name, size, len(column))]
            if name != "pages":
                host[name][: len(column)] = column
        for start, part in ((0, numbers), (self._starts["window_pages"], host["window_pages"])):
            if len(part):
                source = staged(torch.from_numpy(part), self._inputs.device)
                self._inputs[start : start + len(part)].copy_(source, non_blocking=True)
        self._kernels.plan(Batch(*(torch.from_numpy(host[name]) for name in Batch._fields)), self._longest, graph=True)
        return self._batches[size]

    def replay(self, batch: Batch) -> Tensor:
        self._replays[len(batch.tokens)]()
        return self._logits

    def _step(self, size: int) -> None:
        self._logits[:size] = self._forward(self._batches[size], None)

    def _capture(self, size: int, memory: Any) -> Callable[[], None]:
        if memory is None:
            return partial(self._step, size)
        padding, graph = [[0] * size if name == "tokens" else [] for name in Batch._fields], torch.cuda.CUDAGraph()
        self.load(padding)
        self._step(size)  # compiles its kernels
        self.load(padding)
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            self._step(size)
        return graph.replay


def _length(name: str, size: int, table: int) -> int:
    return table if name in TABLES else size + (name == "starts")
