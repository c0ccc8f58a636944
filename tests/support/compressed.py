"""Batches and caches for the tests of compressed attention's kernels."""

from itertools import accumulate

import torch

from pdserve.kernels.compressed import Compressor, Entries
from pdserve.kernels.forward_batch import COLUMNS, ForwardBatch
from pdserve.kernels.hyper import HyperConnection
from pdserve.kernels.weights import Norm

FP8 = torch.float8_e4m3fn
MISSING_PAGE = 2**30  # a kernel that read from it would crash


class Paging:
    """Shuffled page tables for sequences of these lengths, different for the window and for full attention."""

    def __init__(self, lengths, page_size):
        self.page_size = page_size
        counts = [-(-length // page_size) for length in lengths]
        self.num_pages = sum(counts) + 1
        self.tables = {prefix: torch.randperm(self.num_pages).split([*counts, 1]) for prefix in ("", "window_")}

    def cache(self, width, dtype):
        return torch.randn(self.num_pages, 1, 1, self.page_size, width).to(dtype)

    def entries(self, ratio, overlaps, dim, pairs, dtype, spare_columns=0):
        """A random compressor, with caches that are full of random numbers."""
        gates = 2 * dim if overlaps else dim
        compressor = Compressor(torch.randn(ratio, gates), Norm(torch.randn(dim), 1e-3), torch.rand(pairs), 1.25)
        inputs = self.cache(2 * gates, torch.bfloat16 if dtype is FP8 else dtype)
        return Entries(compressor, inputs, self.cache(-(-dim // ratio) + spare_columns, dtype))

    def batch(self, spans, padding=0):
        """For each of the first sequences, its tokens from a start to a stop. `padding` is as for a CUDA graph."""
        positions = [position for span in spans for position in range(*span)]
        columns = {
            "input_ids": [0] * (len(positions) + padding),
            "positions": positions + [0] * padding,
            "query_start_loc": list(accumulate([stop - start for start, stop in spans] + [1] * padding, initial=0)),
            "seq_lens": [stop for _, stop in spans] + [0] * padding,
        }
        size = self.page_size
        for prefix, tables in self.tables.items():
            slots, starts, pages = [], [], []
            for (start, stop), table in zip(spans, tables, strict=False):
                slots += [int(table[token // size]) * size + token % size for token in range(start, stop)]
                starts.append(len(pages))
                pages += [*table[: -(-stop // size)].tolist(), MISSING_PAGE]
            columns[f"{prefix}slot_mapping"] = slots + [-1] * padding
            columns[f"{prefix}page_table_starts"] = starts + [len(pages) - 1] * padding
            columns[f"{prefix}page_table"] = pages
        return ForwardBatch(**{name: torch.tensor(columns.get(name, []), dtype=torch.int32) for name in COLUMNS})


def copy_of(entries):
    return entries._replace(inputs=entries.inputs.clone(), slices=entries.slices.clone())


def whole_numbers(entries):
    """With whole queries too, scores are exact in any order, and many of them tie."""
    inputs, slices = (cache.float().round().to(cache.dtype) for cache in entries[1:])
    return entries._replace(inputs=inputs, slices=slices)


def rotation(rows, pairs):
    angles = 7 * torch.rand(rows, pairs)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def selection(positions, ratio, top_k):
    """For each row, random entries of those that it sees in rising order, and then -1s."""
    out = torch.full((len(positions), top_k), -1.0)
    for row, position in enumerate(positions.tolist()):
        chosen = torch.randperm((position + 1) // ratio)[:top_k].sort().values
        out[row, : len(chosen)] = chosen
    return out


def connection(streams, hidden, is_head=False, iterations=20):
    """Its epsilons are large enough to show."""
    gates = streams if is_head else streams * (2 + streams)
    weight = torch.randn(gates, streams * hidden) / (streams * hidden) ** 0.5
    return HyperConnection(streams, weight, torch.randn(gates), torch.randn(gates), 0.1, 0.01, iterations)
