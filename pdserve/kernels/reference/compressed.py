"""The reference kernels of compressed attention."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.compressed import CompressedKernels, Compressor, Entries, WindowAttention
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.kernels.overflow import downcast, guarded_queries
from pdserve.kernels.reference.moe import stable_topk, unstack_weight
from pdserve.kernels.weights import PackedWeight

MAX_GATHERED = 1 << 24  # numbers that are held at once, of the keys or the scores of some rows


class ReferenceCompressed(CompressedKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def compress(self, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
        compressor, inputs, slices = entries
        ratio = compressor.ratio
        slice_dim = slices.shape[4]
        _write(inputs, batch.window_slot_mapping, x)
        for sequence, rows in _sequences(batch):
            positions = batch.positions[rows].long()
            ends_block = positions % ratio == ratio - 1
            finished = self._pool(inputs, batch, sequence, positions[ends_block] // ratio, compressor)
            _write(inputs, batch.window_slot_mapping[rows[ends_block]], finished, entries.newest_start)

            earlier = _newest_entries(entries, batch, sequence, positions - 1)
            padded = functional.pad(earlier, (0, ratio * slice_dim - compressor.dim)).unflatten(1, (ratio, slice_dim))
            _write(slices, batch.slot_mapping[rows], padded[rows - rows[0], positions % ratio])

    def select_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, batch: ForwardBatch, cos_sin: Tensor, top_k: int
    ) -> Tensor:
        heads = _rotate(q.unflatten(1, (weights.shape[1], -1)), cos_sin)
        out = q.new_full((len(q), top_k), -1)
        for sequence, all_rows in _sequences(batch):
            older = _older_entries(entries, batch, sequence)
            indices = torch.arange(len(older), device=q.device)
            for rows in all_rows.split(max(1, MAX_GATHERED // (heads.shape[1] * len(older)))):
                positions = batch.positions[rows]
                counts = (positions[:, None] + 1) // entries.compressor.ratio
                newest = _newest_entries(entries, batch, sequence, positions)
                is_newest = (indices == counts - 1)[:, None]
                products = torch.where(is_newest, heads[rows] @ newest[:, :, None], heads[rows] @ older.T)
                scores = (weights[rows, :, None] * products.relu()).sum(1)
                chosen = stable_topk(scores.masked_fill(indices >= counts, -torch.inf), top_k)
                out[rows, : chosen.shape[1]] = chosen.masked_fill(chosen >= counts, -1).float()
        return out

    def attention(
        self,
        q: Tensor,
        window_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor,
        settings: WindowAttention,
        entries: Entries | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        heads = q.unflatten(1, (len(settings.sinks), -1))
        heads = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + settings.q_eps)
        queries = guarded_queries(_rotate(heads, cos_sin), window_cache.dtype)
        means = torch.empty_like(queries)
        for rows, keys, visible in _keys_of_rows(window_cache, batch, settings.window, entries, topk_indices):
            keys = keys.where(visible[:, :, None], 0)  # a poisoned key is a value too
            scores = (queries[rows] @ keys.mT * settings.scale).masked_fill(~visible[:, None], -torch.inf)
            sinks = settings.sinks[:, None].expand(len(rows), -1, 1)
            means[rows] = torch.cat([scores, sinks], dim=2).softmax(2)[:, :, :-1] @ keys
        return _rotate_back(means, cos_sin).flatten(1)

    def grouped_linear(self, x: Tensor, stack: PackedWeight) -> Tensor:
        parts = enumerate(x.split(stack.in_features, dim=1))
        return torch.cat([self._kernels.linear(part, unstack_weight(stack, group)) for group, part in parts], dim=1)

    def _pool(
        self, input_cache: Tensor, batch: ForwardBatch, sequence: int, indices: Tensor, compressor: Compressor
    ) -> Tensor:
        """These entries of a sequence, from the inputs in the cache."""
        ratio = compressor.ratio
        dim = compressor.dim
        tokens = indices[:, None] * ratio + torch.arange(ratio, device=indices.device)

        def read(at: Tensor) -> tuple[Tensor, Tensor]:
            values, gates = _read(input_cache, batch.windowed, sequence, at).chunk(2, dim=2)
            return values, gates + compressor.position_bias

        values, gates = read(tokens)
        if compressor.overlaps:
            earlier_values, earlier_gates = read((tokens - ratio).clamp(min=0))
            earlier_gates = earlier_gates.masked_fill(tokens[:, :, None] < ratio, -torch.inf)
            earlier_values = earlier_values.masked_fill(tokens[:, :, None] < ratio, 0)
            values = torch.cat([earlier_values[:, :, :dim], values[:, :, dim:]], dim=1)
            gates = torch.cat([earlier_gates[:, :, :dim], gates[:, :, dim:]], dim=1)
        normed = self._kernels.norm((gates.softmax(1) * values).sum(1), compressor.norm)
        cos_sin = self._kernels.rope_cos_sin(tokens[:, 0], compressor.inv_freq, compressor.rope_scale)
        return _rotate(normed[:, None], cos_sin)[:, 0]


def _sequences(batch: ForwardBatch) -> Iterator[tuple[int, Tensor]]:
    """Each sequence's index, with its rows."""
    for sequence, (start, stop) in enumerate(pairwise(batch.query_start_loc.tolist())):
        yield sequence, torch.arange(start, stop, device=batch.positions.device)


def _write(cache: Tensor, slots: Tensor, rows: Tensor, start: int = 0) -> None:
    page_size = cache.shape[3]
    cache[slots // page_size, 0, 0, slots % page_size, start : start + rows.shape[1]] = downcast(rows, cache.dtype)


def _read(cache: Tensor, batch: ForwardBatch, sequence: int, tokens: Tensor) -> Tensor:
    """What these tokens of a sequence have stored, in float32."""
    page_size = cache.shape[3]
    pages = batch.page_table[batch.page_table_starts[sequence] + tokens // page_size]
    return cache[pages, 0, 0, tokens % page_size].float()


def _newest_entries(entries: Entries, batch: ForwardBatch, sequence: int, positions: Tensor) -> Tensor:
    """The newest entry that a row at each of these positions sees, or zeros if it sees none."""
    ratio = entries.compressor.ratio
    block_ends = (positions + 1) // ratio * ratio - 1
    stored = _read(entries.inputs, batch.windowed, sequence, block_ends.clamp(min=0))
    return stored.narrow(1, entries.newest_start, entries.compressor.dim).where(block_ends[:, None] >= 0, 0)


def _older_entries(entries: Entries, batch: ForwardBatch, sequence: int) -> Tensor:
    """The sequence's entries from the slices, and then zeros in the place of its last row's newest."""
    ratio = entries.compressor.ratio
    count = max(0, int(batch.seq_lens[sequence]) // ratio - 1)
    tokens = torch.arange(ratio, (count + 1) * ratio, device=entries.slices.device).view(count, ratio)
    stored = _read(entries.slices, batch, sequence, tokens).flatten(1)[:, : entries.compressor.dim]
    return functional.pad(stored, (0, 0, 0, 1))


def _keys_of_rows(
    window_cache: Tensor, batch: ForwardBatch, window: int, entries: Entries | None, topk_indices: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields a few rows at a time, with keys of shape (row, key, dimension) and a mask of those that count."""
    device = window_cache.device
    for sequence, all_rows in _sequences(batch):
        older = window_cache.new_empty(0) if entries is None else _older_entries(entries, batch, sequence)
        num_entries = len(older) if topk_indices is None else topk_indices.shape[1]
        for rows in all_rows.split(max(1, MAX_GATHERED // ((window + num_entries) * window_cache.shape[4]))):
            positions = batch.positions[rows]
            tokens = positions[:, None] - torch.arange(window, device=device)
            keys = _read(window_cache, batch.windowed, sequence, tokens.clamp(min=0))
            visible = tokens >= 0
            if entries is not None:
                counts = (positions[:, None] + 1) // entries.compressor.ratio
                every = torch.arange(num_entries, device=device).expand(len(rows), -1)
                chosen = every if topk_indices is None else topk_indices[rows].long()
                newest = _newest_entries(entries, batch, sequence, positions)
                compressed = torch.where((chosen == counts - 1)[:, :, None], newest[:, None], older[chosen])
                keys = torch.cat([keys, compressed], dim=1)
                visible = torch.cat([visible, (chosen >= 0) & (chosen < counts)], dim=1)
            yield rows, keys, visible


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    start = heads.shape[2] - cos_sin.shape[1]
    a = heads[:, :, start::2]
    b = heads[:, :, start + 1 :: 2]
    return torch.cat([heads[:, :, :start], a * cos - b * sin, b * cos + a * sin], dim=2)


def _rotate_back(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    start = heads.shape[2] - cos_sin.shape[1]
    a, b = heads[:, :, start:].chunk(2, dim=2)
    pairs = torch.stack([a * cos + b * sin, b * cos - a * sin], dim=3)
    return torch.cat([heads[:, :, :start], pairs.flatten(2)], dim=2)
