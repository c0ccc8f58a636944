"""Checksums of state: of its bytes on the wire, in plan order, hashed where they lie."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np
import torch
import xxhash

from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.data.wire import kernels_for
from pdserve.handover.protocol.messages import TransferTerms
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.kernels.transfer import ChecksumSpans, Int64Array
from pdserve.runner.commands import TransferResult, VerifyChecksums
from pdserve.state.layout import Extent, StateLayout, pages_for
from pdserve.state.pool import StatePool

SAMPLED_LAYER_STRIDE = 8  # `sample` covers every eighth layer of a route, counting back from the last


class Checksum(ABC):
    def __init__(self, pool: StatePool, layers: int, verify: str) -> None:
        self._pool = pool
        self._covered = {
            "full": range(layers),
            "sample": range(layers - 1, -1, -SAMPLED_LAYER_STRIDE),
            "off": range(0),
        }[verify]

    @staticmethod
    def create(pool: StatePool, layers: int, terms: TransferTerms) -> "Checksum":
        return (_SumChecksum if terms.checksum == "sum" else _Xxh3Checksum)(pool, layers, terms.verify)

    def add(self, layers: range, offsets: Int64Array, lengths: Int64Array) -> None:
        """The pieces of these layers, which lie alike in each."""
        count = len(lengths) // len(layers)
        self.add_alike(layers, offsets[::count], offsets[:count], lengths[:count])

    def add_alike(self, layers: range, starts: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        """The pieces of the first of these layers, and those of the others, which are as far apart as `starts`."""
        if covered := [layer for layer in layers if layer in self._covered]:
            self._add(covered, starts[[layer - layers.start for layer in covered]] - starts[0], offsets, lengths)

    @abstractmethod
    def _add(self, layers: list[int], bases: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None: ...

    @property
    @abstractmethod
    def value(self) -> int:
        """It waits for the device."""


class _Xxh3Checksum(Checksum):
    def __init__(self, pool: StatePool, layers: int, verify: str) -> None:
        super().__init__(pool, layers, verify)
        self._hash = xxhash.xxh3_64()

    def _add(self, layers: list[int], bases: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        memory = self._pool.bytes.numpy().data
        for base in bases.tolist():
            for start, stop in zip((base + offsets).tolist(), (base + offsets + lengths).tolist(), strict=True):
                self._hash.update(memory[start:stop])

    @property
    def value(self) -> int:
        return self._hash.intdigest()


class _SumChecksum(Checksum):
    def __init__(self, pool: StatePool, layers: int, verify: str) -> None:
        super().__init__(pool, layers, verify)
        self._kernels, self._positions = kernels_for(pool), Counter[int]()
        self._total: torch.Tensor | None = None  # made by the thread that adds, so on its stream

    def _add(self, layers: list[int], bases: Int64Array, offsets: Int64Array, lengths: Int64Array) -> None:
        if self._total is None:
            self._total = self._pool.bytes.new_zeros(1, dtype=torch.int64)
        spans = ChecksumSpans(np.array(layers), bases, offsets, lengths, self._positions[layers[0]])
        self._kernels.checksum(self._pool.bytes, spans, self._total)
        self._positions.update(dict.fromkeys(layers, int(lengths.sum())))

    @property
    def value(self) -> int:
        return 0 if self._total is None else int(self._total.item()) % 2**64


def verify_ranges(pool: StatePool, peer: StateLayout, terms: TransferTerms, check: VerifyChecksums) -> TransferResult:
    """Of those that were sent to this rank. A device takes each in one launch."""
    layout, granted, nbytes = pool.layout, {extent.cache_group: extent for extent in check.granted}, 0
    ways, expected = rank_paths(peer, layout), []
    for part in (part for part in check.parts if part.receiver == pool.rank):
        route, arena = ways[part.path_key], layout.components[part.component].state.cache_group
        block, wire, layers = pool.shards[part.component], terms.wire_dtype_of(arena), range(len(route.layers))
        rows = (part.stop - part.start) * len(route.heads) * block.sides
        nbytes += len(layers) * rows * (block.row_bytes if wire is None else block.wire_row_bytes(wire))
        if terms.verify == "off":
            continue
        # Plan order needs the sender's page size, but not its page numbers.
        size, wanted = peer.tokens_per_page(arena), granted[arena].cut(part.start, part.stop, block.page_size)
        sent = Extent(arena, part.start, part.stop, list(range(part.start // size, pages_for(part.stop, size))))
        plan, checksum = TransferPlan(route, peer, layout, sent, wanted), Checksum.create(pool, len(layers), terms)
        first = plan.pieces(layers[:1]) if wire is None else plan.packed_pieces(0, layers[:1], range(rows), wire)
        checksum.add_alike(layers, plan.destinations(layers), first.destination, first.length)
        expected.append((checksum, part.checksum))
    return TransferResult(all(checksum.value == value for checksum, value in expected), nbytes)
