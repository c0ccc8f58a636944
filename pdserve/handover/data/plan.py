"""The transfer plan: which bytes of one rank's pool go where in another's."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pdserve.handover.protocol.rank_paths import RankPath
from pdserve.state.layout import ComponentShard, Extent, StateLayout
from transfer_backends import Pieces

BATCH_BYTES = 16 << 20

Numbers = NDArray[np.int64]


class TransferPlan:
    """For one route and one range of tokens. Its methods take layers as positions among the route's.

    Plan order is layer, run of tokens, head, side, token. A run ends wherever either side's page does. The order
    does not depend on page numbers, so each side can hash the same stream from its own pages alone.
    """

    def __init__(
        self, route: RankPath, source: StateLayout, destination: StateLayout, sent: Extent, wanted: Extent
    ) -> None:
        self.route = route
        self._source = source.shards[route.sender][route.component]
        self._destination = destination.shards[route.receiver][route.component]
        sizes = {self._source.page_size, self._destination.page_size}
        edges = [np.arange(sent.start - sent.start % size + size, sent.stop, size) for size in sizes]
        firsts = np.concatenate([[sent.start], np.union1d(*edges) if len(edges) > 1 else edges[0]])
        tokens, planes = np.diff(firsts, append=sent.stop), len(route.heads) * self._source.sides
        # Where a run fills a page on both sides, its planes lie end to end.
        counts = np.where(tokens == max(sizes), 1 if len(sizes) == 1 else planes, planes)
        run = np.repeat(np.arange(len(firsts)), counts)
        plane = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
        sides = ((self._source, sent), (self._destination, wanted))
        froms, tos = (self._rows(block, extent, firsts)[run] + plane * block.page_size for block, extent in sides)
        lengths = (tokens * planes // counts)[run]
        self._within_pages = Pieces(np.cumsum(lengths) - lengths, tos, lengths)  # from places in plan order
        self._layer = _merge(Pieces(froms, tos, lengths))  # both are counted in rows
        self._bytes = Pieces(*(column * self._source.row_bytes for column in self._layer))
        self.rows_per_layer = (sent.stop - sent.start) * planes  # in a layer

    def batches(self, layers: range) -> list[range]:
        """Layers of a long prompt go apart, so that one is planned and hashed while another is on the wire."""
        most = max(1, BATCH_BYTES // (self.rows_per_layer * self._source.row_bytes))
        return [layers[first : first + most] for first in range(0, len(layers), most)]

    def pieces(self, layers: range) -> Pieces:
        """From pool to pool, with neighbours merged."""
        source, destination, length = self._bytes
        return Pieces(
            (self._starts(self._source, layers) + source).ravel(),
            (self._starts(self._destination, layers) + destination).ravel(),
            length if len(layers) == 1 else np.tile(length, len(layers)),
        )

    def destinations(self, layers: range) -> Numbers:
        """Where each layer starts in the receiver's pool."""
        return self._starts(self._destination, layers).ravel()

    def source_rows(self, layers: range, rows: range) -> Numbers:
        """Where some of each layer's rows lie among all the rows of the sender's block, in plan order."""
        starts = (self._starts(self._source, layers) - self._source.offset) // self._source.row_bytes
        return (starts + self._each_row[rows.start : rows.stop]).ravel()

    def packed_pieces(self, offset: int, layers: range, rows: range, wire: str) -> Pieces:
        """From those rows, packed at `offset`, to the fronts of their pages."""
        block, width = self._destination, self._destination.wire_row_bytes(wire)
        firsts, targets, counts = self._within_pages
        some = slice(firsts.searchsorted(rows.start, "right") - 1, firsts.searchsorted(rows.stop))
        low, high = np.maximum(firsts[some], rows.start), np.minimum(firsts[some] + counts[some], rows.stop)
        page, row = np.divmod(targets[some] + low - firsts[some], block.rows_per_page)
        one = _merge(Pieces(low * width, page * block.page_bytes + row * width, (high - low) * width))
        lengths = np.tile(one.length, len(layers))
        targets = (self._starts(block, layers) + one.destination).ravel()
        return Pieces(offset + np.cumsum(lengths) - lengths, targets, lengths)

    @cached_property
    def _each_row(self) -> Numbers:
        source, _, length = self._layer
        rows: Numbers = np.arange(self.rows_per_layer) + np.repeat(source - (np.cumsum(length) - length), length)
        return rows

    def _rows(self, block: ComponentShard, extent: Extent, tokens: Numbers) -> Numbers:
        """The row of each token in the route's first plane of a layer."""
        index, slot = np.divmod(tokens, block.page_size)
        pages = np.fromiter(extent.pages, np.int64, len(extent.pages))[index - extent.start // block.page_size]
        planes_before = (self.route.heads.start - block.heads.start) * block.sides
        rows: Numbers = pages * block.rows_per_page + planes_before * block.page_size + slot
        return rows

    def _starts(self, block: ComponentShard, layers: range) -> Numbers:
        own = np.array(self.route.layers[layers.start : layers.stop], dtype=np.int64) - block.layers.start
        return block.offset + own[:, None] * block.layer_bytes


def _merge(pieces: Pieces) -> Pieces:
    source, destination, length = pieces
    joined = (source[1:] == source[:-1] + length[:-1]) & (destination[1:] == destination[:-1] + length[:-1])
    heads = np.flatnonzero(np.concatenate([[True], ~joined]))
    return Pieces(source[heads], destination[heads], np.add.reduceat(length, heads))
