"""Checksums of state: of its bytes on the wire, in plan order, hashed where they lie."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from pdserve.handover.actions import Placement, Verify
from pdserve.handover.plan import packed_plan, plan
from pdserve.state.layout import pages_for

SAMPLED = 8  # `sample` covers every eighth layer, counting back from the last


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


def check_parts(memory: memoryview, verify: Verify) -> tuple[bool, int]:
    """Whether every part is intact, and how many bytes they are."""
    session, destination, intact, nbytes = verify.session, verify.destination, True, 0
    for part in verify.parts:
        layers = range(len(destination.layout.components[part.component].layers))
        if session.wire is None:
            # Plan order needs the sender's page size, but not its page numbers.
            source = Placement(session.layout, list(range(pages_for(part.stop, session.layout.page_size))))
            pieces = plan(source, destination, part.component, part.start, part.stop, layers)
        else:
            pieces = packed_plan(0, destination, part.component, part.start, part.stop, layers, session.wire)
        checksum = Checksum(memory, len(layers), session.verify)
        checksum.add(layers, pieces.destination, pieces.length)
        intact, nbytes = intact and checksum.value == part.checksum, nbytes + pieces.nbytes
    return intact, nbytes
