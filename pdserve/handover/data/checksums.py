"""Checksums of the KV cache as it crosses: of its bytes on the wire, in plan order, hashed where they lie in a pool."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np
import torch
import xxhash

from pdserve.handover.data.commands import TransferResult, VerifyChecksums
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.data.wire import kernels_for
from pdserve.handover.protocol.messages import TransferTerms
from pdserve.handover.protocol.rank_paths import RankPath, rank_paths
from pdserve.kernels.transfer import ChecksumSpans, Int64Array
from pdserve.state.layout import Extent, StateLayout, pages_for
from pdserve.state.pool import StatePool

SAMPLED_LAYER_STRIDE = 8
"""`--verify-transfer sample` covers every eighth layer of a rank path, counting back from the last."""


class Checksum(ABC):
    """The running checksum of one range of tokens on one rank path. Its bytes must be added in plan order."""

    def __init__(self, pool: StatePool, num_layers: int, verify: str) -> None:
        self._pool = pool
        self._covered_layers = {
            "full": range(num_layers),
            "sample": range(num_layers - 1, -1, -SAMPLED_LAYER_STRIDE),
            "off": range(0),
        }[verify]

    @staticmethod
    def create(pool: StatePool, num_layers: int, terms: TransferTerms) -> "Checksum":
        """An empty checksum of the kind that a session has agreed on, for a path with this many layers."""
        kind = _SumChecksum if terms.checksum == "sum" else _Xxh3Checksum
        return kind(pool, num_layers, terms.verify)

    def add(self, layers: range, offsets: Int64Array, lengths: Int64Array) -> None:
        """Add the pieces of these layers, given by their places in the pool. They must lie alike in each layer."""
        per_layer = len(lengths) // len(layers)
        self.add_repeated(layers, offsets[::per_layer], offsets[:per_layer], lengths[:per_layer])

    def add_repeated(self, layers: range, layer_starts: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        """Add the pieces of the first of these layers, and the same pieces of the others.

        The layers are as far apart in the pool as `layer_starts` are.
        """
        covered = [layer for layer in layers if layer in self._covered_layers]
        if covered:
            shifts = layer_starts[[layer - layers.start for layer in covered]] - layer_starts[0]
            self._add(covered, shifts, offsets, lengths)

    @abstractmethod
    def _add(self, layers: list[int], shifts: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        """For each layer, add the pieces at `offsets` plus that layer's shift."""

    @property
    @abstractmethod
    def value(self) -> int:
        """The checksum so far. On a device, reading it waits for the kernels."""


class _Xxh3Checksum(Checksum):
    """For two pools in host memory."""

    def __init__(self, pool: StatePool, num_layers: int, verify: str) -> None:
        super().__init__(pool, num_layers, verify)
        self._hash = xxhash.xxh3_64()

    def _add(self, layers: list[int], shifts: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        memory = self._pool.bytes.numpy().data
        for shift in shifts.tolist():
            starts = shift + offsets
            for start, stop in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
                self._hash.update(memory[start:stop])

    @property
    def value(self) -> int:
        return self._hash.intdigest()


class _SumChecksum(Checksum):
    """For when either pool is on a device: a sum that depends on each word's position, and is taken in parallel."""

    def __init__(self, pool: StatePool, num_layers: int, verify: str) -> None:
        super().__init__(pool, num_layers, verify)
        self._kernels = kernels_for(pool)
        self._bytes_added: Counter[int] = Counter()  # by layer
        self._total: torch.Tensor | None = None  # made by the thread that adds, and so on its stream

    def _add(self, layers: list[int], shifts: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        if self._total is None:
            self._total = self._pool.bytes.new_zeros(1, dtype=torch.int64)
        spans = ChecksumSpans(np.array(layers), shifts, offsets, lengths, self._bytes_added[layers[0]])
        self._kernels.checksum(self._pool.bytes, spans, self._total)
        self._bytes_added.update(dict.fromkeys(layers, int(lengths.sum())))

    @property
    def value(self) -> int:
        return 0 if self._total is None else int(self._total.item()) % 2**64


def verify_ranges(pool: StatePool, peer: StateLayout, terms: TransferTerms, command: VerifyChecksums) -> TransferResult:
    """Compare the checksums of the ranges that were sent to this rank with what is in its pool."""
    granted = {extent.cache_group: extent for extent in command.granted}
    paths = rank_paths(peer, pool.layout)
    nbytes = 0
    expected: list[tuple[Checksum, int]] = []
    for landed in command.ranges:
        if landed.receiver != pool.rank:
            continue
        path = paths[landed.path_key]
        shard = pool.shards[path.component]
        spec = pool.layout.components[path.component].state
        wire_dtype = terms.wire_dtype_of(spec)
        num_rows = len(path.layers) * (landed.stop - landed.start) * len(path.heads) * shard.sides
        nbytes += num_rows * (shard.row_bytes if wire_dtype is None else shard.wire_row_bytes(wire_dtype))
        if terms.verify != "off":
            wanted = granted[spec.cache_group].cut(landed.start, landed.stop, shard.page_size)
            expected.append((_checksum_in_pool(pool, peer, terms, path, wanted), landed.checksum))
    # The values are read last, so that a device has all its launches before anything waits for it.
    return TransferResult(all(checksum.value == value for checksum, value in expected), nbytes)


def _checksum_in_pool(
    pool: StatePool, peer: StateLayout, terms: TransferTerms, path: RankPath, wanted: Extent
) -> Checksum:
    """The checksum of what a path has written to these pages. A device takes it in one launch."""
    # Plan order needs the sender's page size, but not its page numbers, so any will do.
    sender_page_size = peer.tokens_per_page(wanted.cache_group)
    any_pages = list(range(wanted.start // sender_page_size, pages_for(wanted.stop, sender_page_size)))
    sent = Extent(wanted.cache_group, wanted.start, wanted.stop, any_pages)
    plan = TransferPlan(path, peer, pool.layout, sent, wanted)

    layers = range(len(path.layers))
    wire_dtype = terms.wire_dtype_of(pool.layout.components[path.component].state)
    if wire_dtype is None:
        first_layer = plan.pieces(layers[:1])
    else:
        first_layer = plan.packed_pieces(0, layers[:1], range(plan.rows_per_layer), wire_dtype)
    checksum = Checksum.create(pool, len(layers), terms)
    checksum.add_repeated(layers, plan.destination_offsets(layers), first_layer.destination, first_layer.length)
    return checksum
