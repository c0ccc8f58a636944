"""Finds the longest prefix of a sequence that the prefix cache has, in all its cache groups at once.

A sequence can go on from a page edge only if every cache group has what it needs there: full attention all the pages
before it, a sliding window the pages of that window, and a recurrent layer a snapshot taken exactly there.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve.scheduler.sequence import Sequence
from pdserve.scheduler.speculation.draft_cache import DraftCacheManager
from pdserve.state.layout import CacheGroup, StateLayout, pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.prefix_cache import hash_next_page


class CachedPages(NamedTuple):
    """The pages that one cache group has of a prefix."""

    first_token: int  # the oldest token that is still needed; the pages begin with the one that holds it
    shared: list[int]  # full pages, which the sequence only reads
    to_copy: int | None = None  # the page after those; the sequence will write to it, so it gets a copy


class PrefixMatch(NamedTuple):
    """A position from which a sequence can go on, and the cached pages that take it there."""

    num_tokens: int
    pages: dict[CacheGroup, CachedPages]
    branch_point: int = 0  # how many tokens full attention alone would have matched


class PrefixMatcher:
    """Looks sequences up in the prefix index of every cache group. A look-up holds no page."""

    def __init__(self, layout: StateLayout, ledger: Ledger, draft_cache: DraftCacheManager | None = None) -> None:
        self._layout = layout
        self._draft_cache = draft_cache
        self._ledger = ledger
        self._page_size = layout.page_size

    def matches_for_compute(self, sequence: Sequence) -> Iterator[PrefixMatch]:
        """The positions from which this worker could compute a sequence, best first. There is always one."""
        if sequence.request.fake_transfer:  # it decodes from zeroed pages
            yield self._without_pages(len(sequence.token_ids) - 1)
            return
        hashes = self._shareable_hashes(sequence)
        if sequence.prompt_logprob_rows:  # the cache has no logits, so these positions must be computed
            hashes = hashes[: sequence.prompt_logprob_rows.start // self._page_size]

        # A choice that has just forked can start from its whole prompt. A sender cannot: it writes its cache hits
        # before its first step, and only that step copies the prompt's partial page.
        if sequence.num_output_tokens == 1 and not sequence.hands_over:
            whole_prompt = self._match_whole_prompt(sequence)
            if whole_prompt is not None:
                yield whole_prompt

        # Take what full attention has, and shorten it until the other cache groups agree.
        num_pages = len(hashes)
        if CacheGroup.FULL in self._ledger:
            num_pages = len(self._ledger[CacheGroup.FULL].prefix_index.match(hashes))
        branch_point = num_pages * self._page_size
        if self._draft_cache is not None and self._draft_cache.is_head and sequence.uses_drafter:
            # The cache has no hidden states, so a head cannot compute what the target skips.
            num_pages = min(num_pages, len(self._draft_cache.cached_pages(sequence)))
        while num_pages:
            num_usable = self._max_usable_pages(hashes, num_pages)
            if num_usable >= num_pages:
                break
            num_pages = num_usable
        if num_pages:
            pages = {cache_group: self._cached_pages(cache_group, hashes, num_pages) for cache_group in self._ledger}
            yield PrefixMatch(num_pages * self._page_size, pages, branch_point)
        yield self._without_pages(0, branch_point)

    def match_for_receive(self, sequence: Sequence) -> PrefixMatch:
        """The pages that a sender need not send. Each cache group stands alone, and recurrent state is always sent."""
        hashes = self._shareable_hashes(sequence)
        pages = {}
        for cache_group, allocator in self._ledger.items():
            first_token = self._layout.first_needed_token(cache_group, len(sequence.token_ids))
            shared = []
            if cache_group is not CacheGroup.RECURRENT:
                shared = allocator.prefix_index.match(hashes[first_token // self._page_size :])
            pages[cache_group] = CachedPages(first_token, shared)
        # The count of cached tokens is that of full attention, where the model has any.
        return PrefixMatch(len(pages[min(pages)].shared) * self._page_size, pages)

    def cache_whole_prompt(self, sequence: Sequence) -> None:
        """Put a prompt's state in the cache up to its very last token, so that each of its choices can start there.

        Its full pages are there already. This adds those that have no ordinary hash: the partial last page, the first
        page of a window, and the recurrent state page.
        """
        last_index = len(sequence.token_ids) // self._page_size
        for cache_group, table in sequence.page_tables.items():
            prefix_index = self._ledger[cache_group].prefix_index
            for index, page in enumerate(table.pages, table.start):
                if cache_group is CacheGroup.RECURRENT or index in (table.start, last_index):
                    prefix_index.insert(self._whole_prompt_hash(sequence, index), page)

    def _shareable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of its full pages before its last token, which must be computed to give logits."""
        num_pages = (len(sequence.token_ids) - 1) // self._page_size
        sequence.extend_page_hashes(self._page_size, num_pages)
        return sequence.page_hashes[:num_pages]

    def _without_pages(self, num_tokens: int, branch_point: int = 0) -> PrefixMatch:
        """A match that takes nothing from the cache."""
        pages = {
            cache_group: CachedPages(self._layout.first_needed_token(cache_group, num_tokens), [])
            for cache_group in self._ledger
        }
        return PrefixMatch(num_tokens, pages, branch_point)

    def _max_usable_pages(self, hashes: list[bytes], num_pages: int) -> int:
        """`num_pages` if a sequence can go on after that many pages, and otherwise the most after which it might."""
        if CacheGroup.RECURRENT in self._ledger:
            snapshot = self._cached_pages(CacheGroup.RECURRENT, hashes, num_pages).to_copy
            if snapshot is None:
                return num_pages - 1
        if CacheGroup.WINDOW in self._ledger:
            window = self._cached_pages(CacheGroup.WINDOW, hashes, num_pages)
            return window.first_token // self._page_size + len(window.shared)
        return num_pages

    def _cached_pages(self, cache_group: CacheGroup, hashes: list[bytes], num_pages: int) -> CachedPages:
        """What one cache group has of that which a sequence needs to go on after `num_pages` pages."""
        prefix_index = self._ledger[cache_group].prefix_index
        if cache_group is CacheGroup.RECURRENT:
            return CachedPages(0, [], prefix_index.get(hashes[num_pages - 1]))
        first_token = self._layout.first_needed_token(cache_group, num_pages * self._page_size)
        return CachedPages(first_token, prefix_index.match(hashes[first_token // self._page_size : num_pages]))

    def _match_whole_prompt(self, sequence: Sequence) -> PrefixMatch | None:
        """What `cache_whole_prompt` left for this sequence, unless some of it has been evicted."""
        num_tokens = len(sequence.request.prompt)
        found = {}
        for cache_group, allocator in self._ledger.items():
            first_token = self._layout.first_needed_token(cache_group, num_tokens)
            start = first_token // self._page_size
            if cache_group is CacheGroup.RECURRENT:
                full_stop = 0
                has_partial_page = True
            else:
                full_stop = num_tokens // self._page_size
                has_partial_page = pages_for(num_tokens, self._page_size) > full_stop

            hashes = sequence.page_hashes[start:full_stop]
            if has_partial_page:
                hashes.append(self._whole_prompt_hash(sequence, full_stop))
            if allocator.prefix_index.get(hashes[0]) is None:  # a window that was received starts within its first page
                hashes[0] = self._whole_prompt_hash(sequence, start)

            pages = allocator.prefix_index.match(hashes)
            if len(pages) < len(hashes):
                return None
            to_copy = pages.pop() if has_partial_page else None
            found[cache_group] = CachedPages(first_token, pages, to_copy)
        return PrefixMatch(num_tokens, found)

    def _whole_prompt_hash(self, sequence: Sequence, page_index: int) -> bytes:
        """A hash of the whole prompt and a page's index. The index goes in as a negative token, which no text has."""
        prompt = sequence.request.prompt
        num_full_pages = len(prompt) // self._page_size
        tail = [*prompt[num_full_pages * self._page_size :], -1 - page_index]
        return hash_next_page(sequence.page_hashes[:num_full_pages], tail, sequence.request.cache_salt)
