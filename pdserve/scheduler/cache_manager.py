"""The KV cache manager: which pages a sequence holds in each cache group, and what it leaves in the prefix cache.

A sequence gets the pages for its whole prompt at once, when it is admitted. It then grows page by page as it decodes.
Each page that fills up is published to the prefix cache, where it stays after the sequence has freed it.

Admission leaves every sequence *headroom*: pages that stay available, so that it can grow for a while before anything
must be preempted. A sliding window also takes its later pages out of that, as it slides.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.output import RecurrentSnapshot, ScheduledSequence, SchedulerOutput
from pdserve.scheduler.prefix_match import PrefixMatch, PrefixMatcher
from pdserve.scheduler.sequence import DraftState, PageTable, Sequence
from pdserve.scheduler.speculation.draft_cache import DraftCacheManager
from pdserve.state.layout import CacheGroup, Extent, StateLayout, pages_for
from pdserve.state.ledger import Ledger

UNALLOCATED = -1


def max_window_pages(layout: StateLayout, num_tokens_in_flight: int) -> int:
    """The most sliding-window pages that a sequence holds while this many of its tokens are being computed."""
    return pages_for(layout.window + num_tokens_in_flight, layout.page_size) + 1


class _PlannedAllocation(NamedTuple):
    """What a sequence would get in one cache group if it were admitted."""

    cache_group: CacheGroup
    table: PageTable  # with UNALLOCATED for each private page
    cached_pages: list[int]  # to be retained: those that it shares, and any that it copies


class CacheManager:
    """Allocates the pages of one replica's KV cache to sequences."""

    def __init__(self, layout: StateLayout, max_tokens_in_flight: int, headroom_tokens: int) -> None:
        """`max_tokens_in_flight` is the most tokens of one sequence that the steps in flight compute together."""
        self.ledger = Ledger(layout)
        self.draft_cache = DraftCacheManager(layout, self.ledger) if layout.draft_cache_groups else None
        self.prefix_matcher = PrefixMatcher(layout, self.ledger, self.draft_cache)
        self._layout = layout
        self._page_size = layout.page_size
        self._max_tokens_in_flight = max_tokens_in_flight
        self._headroom_tokens = headroom_tokens

    # Sizes.

    def pages_needed_in(self, cache_group: CacheGroup, num_tokens: int) -> int:
        """The most pages of one cache group that a sequence holds on its way to this length."""
        if cache_group is CacheGroup.RECURRENT:
            return 1
        num_pages = pages_for(num_tokens, self._page_size)
        if cache_group is CacheGroup.WINDOW:
            return min(num_pages, max_window_pages(self._layout, self._max_tokens_in_flight))
        return num_pages

    def pages_needed(self, num_tokens: int) -> Counter[CacheGroup]:
        """The most pages of each cache group that a sequence holds on its way to this length."""
        return Counter({cache_group: self.pages_needed_in(cache_group, num_tokens) for cache_group in self.ledger})

    def fits(self, num_tokens: int, unusable: Mapping[CacheGroup, int]) -> bool:
        """Whether a sequence of this length fits in the pool alone, if so many pages of it cannot be used."""
        return all(
            self.pages_needed_in(cache_group, num_tokens) <= allocator.capacity - unusable[cache_group]
            for cache_group, allocator in self.ledger.items()
        )

    def could_fit(self, sequence: Sequence) -> bool:
        """False while so many pages are quarantined that waiting for free ones is pointless."""
        quarantined = {cache_group: allocator.num_quarantined for cache_group, allocator in self.ledger.items()}
        return self.fits(len(sequence.token_ids), quarantined)

    def exceeds_half_of_pool(self, num_pages: Mapping[CacheGroup, int]) -> bool:
        """Whether these are more than half of the pages of some cache group."""
        return any(2 * count > self.ledger[cache_group].capacity for cache_group, count in num_pages.items())

    def is_small_share(self, num_pages: Mapping[CacheGroup, int]) -> bool:
        """Whether these are so few that a peer may have them beside a prompt that takes half of the pool."""
        return all(
            count <= max(1, self.ledger[cache_group].capacity // NUM_FAIR_SHARES)
            for cache_group, count in num_pages.items()
        )

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """The tokens of a waiting sequence that follow its best match in the prefix cache."""
        match = next(self.prefix_matcher.matches_for_compute(sequence))
        return len(sequence.token_ids) - match.num_tokens

    # Admission. `others` are the sequences that already hold pages.

    def allocate_for_compute(self, sequence: Sequence, others: list[Sequence], output: SchedulerOutput) -> bool:
        """Give a sequence the pages for all its tokens, from the prefix cache where it has them.

        Returns False if they do not fit. Otherwise `output` is told which pages its step must first copy or zero.
        """
        for match in self.prefix_matcher.matches_for_compute(sequence):
            if self._allocate(sequence, match, others, self._first_window_stop(sequence, match)):
                self._prepare_pages(sequence, match, output)
                if self.draft_cache is not None and sequence.uses_drafter:
                    self.draft_cache.on_admitted(sequence, output)
                return True
            # Others will free pages. A sequence that is alone may only lack those to copy to, and tries a lesser match.
            if others:
                break
        return False

    def allocate_for_receive(self, sequence: Sequence, others: list[Sequence]) -> list[Extent] | None:
        """Give a sequence the pages that a sender will fill, and return the extents to write. None if it cannot fit."""
        num_tokens = len(sequence.token_ids)
        match = self.prefix_matcher.match_for_receive(sequence)
        if not self._allocate(sequence, match, others, num_tokens):
            return None

        first_missing = {}
        for cache_group, table in sequence.page_tables.items():
            first_needed = self._layout.first_needed_token(cache_group, num_tokens)
            first_missing[cache_group] = max(table.shared_stop * self._page_size, first_needed)

        migration = sequence.request.migration
        if migration is not None and not migration.is_cutover:
            # The copy ahead of a cutover only fills the prefix cache, so it brings only full pages of full attention.
            start = first_missing.get(CacheGroup.FULL, num_tokens)
            stop = self._last_shareable_edge(num_tokens)
            return [self.extent(sequence, CacheGroup.FULL, start, stop)] if start < stop else []
        return [self.extent(sequence, cache_group, start, num_tokens) for cache_group, start in first_missing.items()]

    def share_draft_state(self, sequence: Sequence, num_choices: int) -> list[DraftState | None]:
        """A draft state for each choice of a prompt that forks. They hold its pages while the choices wait."""
        if self.draft_cache is None or sequence.draft_state is None:
            return [None] * num_choices
        return [self.draft_cache.share(sequence.draft_state) for _ in range(num_choices)]

    def _allocate(self, sequence: Sequence, match: PrefixMatch, others: list[Sequence], window_stop: int) -> bool:
        """Take a sequence's whole need in every cache group, or nothing. A window gets pages up to `window_stop`."""
        planned = self._plan_allocation(sequence, match, window_stop)
        for cache_group, table, cached_pages in planned:
            headroom = self._total_headroom(others, cache_group)
            if others:  # a sequence that is alone needs none, since nothing could be preempted for it
                headroom += self._headroom(sequence, cache_group, table)
            if not self.ledger[cache_group].fits(cached_pages, table.num_private_pages + headroom):
                return False

        for cache_group, table, cached_pages in planned:
            allocator = self.ledger[cache_group]
            allocator.retain(cached_pages)  # first, or allocating might evict them
            num_shared = table.shared_stop - table.start
            table.pages[num_shared:] = allocator.allocate(table.num_private_pages)
            sequence.page_tables[cache_group] = table
        sequence.num_computed_tokens = match.num_tokens
        sequence.num_launched_tokens = match.num_tokens
        is_hybrid = CacheGroup.FULL in self.ledger and len(self.ledger) > 1
        sequence.branch_point = match.branch_point if is_hybrid else 0
        return True

    def _plan_allocation(self, sequence: Sequence, match: PrefixMatch, window_stop: int) -> list[_PlannedAllocation]:
        """The page tables that a sequence would get from a match, without taking any page."""
        planned = []
        for cache_group, (first_token, shared, to_copy) in match.pages.items():
            start = first_token // self._page_size
            shared_stop = start + len(shared)
            if cache_group is CacheGroup.WINDOW:
                stop = pages_for(window_stop, self._page_size)
            else:
                stop = self.pages_needed_in(cache_group, len(sequence.token_ids))
            # A first page that lacks the tokens before `first_token` must never be published.
            published_stop = max(shared_stop, pages_for(first_token, self._page_size))
            table = PageTable(shared + [UNALLOCATED] * (stop - shared_stop), start, shared_stop, published_stop)
            cached_pages = shared if to_copy is None else [*shared, to_copy]
            planned.append(_PlannedAllocation(cache_group, table, cached_pages))
        return planned

    def _first_window_stop(self, sequence: Sequence, match: PrefixMatch) -> int:
        """The position that a sequence can reach before its first step completes, and its window first slides."""
        return min(len(sequence.token_ids), match.num_tokens + self._max_tokens_in_flight)

    def _prepare_pages(self, sequence: Sequence, match: PrefixMatch, output: SchedulerOutput) -> None:
        """Have the step fill the private pages that it reads before it writes them."""
        for cache_group, table in sequence.page_tables.items():
            source = match.pages[cache_group].to_copy
            if source is not None:
                first_private = table.pages[table.shared_stop - table.start]
                output.pages_to_copy.append((cache_group, source, first_private))
            elif cache_group is CacheGroup.RECURRENT or sequence.request.fake_transfer:
                output.pages_to_zero += [(cache_group, page) for page in table.pages]

    def _headroom(self, sequence: Sequence, cache_group: CacheGroup, table: PageTable) -> int:
        """How many more pages a sequence may hold at once, until it has grown by its headroom in tokens."""
        if cache_group is CacheGroup.RECURRENT:
            return 0
        num_tokens = len(sequence.token_ids)
        num_growth_tokens = min(sequence.num_remaining_tokens, self._headroom_tokens)
        num_pages = pages_for(num_tokens + num_growth_tokens, self._page_size) - table.stop
        if cache_group is CacheGroup.WINDOW:
            # A window frees old pages as it takes new ones, though leaving a shared page may free nothing.
            is_prefilling = table.stop < pages_for(num_tokens - 1, self._page_size)
            most_at_once = max_window_pages(self._layout, self._max_tokens_in_flight if is_prefilling else 1)
            num_pages = min(num_pages, most_at_once - table.num_private_pages)
        return max(0, num_pages)  # an overlapped step holds a page for a token that the sequence has yet to get

    def _total_headroom(self, holders: list[Sequence], cache_group: CacheGroup) -> int:
        return sum(self._headroom(holder, cache_group, holder.page_tables[cache_group]) for holder in holders)

    # Estimates, by which the policy chooses victims. They change nothing.

    def spare_pages(self, holders: list[Sequence]) -> Counter[CacheGroup]:
        """The pages that are available beyond the headroom of these sequences. A count may be negative."""
        spare: Counter[CacheGroup] = Counter()
        for cache_group, allocator in self.ledger.items():
            spare[cache_group] = allocator.num_available - self._total_headroom(holders, cache_group)
        return spare

    def admission_cost(
        self, sequence: Sequence, *, received: bool
    ) -> tuple[Counter[CacheGroup], set[tuple[CacheGroup, int]]]:
        """The spare pages that allocating for a sequence would take, and the cached pages that it would share."""
        if received:
            match = self.prefix_matcher.match_for_receive(sequence)
            window_stop = len(sequence.token_ids)
        else:
            match = next(self.prefix_matcher.matches_for_compute(sequence))
            window_stop = self._first_window_stop(sequence, match)
        cost: Counter[CacheGroup] = Counter()
        shared: set[tuple[CacheGroup, int]] = set()
        for cache_group, table, cached_pages in self._plan_allocation(sequence, match, window_stop):
            num_new = table.num_private_pages + self._headroom(sequence, cache_group, table)
            cost[cache_group] = self.ledger[cache_group].cost(cached_pages, num_new)
            shared.update((cache_group, page) for page in cached_pages)
        return cost, shared

    def pages_freed_by(self, sequence: Sequence, shared: set[tuple[CacheGroup, int]]) -> Counter[CacheGroup]:
        """The pages that would become spare if a sequence were preempted, for one that then holds the `shared` ones."""
        freed: Counter[CacheGroup] = Counter()
        for cache_group, table in sequence.page_tables.items():
            unshared = (page for page in table.pages if (cache_group, page) not in shared)
            num_released = self.ledger[cache_group].count_held_once(unshared)
            freed[cache_group] = num_released + self._headroom(sequence, cache_group, table)
        return freed

    # Before a step.

    def missing_pages(self, sequence: Sequence, num_tokens: int) -> dict[CacheGroup, int]:
        """How many more pages a sequence needs to reach this length, for each cache group in which it needs any."""
        num_pages = pages_for(num_tokens, self._page_size)
        missing: dict[CacheGroup, int] = {}
        for cache_group, table in sequence.page_tables.items():
            if num_pages > table.stop and cache_group is not CacheGroup.RECURRENT:
                missing[cache_group] = num_pages - table.stop
        return missing

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Allocate all the pages that a sequence lacks to reach this length, or return False and allocate none."""
        missing = self.missing_pages(sequence, num_tokens)
        if not missing:
            return True
        if any(count > self.ledger[cache_group].num_available for cache_group, count in missing.items()):
            return False
        for cache_group, count in missing.items():
            sequence.page_tables[cache_group].pages += self.ledger[cache_group].allocate(count)
        return True

    def allocate_snapshot(self, sequence: Sequence, start: int, stop: int) -> RecurrentSnapshot | None:
        """A page for a snapshot of the recurrent state, if a step from `start` to `stop` is to take one.

        It is taken at the step's last page edge from which the same prompt, or a longer one, could go on.
        """
        allocator = self.ledger[CacheGroup.RECURRENT]
        if not allocator.num_available or sequence.request.fake_transfer:
            return None
        num_known_tokens = len(sequence.token_ids)
        has_unknown_tokens = stop > num_known_tokens  # a future token, or drafts
        if not has_unknown_tokens and not sequence.num_output_tokens:
            stop = min(stop, num_known_tokens - 1)  # a repeat of the prompt must compute its last token
        num_pages = stop // self._page_size
        if num_pages * self._page_size <= start:
            return None
        if not has_unknown_tokens:  # or its hash cannot be known yet
            sequence.extend_page_hashes(self._page_size, num_pages)
            if allocator.prefix_index.get(sequence.page_hashes[num_pages - 1]) is not None:
                return None
        [page] = allocator.allocate(1)
        return RecurrentSnapshot(num_pages * self._page_size, page)

    def extent(self, sequence: Sequence, cache_group: CacheGroup, start: int, stop: int) -> Extent:
        """Where the state of a sequence's tokens from `start` to `stop` lies. Recurrent state is always one page."""
        table = sequence.page_tables[cache_group]
        if cache_group is CacheGroup.RECURRENT:
            return Extent(cache_group, 0, 1, list(table.pages))
        whole_table = Extent(cache_group, table.start * self._page_size, stop, table.pages)
        return whole_table.cut(start, stop, self._page_size)

    # After a step.

    def complete(self, entry: ScheduledSequence) -> None:
        """Record that a step has computed a sequence's tokens, and taken any snapshot. Drafts are settled later."""
        sequence = entry.sequence
        if entry.draft_token_ids:
            sequence.num_launched_tokens = entry.start + 1
            self.advance(sequence, entry.start + 1)
        elif entry.stop > len(sequence.token_ids):
            # It finished before its future token was known, so the state that this step computed has no hash.
            self.complete_snapshot(entry, entry.start)
        else:
            self.complete_snapshot(entry, entry.stop)
            self.advance(sequence, entry.stop)

    def complete_snapshot(self, entry: ScheduledSequence, num_kept_tokens: int) -> None:
        """Publish a step's snapshot, if it took one within the tokens whose state the sequence keeps."""
        if entry.snapshot is None:
            return
        if entry.snapshot.num_tokens <= num_kept_tokens:
            self._publish_snapshot(entry.sequence, entry.snapshot)
        else:
            self.ledger[CacheGroup.RECURRENT].release([entry.snapshot.page])

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Set how far a sequence is computed. Publish the pages that are full, and free those behind its window."""
        sequence.num_computed_tokens = num_computed_tokens
        sequence.max_computed_tokens = max(sequence.max_computed_tokens, num_computed_tokens)
        sequence.num_launched_tokens = max(sequence.num_launched_tokens, num_computed_tokens)
        num_full_pages = 0 if sequence.request.fake_transfer else num_computed_tokens // self._page_size
        sequence.extend_page_hashes(self._page_size, num_full_pages)
        for cache_group, table in sequence.page_tables.items():
            if table.published_stop < num_full_pages and cache_group is not CacheGroup.RECURRENT:
                self.publish(sequence, cache_group, num_full_pages)
            if cache_group is CacheGroup.WINDOW:
                self._slide_window(sequence, table)

    def publish(self, sequence: Sequence, cache_group: CacheGroup, num_pages: int) -> None:
        """Enter a sequence's first `num_pages` pages in the prefix cache, as far as they are not there yet."""
        table = sequence.page_tables[cache_group]
        prefix_index = self.ledger[cache_group].prefix_index
        sequence.extend_page_hashes(self._page_size, num_pages)
        while table.published_stop < num_pages:
            index = table.published_stop
            prefix_index.insert(sequence.page_hashes[index], table.pages[index - table.start])
            table.published_stop += 1

    def _slide_window(self, sequence: Sequence, table: PageTable) -> None:
        """Release the pages that lie wholly before the window.

        Those from which another prompt is likely to go on stay cached longer than those that it has merely passed.
        """
        while table.start < self._first_window_page(sequence.num_computed_tokens):
            is_lasting = table.start < table.shared_stop or any(
                self._first_window_page(edge) <= table.start < edge // self._page_size
                for edge in self._lasting_edges(sequence)
            )
            self.ledger[CacheGroup.WINDOW].release([table.pages.pop(0)], passed=not is_lasting)
            table.start += 1

    def _first_window_page(self, num_tokens: int) -> int:
        return self._layout.first_needed_token(CacheGroup.WINDOW, num_tokens) // self._page_size

    def turn_edge(self, sequence: Sequence) -> int:
        """The last page edge of a prompt that the next turn of its chat surely has too."""
        request = sequence.request
        return (len(request.prompt) - max(1, request.num_transient_tokens)) // self._page_size * self._page_size

    def _lasting_edges(self, sequence: Sequence) -> tuple[int, ...]:
        """Where other prompts are likely to go on from a sequence: at its branch point, and at its prompt's end."""
        return sequence.branch_point, self.turn_edge(sequence), self._last_shareable_edge(len(sequence.request.prompt))

    def needs_turn_snapshot(self, sequence: Sequence) -> bool:
        """Whether the snapshot at a prompt's last page edge would include tokens that the next turn may not have."""
        return self.turn_edge(sequence) < self._last_shareable_edge(len(sequence.request.prompt))

    def _publish_snapshot(self, sequence: Sequence, snapshot: RecurrentSnapshot) -> None:
        """Hand a snapshot to the prefix cache, under the hash of the page at whose end it was taken."""
        allocator = self.ledger[CacheGroup.RECURRENT]
        num_pages = snapshot.num_tokens // self._page_size
        sequence.extend_page_hashes(self._page_size, num_pages)
        page_hash = sequence.page_hashes[num_pages - 1]
        allocator.prefix_index.insert(page_hash, snapshot.page)
        allocator.release([snapshot.page])

        # Snapshots are large, so a sequence leaves only those at its lasting edges, and its latest, which in the end is
        # that of its answer.
        if sequence.transient_snapshot_hash is not None:
            allocator.evict(sequence.transient_snapshot_hash)
        is_lasting = snapshot.num_tokens in self._lasting_edges(sequence)
        sequence.transient_snapshot_hash = None if is_lasting else page_hash

    def _last_shareable_edge(self, num_tokens: int) -> int:
        """The last page edge before the last of so many tokens: the longest prefix that the cache can supply."""
        return (num_tokens - 1) // self._page_size * self._page_size

    # The end of a sequence.

    def uncache_suspect_state(self, sequence: Sequence) -> None:
        """Take out of the prefix cache whatever a sequence whose logits are not finite may have spoiled.

        Attention passes a NaN only to later tokens, so its cached pages are what any request would compute. A
        recurrence is scanned in chunks, and passes it to earlier tokens too, which other prompts may share.
        """
        if CacheGroup.RECURRENT not in self.ledger:
            return
        for allocator in self.ledger.values():
            for page_hash in sequence.page_hashes:
                allocator.uncache(page_hash)

    def free(self, sequence: Sequence) -> None:
        """Release all of a sequence's pages. Those that it has published stay cached until they are evicted."""
        for cache_group, table in sequence.page_tables.items():
            self.ledger[cache_group].release(table.pages)
        if self.draft_cache is not None:
            self.draft_cache.free(sequence)
        sequence.page_tables = {}
        sequence.num_computed_tokens = 0
        sequence.num_launched_tokens = 0
