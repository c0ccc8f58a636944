"""The pages of a drafter's KV cache, and of the hidden states that a draft head reads.

They are cache groups of their own, so a drafter never delays an admission and never preempts anybody. A sequence that
cannot get them just decodes without drafts.

A *draft head* (EAGLE3 or NEXTN) computes position `p` from the target's hidden state at `p` and the token at `p + 1`.
So it looks one token ahead, and it cannot compute a position whose hidden state is gone.
"""

from pdserve.scheduler.output import SchedulerOutput
from pdserve.scheduler.sequence import DraftState, PageTable, Sequence
from pdserve.state.layout import CacheGroup, Extent, StateLayout, pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.prefix_cache import hash_next_page


class DraftCacheManager:
    """Gives sequences their `draft_state`, and keeps its full pages in a prefix cache."""

    def __init__(self, layout: StateLayout, ledger: Ledger) -> None:
        self._page_size = layout.page_size
        self._ledger = ledger
        self._allocator = ledger.allocator(CacheGroup.DRAFT)
        self.is_head = layout.has_draft_head

    def num_computable_tokens(self, sequence: Sequence) -> int:
        """The positions for which the drafter has its input token. The last one's logits give the first draft."""
        return len(sequence.token_ids) - self.is_head

    def cached_pages(self, sequence: Sequence) -> list[int]:
        """The sequence's leading pages that the drafter's prefix cache has, short of its last token."""
        pages = []
        for index in range((len(sequence.token_ids) - 1) // self._page_size):
            page = self._allocator.prefix_index.get(self._page_hash(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    # A sequence gets its state.

    def on_admitted(self, sequence: Sequence, output: SchedulerOutput) -> None:
        """A sequence has got the target's pages. A head must start where the target does, while others may wait."""
        if sequence.draft_state is not None:
            starts_from_whole_prompt = sequence.num_computed_tokens == len(sequence.request.prompt)
            if starts_from_whole_prompt and self._copy_shared_pages(sequence.draft_state, output):
                return
            self.free(sequence)
        if self.is_head:
            shared = self.cached_pages(sequence)[: sequence.num_computed_tokens // self._page_size]
            if len(shared) * self._page_size == sequence.num_computed_tokens:
                self.attach(sequence, shared)

    def attach(self, sequence: Sequence, shared: list[int]) -> DraftState | None:
        """Give a sequence a draft state that starts with these cached pages, unless no page is left for a head."""
        tables = {CacheGroup.DRAFT: PageTable(list(shared), shared_stop=len(shared), published_stop=len(shared))}
        if self.is_head:
            allocator = self._ledger.allocator(CacheGroup.HIDDEN)
            if not allocator.num_available:
                return None
            tables[CacheGroup.HIDDEN] = PageTable(allocator.allocate(1))
        self._allocator.retain(shared)
        sequence.draft_state = DraftState(tables, len(shared) * self._page_size)
        return sequence.draft_state

    def share(self, state: DraftState) -> DraftState:
        """A prompt's state for one of its choices, which holds the same pages until it is admitted."""
        num_pages = pages_for(state.num_tokens, self._page_size)
        tables = {}
        for cache_group, table in state.page_tables.items():
            pages = table.pages[:num_pages] if cache_group is CacheGroup.DRAFT else list(table.pages)
            self._ledger.allocator(cache_group).retain(pages)
            tables[cache_group] = PageTable(pages, published_stop=table.published_stop)
        return DraftState(tables, state.num_tokens, is_lost=state.is_lost)

    def _copy_shared_pages(self, state: DraftState, output: SchedulerOutput) -> bool:
        """Have the step copy the pages that a forked choice will write to. Returns False if there is no room."""
        to_copy = [CacheGroup.HIDDEN] if self.is_head else []
        if state.num_tokens % self._page_size:
            to_copy.append(CacheGroup.DRAFT)
        if not all(self._ledger.allocator(cache_group).num_available for cache_group in to_copy):
            return False
        for cache_group in to_copy:
            pages = state.page_tables[cache_group].pages
            [target] = self._ledger.allocator(cache_group).allocate(1)
            output.pages_to_copy.append((cache_group, pages[-1], target))  # the step releases the source
            pages[-1] = target
        return True

    # It gets its state from another worker.

    def allocate_for_receive(self, sequence: Sequence) -> list[Extent]:
        """Give a reserved sequence a draft state, and return the extents to write: none if pages are lacking."""
        migration = sequence.request.migration
        is_copy_ahead = migration is not None and not migration.is_cutover  # which only fills the prefix cache
        stop = self.num_computable_tokens(sequence)
        if is_copy_ahead:
            stop = (len(sequence.token_ids) - 1) // self._page_size * self._page_size
        state = self.attach(sequence, self.cached_pages(sequence))
        if state is None or not self.grow(state, stop):
            self.free(sequence)
            return []

        extents = []
        if state.num_tokens < stop:
            whole_table = Extent(CacheGroup.DRAFT, 0, stop, state.page_tables[CacheGroup.DRAFT].pages)
            extents.append(whole_table.cut(state.num_tokens, stop, self._page_size))
        if self.is_head and not is_copy_ahead:
            extents.append(Extent(CacheGroup.HIDDEN, 0, 1, list(state.page_tables[CacheGroup.HIDDEN].pages)))
        return extents

    def on_received(self, sequence: Sequence, num_tokens: int, has_hidden_states: bool) -> None:
        """The sender has filled the pages up to this position. A smaller model computes the rest, and a head cannot."""
        state = sequence.draft_state
        if state is None:
            return
        state.num_tokens = max(state.num_tokens, num_tokens)
        self.publish(sequence, state.num_tokens)
        if self.is_head and not has_hidden_states:
            self.free(sequence)

    # It computes.

    def grow(self, state: DraftState, num_tokens: int) -> bool:
        """Allocate all the pages that the drafter lacks for so many positions, or return False and allocate none."""
        table = state.page_tables[CacheGroup.DRAFT]
        num_missing = pages_for(num_tokens, self._page_size) - table.stop
        if num_missing > self._allocator.num_available:
            return False
        if num_missing > 0:
            table.pages += self._allocator.allocate(num_missing)
        return True

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Enter the full pages of so many computed positions in the prefix cache."""
        if sequence.draft_state is None:
            return
        table = sequence.draft_state.page_tables[CacheGroup.DRAFT]
        while table.published_stop < num_tokens // self._page_size:
            index = table.published_stop
            self._allocator.prefix_index.insert(self._page_hash(sequence, index), table.pages[index])
            table.published_stop += 1

    def free(self, sequence: Sequence) -> None:
        """Release a sequence's draft state, if it has one. No step in flight may use it."""
        if sequence.draft_state is not None:
            for cache_group, table in sequence.draft_state.page_tables.items():
                self._ledger.allocator(cache_group).release(table.pages)
            sequence.draft_state = None

    def _page_hash(self, sequence: Sequence, index: int) -> bytes:
        """The key of a page. That of a head covers the token after the page too."""
        sequence.extend_page_hashes(self._page_size, index + 1)
        page_hash = sequence.page_hashes[index]
        if not self.is_head:
            return page_hash
        next_token_id = sequence.token_ids[(index + 1) * self._page_size]
        return hash_next_page([page_hash], [next_token_id], sequence.request.cache_salt)
