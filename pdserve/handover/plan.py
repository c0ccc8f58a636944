"""The transfer plan: which bytes of one pool go where in another."""

import numpy as np
from numpy.typing import NDArray

from pdserve.handover.actions import Placement
from transfer_backends import Pieces


def plan(source: Placement, destination: Placement, component: int, start: int, stop: int, layers: range) -> Pieces:
    """Pieces for tokens `start` to `stop` of a component's layers, with neighbours merged.

    Plan order is layer, run of tokens, plane. A run ends wherever either side's page does. The order
    does not depend on page numbers, so each side can hash the same stream from its own pages alone.
    """
    sides = (source, destination)
    sizes = [side.layout.page_size for side in sides]
    page_edges = [np.arange(start - start % size + size, stop, size) for size in sizes]
    edges = np.unique(np.concatenate([[start, stop], *page_edges])).astype(np.int64)
    planes = source.layout.components[component].planes
    lengths = np.repeat(np.diff(edges) * source.layout.row_bytes(component), planes)
    one = _merge(Pieces(_offsets(source, component, edges[:-1]), _offsets(destination, component, edges[:-1]), lengths))

    indices = np.arange(layers.start, layers.stop, dtype=np.int64)[:, None]
    return Pieces(
        (one.source + indices * source.layout.layer_bytes(component)).ravel(),
        (one.destination + indices * destination.layout.layer_bytes(component)).ravel(),
        np.tile(one.length, len(layers)),
    )


def packed_plan(
    offset: int, destination: Placement, component: int, start: int, stop: int, layers: range, wire: str
) -> Pieces:
    """Pieces from packed state at `offset` to the fronts of its pages. Plan order is layer, token, plane."""
    layout = destination.layout
    token_bytes = layout.wire_token_bytes(component, wire)
    firsts = np.arange(start - start % layout.page_size, stop, layout.page_size, dtype=np.int64).clip(min=start)
    index, slot = np.divmod(firsts - destination.first, layout.page_size)
    pages = np.asarray(destination.pages, dtype=np.int64)[index]
    places = layout.offset(component) + pages * layout.page_bytes(component) + slot * token_bytes
    indices = np.arange(layers.start, layers.stop, dtype=np.int64)[:, None]
    lengths = np.tile(np.diff(firsts, append=stop) * token_bytes, len(layers))
    targets = (places + indices * layout.layer_bytes(component)).ravel()
    return Pieces(offset + np.cumsum(lengths) - lengths, targets, lengths)


def _offsets(side: Placement, component: int, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each token lies in each plane of the component's first layer."""
    layout = side.layout
    index, slot = np.divmod(tokens - side.first, layout.page_size)
    pages = np.asarray(side.pages, dtype=np.int64)[index]
    starts = layout.offset(component) + pages * layout.page_bytes(component) + slot * layout.row_bytes(component)
    planes = np.arange(layout.components[component].planes) * layout.page_size * layout.row_bytes(component)
    offsets: NDArray[np.int64] = (starts[:, None] + planes).ravel()
    return offsets


def _merge(pieces: Pieces) -> Pieces:
    source, destination, length = pieces
    joined = (source[1:] == source[:-1] + length[:-1]) & (destination[1:] == destination[:-1] + length[:-1])
    heads = np.flatnonzero(np.concatenate([[True], ~joined]))
    return Pieces(source[heads], destination[heads], np.add.reduceat(length, heads))
