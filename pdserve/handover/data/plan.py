"""The transfer plan: which bytes of one rank's pool go where in another's, whatever their page sizes and shards.

The plan counts in *rows* (one token's numbers, for one side of one head) and turns them into bytes last. Within a page,
the rows of one side of one head lie together, and make a *plane*. A *run* is a stretch of tokens that lies within one
page on the sender and within one page on the receiver. So each plane of each run is contiguous on both sides.

*Plan order* is: layer, run, head, side, token. It does not depend on page numbers, so each side can take the checksum
of the same stream of bytes from its own pages alone.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pdserve.handover.protocol.rank_paths import RankPath
from pdserve.state.layout import ComponentShard, Extent, StateLayout
from transfer_backends import Pieces

MAX_BATCH_BYTES = 16 << 20

Int64s = NDArray[np.int64]


class TransferPlan:
    """The plan for one range of tokens on one rank path. Its methods take `layers` as indexes into the path's."""

    def __init__(
        self, path: RankPath, source: StateLayout, destination: StateLayout, sent: Extent, wanted: Extent
    ) -> None:
        """`sent` and `wanted` are the same tokens, in the sender's pages and in the receiver's."""
        self.path = path
        self._source = source.shards[path.sender][path.component]
        self._destination = destination.shards[path.receiver][path.component]
        num_planes = len(path.heads) * self._source.sides
        self.rows_per_layer = (sent.stop - sent.start) * num_planes

        # Every layer is laid out alike, so one is planned.
        run_starts = self._run_starts(sent)
        run_tokens = np.diff(run_starts, append=sent.stop)

        # A run is one piece for each plane. But where it fills a page on both sides, its planes lie end to end.
        pieces_per_run = np.full(len(run_starts), num_planes)
        if self._source.page_size == self._destination.page_size:
            pieces_per_run[run_tokens == self._source.page_size] = 1
        run_of_piece = np.repeat(np.arange(len(run_starts)), pieces_per_run)
        plane_of_piece = np.arange(len(run_of_piece)) - _offsets_of(pieces_per_run)[run_of_piece]
        lengths = (run_tokens * num_planes // pieces_per_run)[run_of_piece]

        def first_rows(shard: ComponentShard, extent: Extent) -> Int64s:
            rows: Int64s = self._rows_of(run_starts, shard, extent)[run_of_piece] + plane_of_piece * shard.page_size
            return rows

        source_rows = first_rows(self._source, sent)
        destination_rows = first_rows(self._destination, wanted)

        # Three views of that layer. The first goes from places in plan order to the receiver, and has no piece that
        # crosses a page edge. The others go from pool to pool, with neighbours merged.
        self._rows_in_plan_order = Pieces(_offsets_of(lengths), destination_rows, lengths)
        self._layer_rows = _merge_neighbours(Pieces(source_rows, destination_rows, lengths))
        self._layer_bytes = Pieces(*(column * self._source.row_bytes for column in self._layer_rows))

    def batches(self, layers: range) -> list[range]:
        """Split the layers of a long prompt, so that one batch is planned and hashed while another is on the wire."""
        layers_per_batch = max(1, MAX_BATCH_BYTES // (self.rows_per_layer * self._source.row_bytes))
        return [layers[first : first + layers_per_batch] for first in range(0, len(layers), layers_per_batch)]

    def pieces(self, layers: range) -> Pieces:
        """The copies from the sender's pool to the receiver's, in bytes and in plan order."""
        source, destination, length = self._layer_bytes
        return Pieces(
            (self._layer_offsets(self._source, layers) + source).ravel(),
            (self._layer_offsets(self._destination, layers) + destination).ravel(),
            length if len(layers) == 1 else np.tile(length, len(layers)),
        )

    def destination_offsets(self, layers: range) -> Int64s:
        """Where each of these layers starts in the receiver's pool, in bytes."""
        return self._layer_offsets(self._destination, layers).ravel()

    # For state that is packed in another type. `rows` are some of each layer's rows, counted in plan order.

    def source_rows(self, layers: range, rows: range) -> Int64s:
        """The indexes of the rows to pack, among all the rows of the sender's shard."""
        layer_starts = (self._layer_offsets(self._source, layers) - self._source.offset) // self._source.row_bytes
        return (layer_starts + self._source_row_indexes[rows.start : rows.stop]).ravel()

    def packed_pieces(self, offset: int, layers: range, rows: range, wire_dtype: str) -> Pieces:
        """The copies of those rows, which lie packed at `offset` in the sender's pool, to the receiver's pages.

        A packed row keeps its index within its page, so the page's rows end up at its front.
        """
        shard = self._destination
        packed_row_bytes = shard.wire_row_bytes(wire_dtype)

        # Take the pieces that overlap `rows`, and trim the first and the last.
        starts, destinations, lengths = self._rows_in_plan_order
        overlapping = slice(starts.searchsorted(rows.start, "right") - 1, starts.searchsorted(rows.stop))
        starts = starts[overlapping]
        trimmed_starts = np.maximum(starts, rows.start)
        trimmed_stops = np.minimum(starts + lengths[overlapping], rows.stop)
        page, row_in_page = np.divmod(destinations[overlapping] + trimmed_starts - starts, shard.rows_per_page)
        one_layer = _merge_neighbours(
            Pieces(
                trimmed_starts * packed_row_bytes,
                page * shard.page_bytes + row_in_page * packed_row_bytes,
                (trimmed_stops - trimmed_starts) * packed_row_bytes,
            )
        )

        all_lengths = np.tile(one_layer.length, len(layers))
        all_destinations = (self._layer_offsets(shard, layers) + one_layer.destination).ravel()
        return Pieces(offset + _offsets_of(all_lengths), all_destinations, all_lengths)

    @cached_property
    def _source_row_indexes(self) -> Int64s:
        """For each row in plan order, its index within a layer of the sender's shard."""
        source, _, length = self._layer_rows
        indexes: Int64s = np.arange(self.rows_per_layer) + np.repeat(source - _offsets_of(length), length)
        return indexes

    def _run_starts(self, tokens: Extent) -> Int64s:
        """The first token of each run: the first of all, and then every page edge of either side."""
        page_sizes = {self._source.page_size, self._destination.page_size}
        edges = [np.arange((tokens.start // size + 1) * size, tokens.stop, size) for size in page_sizes]
        return np.concatenate([[tokens.start], np.union1d(*edges) if len(edges) > 1 else edges[0]])

    def _rows_of(self, positions: Int64s, shard: ComponentShard, extent: Extent) -> Int64s:
        """The row of each of these tokens within a layer of a shard, in the path's first plane."""
        page_index, token_in_page = np.divmod(positions, shard.page_size)
        page_table = np.fromiter(extent.pages, np.int64, len(extent.pages))
        pages = page_table[page_index - extent.start // shard.page_size]
        planes_before = (self.path.heads.start - shard.heads.start) * shard.sides
        rows: Int64s = pages * shard.rows_per_page + planes_before * shard.page_size + token_in_page
        return rows

    def _layer_offsets(self, shard: ComponentShard, layers: range) -> Int64s:
        """Where each of these layers starts in a shard's pool, in bytes, as a column."""
        local_layers = np.array(self.path.layers[layers.start : layers.stop], dtype=np.int64) - shard.layers.start
        return shard.offset + local_layers[:, None] * shard.layer_bytes


def _offsets_of(lengths: Int64s) -> Int64s:
    """Where each item starts, if items of these lengths are laid end to end."""
    return np.cumsum(lengths) - lengths


def _merge_neighbours(pieces: Pieces) -> Pieces:
    """Join each piece to the one before it, where it follows on from it on both sides."""
    source, destination, length = pieces
    follows_on = (source[1:] == source[:-1] + length[:-1]) & (destination[1:] == destination[:-1] + length[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows_on]))
    return Pieces(source[firsts], destination[firsts], np.add.reduceat(length, firsts))
