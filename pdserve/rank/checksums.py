"""Checksums of state: of its bytes on the wire, in plan order, hashed where they lie."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from pdserve.handover.messages import Terms
from pdserve.handover.plan import Plan
from pdserve.handover.routes import routes
from pdserve.rank.orders import Check, Done
from pdserve.state.layout import Extent, Layout, pages_for
from pdserve.state.pool import Pool

SAMPLED = 8  # `sample` covers every eighth layer of a route, counting back from the last


class Checksum:
    def __init__(self, memory: memoryview, layers: int, verify: str) -> None:
        self._memory, self._hash = memory, xxhash.xxh3_64()
        self._covered = {"full": range(layers), "sample": range(layers - 1, -1, -SAMPLED), "off": range(0)}[verify]

    def add(self, layers: range, offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        """The pieces of these layers, which have equally many each."""
        rows = [index for index, layer in enumerate(layers) if layer in self._covered]
        starts, stops = (
            edges.reshape(len(layers), -1)[rows].ravel().tolist() for edges in (offsets, offsets + lengths)
        )
        for start, stop in zip(starts, stops, strict=True):
            self._hash.update(self._memory[start:stop])

    @property
    def value(self) -> int:
        return self._hash.intdigest()


def check_parts(pool: Pool, peer: Layout, terms: Terms, check: Check) -> Done:
    """Of those that were sent to this rank."""
    layout, granted, intact, nbytes = pool.layout, {extent.arena: extent for extent in check.granted}, True, 0
    ways, memory = routes(peer, layout), pool.region.memory
    for part in (part for part in check.parts if part.receiver == pool.rank):
        route, arena = ways[part.route], layout.components[part.component].state.arena
        block, wire, layers = pool.blocks[part.component], terms.wire_of(arena), range(len(route.layers))
        rows = (part.stop - part.start) * len(route.heads) * block.sides
        nbytes += len(layers) * rows * (block.row_bytes if wire is None else block.wire_row_bytes(wire))
        if terms.verify == "off":
            continue
        # Plan order needs the sender's page size, but not its page numbers.
        size, wanted = peer.page_tokens(arena), granted[arena].cut(part.start, part.stop, block.page_size)
        sent = Extent(arena, part.start, part.stop, list(range(part.start // size, pages_for(part.stop, size))))
        plan, checksum = Plan(route, peer, layout, sent, wanted), Checksum(memory, len(layers), terms.verify)
        for some in plan.batches(layers):
            pieces = plan.pieces(some) if wire is None else plan.packed_pieces(0, some, range(rows), wire)
            checksum.add(some, pieces.destination, pieces.length)
        intact &= checksum.value == part.checksum
    return Done(intact, nbytes)
