"""How much of a sequence's state the prefix cache has, in every arena at once."""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve.scheduler.sequence import Sequence
from pdserve.state.layout import CacheGroup, StateLayout, pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.prefix_cache import hash_next_page


class CachedPages(NamedTuple):
    """Cached pages of one arena, from the page of token `kept` on."""

    first_token: int
    shared: list[int]
    to_copy: int | None = None  # follows them, and will be written to, so the sequence gets a copy


class PrefixMatch(NamedTuple):
    num_tokens: int
    pages: dict[CacheGroup, CachedPages]
    branch_point: int = 0  # how far the full arena alone would have gone


class PrefixMatcher:
    def __init__(self, layout: StateLayout, ledger: Ledger) -> None:
        self._layout, self._ledger, self._size = layout, ledger, layout.page_size

    def matches_for_compute(self, sequence: Sequence) -> Iterator[PrefixMatch]:
        """The places from which it could go on, best first."""
        if sequence.request.fake_transfer:
            yield self._nothing(len(sequence.token_ids) - 1)
            return
        keys = self._keys(sequence)
        if sequence.prompt_logprob_rows:  # the cache has no logits
            keys = keys[: sequence.prompt_logprob_rows.start // self._size]
        # A sender writes its hits before its step, which is what copies a parked page.
        if (
            sequence.num_output_tokens == 1
            and not sequence.hands_over
            and (parked := self._parked(sequence)) is not None
        ):
            yield parked
        pages = (
            len(self._ledger[CacheGroup.FULL].prefix_index.match(keys))
            if CacheGroup.FULL in self._ledger
            else len(keys)
        )
        branch = pages * self._size
        while pages and (fewer := self._usable(keys, pages)) < pages:
            pages = fewer
        if pages:
            yield PrefixMatch(
                pages * self._size, {arena: self._at(arena, keys, pages) for arena in self._ledger}, branch
            )
        yield self._nothing(0)._replace(branch_point=branch)

    def match_for_receive(self, sequence: Sequence) -> PrefixMatch:
        """What need not cross. Arenas do not depend on each other here, and recurrent state always crosses."""
        keys, found = self._keys(sequence), {}
        for arena, stock in self._ledger.items():
            kept = self._layout.first_needed_token(arena, len(sequence.token_ids))
            found[arena] = CachedPages(
                kept, [] if arena is CacheGroup.RECURRENT else stock.prefix_index.match(keys[kept // self._size :])
            )
        return PrefixMatch(len(found[min(found)].shared) * self._size, found)

    def cache_whole_prompt(self, sequence: Sequence) -> None:
        """Let the cache have a prompt's state to its last token, so that each choice can start from it."""
        for arena, span in sequence.page_tables.items():
            for index, page in enumerate(span.pages, span.start):
                if arena is CacheGroup.RECURRENT or index in (span.start, len(sequence.token_ids) // self._size):
                    self._ledger[arena].prefix_index.insert(self._parking_key(sequence, index), page)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        shareable = (len(sequence.token_ids) - 1) // self._size  # the last token must give logits
        sequence.extend_page_hashes(self._size, shareable)
        return sequence.page_hashes[:shareable]

    def _nothing(self, tokens: int) -> PrefixMatch:
        return PrefixMatch(
            tokens, {arena: CachedPages(self._layout.first_needed_token(arena, tokens), []) for arena in self._ledger}
        )

    def _usable(self, keys: list[bytes], pages: int) -> int:
        """`pages` if a sequence can go on from there, and otherwise the most at which it might."""
        if CacheGroup.RECURRENT in self._ledger and self._at(CacheGroup.RECURRENT, keys, pages).to_copy is None:
            return pages - 1
        if CacheGroup.WINDOW in self._ledger:
            kept, shared, _ = self._at(CacheGroup.WINDOW, keys, pages)
            return kept // self._size + len(shared)
        return pages

    def _at(self, arena: CacheGroup, keys: list[bytes], pages: int) -> CachedPages:
        index = self._ledger[arena].prefix_index
        if arena is CacheGroup.RECURRENT:
            return CachedPages(0, [], index.get(keys[pages - 1]))
        kept = self._layout.first_needed_token(arena, pages * self._size)
        return CachedPages(kept, index.match(keys[kept // self._size : pages]))

    def _parked(self, sequence: Sequence) -> PrefixMatch | None:
        length, found = len(sequence.request.prompt), {}
        for arena, stock in self._ledger.items():
            first = (kept := self._layout.first_needed_token(arena, length)) // self._size
            full, stop = (
                (0, 1) if arena is CacheGroup.RECURRENT else (length // self._size, pages_for(length, self._size))
            )
            keys = sequence.page_hashes[first:full] + [self._parking_key(sequence, full)] * (stop - full)
            if stock.prefix_index.get(keys[0]) is None:  # a window that was received starts within its first page
                keys[0] = self._parking_key(sequence, first)
            if len(pages := stock.prefix_index.match(keys)) < len(keys):
                return None
            found[arena] = CachedPages(kept, pages[: full - first], pages[-1] if stop > full else None)
        return PrefixMatch(length, found)

    def _parking_key(self, sequence: Sequence, page: int) -> bytes:
        full = len(prompt := sequence.request.prompt) // self._size
        return hash_next_page(
            sequence.page_hashes[:full], [*prompt[full * self._size :], -1 - page], sequence.request.cache_salt
        )
