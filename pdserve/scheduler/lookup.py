"""How much of a sequence's state the prefix cache has, in every arena at once."""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve.scheduler.sequence import Sequence
from pdserve.state.layout import Arena, Layout, pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.prefix import key_after


class Found(NamedTuple):
    """Cached pages of one arena, from the page of token `kept` on."""

    kept: int
    shared: list[int]
    copied: int | None = None  # follows them, and will be written to, so the sequence gets a copy


class Hit(NamedTuple):
    tokens: int
    found: dict[Arena, Found]
    branch: int = 0  # how far the full arena alone would have gone


class Lookup:
    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout, self._ledger, self._size = layout, ledger, layout.page_size

    def to_compute(self, sequence: Sequence) -> Iterator[Hit]:
        """The places from which it could go on, best first."""
        if sequence.request.blank:
            yield self._nothing(len(sequence.tokens) - 1)
            return
        keys = self._keys(sequence)
        if sequence.unscored:  # the cache has no logits
            keys = keys[: sequence.unscored.start // self._size]
        # A sender writes its hits before its step, which is what copies a parked page.
        if sequence.generated == 1 and not sequence.hands_over and (parked := self._parked(sequence)) is not None:
            yield parked
        pages = len(self._ledger[Arena.FULL].index.match(keys)) if Arena.FULL in self._ledger else len(keys)
        branch = pages * self._size
        while pages and (fewer := self._usable(keys, pages)) < pages:
            pages = fewer
        if pages:
            yield Hit(pages * self._size, {arena: self._at(arena, keys, pages) for arena in self._ledger}, branch)
        yield self._nothing(0)._replace(branch=branch)

    def to_receive(self, sequence: Sequence) -> Hit:
        """What need not cross. Arenas do not depend on each other here, and recurrent state always crosses."""
        keys, found = self._keys(sequence), {}
        for arena, stock in self._ledger.items():
            kept = self._layout.first_kept(arena, len(sequence.tokens))
            found[arena] = Found(kept, [] if arena is Arena.SLOT else stock.index.match(keys[kept // self._size :]))
        return Hit(len(found[min(found)].shared) * self._size, found)

    def park(self, sequence: Sequence) -> None:
        """Let the cache have a prompt's state to its last token, so that each choice can start from it."""
        for arena, span in sequence.spans.items():
            for index, page in enumerate(span.pages, span.first):
                if arena is Arena.SLOT or index in (span.first, len(sequence.tokens) // self._size):
                    self._ledger[arena].index.insert(self._parking_key(sequence, index), page)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        shareable = (len(sequence.tokens) - 1) // self._size  # the last token must give logits
        sequence.extend_keys(self._size, shareable)
        return sequence.keys[:shareable]

    def _nothing(self, tokens: int) -> Hit:
        return Hit(tokens, {arena: Found(self._layout.first_kept(arena, tokens), []) for arena in self._ledger})

    def _usable(self, keys: list[bytes], pages: int) -> int:
        """`pages` if a sequence can go on from there, and otherwise the most at which it might."""
        if Arena.SLOT in self._ledger and self._at(Arena.SLOT, keys, pages).copied is None:
            return pages - 1
        if Arena.WINDOW in self._ledger:
            kept, shared, _ = self._at(Arena.WINDOW, keys, pages)
            return kept // self._size + len(shared)
        return pages

    def _at(self, arena: Arena, keys: list[bytes], pages: int) -> Found:
        index = self._ledger[arena].index
        if arena is Arena.SLOT:
            return Found(0, [], index.get(keys[pages - 1]))
        kept = self._layout.first_kept(arena, pages * self._size)
        return Found(kept, index.match(keys[kept // self._size : pages]))

    def _parked(self, sequence: Sequence) -> Hit | None:
        length, found = len(sequence.request.prompt), {}
        for arena, stock in self._ledger.items():
            first = (kept := self._layout.first_kept(arena, length)) // self._size
            full, stop = (0, 1) if arena is Arena.SLOT else (length // self._size, pages_for(length, self._size))
            keys = sequence.keys[first:full] + [self._parking_key(sequence, full)] * (stop - full)
            if stock.index.get(keys[0]) is None:  # a window that was received starts within its first page
                keys[0] = self._parking_key(sequence, first)
            if len(pages := stock.index.match(keys)) < len(keys):
                return None
            found[arena] = Found(kept, pages[: full - first], pages[-1] if stop > full else None)
        return Hit(length, found)

    def _parking_key(self, sequence: Sequence, page: int) -> bytes:
        full = len(prompt := sequence.request.prompt) // self._size
        return key_after(sequence.keys[:full], [*prompt[full * self._size :], -1 - page], sequence.request.salt)
