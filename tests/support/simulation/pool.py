"""A worker's memory, and who is using it. It takes nothing on trust from the ledger's counts."""

from itertools import chain
from typing import NamedTuple

from pdserve.scheduler import Sequence

STEP, REMOTE, VERIFY = "a step", "a remote write", "a verify"


class Writer(NamedTuple):
    kind: str
    sequence: Sequence  # whose state it writes
    pages: set[int]


class Pool:
    def __init__(self, layout, scheduler, garbage):
        self._size, self._scheduler = layout.page_size, scheduler
        self._slots = [range(page * self._size, (page + 1) * self._size) for page in range(layout.pages)]
        self._memory = list(range(garbage, garbage + layout.pages * self._size))
        self.writers = {}
        self.sources = {}  # the slots of each write that has not drained

    def slots(self, pages, first, start, stop):
        """Of the tokens from `start` to `stop`, in pages that begin at token `first`."""
        return list(chain.from_iterable(map(self._slots.__getitem__, pages)))[start - first : stop - first]

    def pages(self, slots):
        return {slot // self._size for slot in slots}

    def read(self, slots):
        return tuple(map(self._memory.__getitem__, slots))

    def write(self, slots, values):
        for source in self.sources.values():
            assert source.isdisjoint(slots), "a source page is rewritten before its write has drained"
        for slot, value in zip(slots, values, strict=True):
            self._memory[slot] = value

    def enter(self, key, kind, sequence, slots):
        """A writer has these slots' pages to itself, until its key is deleted from `writers`."""
        writer = Writer(kind, sequence, self.pages(slots))
        for other in self.writers.values():
            if not other.pages.isdisjoint(writer.pages):  # the chunks of one hand-over may meet within a page
                assert other[:2] == (REMOTE, sequence) == writer[:2], f"two writers: {other.kind} and {kind}"
        self._check(writer)
        self.writers[key] = writer

    def audit(self):
        """After each event, which may have given a page away or published it."""
        for writer in self.writers.values():
            if writer.kind is not STEP:
                self._check(writer)

    def _check(self, writer):
        kind, sequence, pages = writer
        scheduler = self._scheduler
        for page in pages:
            assert page not in scheduler.ledger.index, f"two writers: {kind} and the prefix cache"
        for other in scheduler.running:
            if not pages.isdisjoint(other.pages):
                assert other is sequence and kind is STEP, f"two writers: {kind} and a running sequence"
        for other in scheduler.reserved:
            assert other is sequence or pages.isdisjoint(other.pages), f"two writers: {kind} and another grant"
