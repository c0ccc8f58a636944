"""A worker's memory, and who is using it. It takes nothing on trust from the ledger's counts."""

from itertools import chain
from typing import NamedTuple

from pdserve.scheduler import Sequence

STEP, REMOTE, VERIFY = "a step", "a remote write", "a verify"


class Writer(NamedTuple):
    kind: str
    sequence: Sequence  # whose state it writes
    pages: set[tuple]  # each a cache group and a number


class Pool:
    def __init__(self, layout, scheduler, garbage):
        self.layout, self._scheduler, self._owners, self._pages = layout, scheduler, [], {}
        for cache_group in layout.cache_groups + layout.draft_cache_groups:
            for page in range(layout.num_pages(cache_group)):
                self._pages[cache_group, page] = range(
                    len(self._owners), len(self._owners) + layout.tokens_per_page(cache_group)
                )
                self._owners += [(cache_group, page)] * layout.tokens_per_page(cache_group)
        self._memory = list(range(garbage, garbage + len(self._owners)))
        self.writers = {}
        self.sources = {}  # the cells of each write that has not drained

    def page(self, cache_group, page):
        return list(self._pages[cache_group, page])

    def cells(self, extent):
        """The memory cells of an extent: one for each token."""
        within = extent.start % self.layout.tokens_per_page(extent.cache_group)
        cells = chain.from_iterable(self._pages[extent.cache_group, page] for page in extent.pages)
        return list(cells)[within : within + extent.stop - extent.start]

    def read(self, cells):
        return tuple(map(self._memory.__getitem__, cells))

    def write(self, cells, values):
        for source in self.sources.values():
            assert source.isdisjoint(cells), "a source page is rewritten before its write has drained"
        for cell, value in zip(cells, values, strict=True):
            self._memory[cell] = value

    def enter(self, key, kind, sequence, cells):
        """A writer has these cells' pages to itself, until its key is deleted from `writers`."""
        writer = Writer(kind, sequence, {self._owners[cell] for cell in cells})
        for other in self.writers.values():
            if not other.pages.isdisjoint(writer.pages):  # the chunks of one sequence may meet within a page
                assert other[:2] == writer[:2] and kind is not VERIFY, f"two writers: {other.kind} and {kind}"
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
        for cache_group, page in pages:
            prefix_index = scheduler.ledger.allocator(cache_group).prefix_index
            assert page not in prefix_index, f"two writers: {kind} and the prefix cache"
        for other in scheduler.running:
            if _holds_any(other, pages):
                assert other is sequence and kind is STEP, f"two writers: {kind} and a running sequence"
        for other in scheduler.reserved:
            assert other is sequence or not _holds_any(other, pages), f"two writers: {kind} and another grant"


def _holds_any(sequence, pages):
    tables = sequence.page_tables | sequence.draft_state.page_tables if sequence.draft_state else sequence.page_tables
    return any(cache_group in tables and page in tables[cache_group].pages for cache_group, page in pages)
