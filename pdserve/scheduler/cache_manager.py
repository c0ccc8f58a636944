"""Which pages a sequence holds in each arena, from admission to release, and what it leaves in the cache."""

from collections import Counter
from collections.abc import Iterator, Mapping

from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.prefix_match import PrefixMatch, PrefixMatcher
from pdserve.scheduler.sequence import PageTable, RecurrentSnapshot, ScheduledSequence, SchedulerOutput, Sequence
from pdserve.state.layout import CacheGroup, Extent, StateLayout, pages_for
from pdserve.state.ledger import Ledger


def max_window_pages(layout: StateLayout, ahead: int) -> int:
    """The most that a sequence holds while this many of its tokens are being computed."""
    return pages_for(layout.window + ahead, layout.page_size) + 1


class CacheManager:
    def __init__(self, layout: StateLayout, ahead: int, headroom: int) -> None:
        """`ahead` is the most tokens of one sequence that steps in flight compute.

        Admission leaves every sequence room to grow by `headroom` tokens. Beyond that, preemption pays.
        """
        self._headroom_tokens = headroom
        self.ledger = Ledger(layout)
        self.prefix_matcher = PrefixMatcher(layout, self.ledger)
        self._layout, self._size, self._ahead = layout, layout.page_size, ahead

    def pages_needed_in(self, arena: CacheGroup, length: int) -> int:
        """The most pages that a sequence holds on its way to this length."""
        pages = 1 if arena is CacheGroup.RECURRENT else pages_for(length, self._size)
        return min(pages, max_window_pages(self._layout, self._ahead)) if arena is CacheGroup.WINDOW else pages

    def pages_needed(self, length: int) -> Counter[CacheGroup]:
        return Counter({arena: self.pages_needed_in(arena, length) for arena in self.ledger})

    def fits(self, length: int, without: Mapping[CacheGroup, int]) -> bool:
        return all(
            self.pages_needed_in(arena, length) <= stock.capacity - without[arena]
            for arena, stock in self.ledger.items()
        )

    def exceeds_half_of_pool(self, pages: Mapping[CacheGroup, int]) -> bool:
        return any(2 * count > self.ledger[arena].capacity for arena, count in pages.items())

    def is_small_share(self, pages: Mapping[CacheGroup, int]) -> bool:
        """Whether a peer may have these beside its largest prompt, even if that has half of the pool."""
        return all(count <= max(1, self.ledger[arena].capacity // NUM_FAIR_SHARES) for arena, count in pages.items())

    def allocate_for_compute(self, sequence: Sequence, others: list[Sequence], step: SchedulerOutput) -> bool:
        """Hold pages to compute it in, from the cache where it has them. The step prepares them."""
        for hit in self.prefix_matcher.matches_for_compute(sequence):
            if self._hold(sequence, hit, others, self._first_stop(sequence, hit)):
                break
            if others:  # they will make room. Alone, it may only lack the room to copy.
                return False
        else:
            return False
        for arena, span in sequence.page_tables.items():
            if (source := hit.pages[arena].to_copy) is not None:
                step.pages_to_copy.append((arena, source, span.pages[span.shared_stop - span.start]))
            elif arena is CacheGroup.RECURRENT or sequence.request.fake_transfer:
                step.pages_to_zero += [(arena, page) for page in span.pages]
        return True

    def allocate_for_receive(self, sequence: Sequence, others: list[Sequence]) -> list[Extent] | None:
        """Hold pages to receive it in, and say which to write. Ahead of a move, only those that can be cached."""
        hit, length = self.prefix_matcher.match_for_receive(sequence), len(sequence.token_ids)
        if not self._hold(sequence, hit, others, length):
            return None
        starts = {
            arena: max(span.shared_stop * self._size, self._layout.first_needed_token(arena, length))
            for arena, span in sequence.page_tables.items()
        }
        if (move := sequence.request.migration) is not None and not move.is_cutover:
            start, edge = starts.get(CacheGroup.FULL, length), (length - 1) // self._size * self._size
            return [self.extent(sequence, CacheGroup.FULL, start, edge)] if start < edge else []
        return [self.extent(sequence, arena, start, length) for arena, start in starts.items()]

    def spare_pages(self, placed: list[Sequence]) -> Counter[CacheGroup]:
        """The pages that are available beyond the headroom of these sequences. It may be negative."""
        spare: Counter[CacheGroup] = Counter()
        for arena, stock in self.ledger.items():
            spare[arena] = stock.num_available - sum(
                self._headroom(each, arena, each.page_tables[arena]) for each in placed
            )
        return spare

    def admission_cost(
        self, sequence: Sequence, *, received: bool
    ) -> tuple[Counter[CacheGroup], set[tuple[CacheGroup, int]]]:
        """What `reserve` or `admit` would take of the spare pages, and the cached pages that it would share."""
        hit = (
            self.prefix_matcher.match_for_receive(sequence)
            if received
            else next(self.prefix_matcher.matches_for_compute(sequence))
        )
        window_stop = len(sequence.token_ids) if received else self._first_stop(sequence, hit)
        demand: Counter[CacheGroup] = Counter()
        shared: set[tuple[CacheGroup, int]] = set()
        for arena, span, pinned in self._spans(sequence, hit, window_stop):
            fresh = span.stop - span.shared_stop + self._headroom(sequence, arena, span)
            demand[arena] = self.ledger[arena].cost(pinned, fresh)
            shared.update((arena, page) for page in pinned)
        return demand, shared

    def pages_freed_by(self, sequence: Sequence, shared: set[tuple[CacheGroup, int]]) -> Counter[CacheGroup]:
        """The pages that would become spare if it were preempted, and the `shared` ones were held by another."""
        freed: Counter[CacheGroup] = Counter()
        for arena, span in sequence.page_tables.items():
            pages = (page for page in span.pages if (arena, page) not in shared)
            freed[arena] = self.ledger[arena].count_held_once(pages) + self._headroom(sequence, arena, span)
        return freed

    def extent(self, sequence: Sequence, arena: CacheGroup, start: int, stop: int) -> Extent:
        span = sequence.page_tables[arena]
        if arena is CacheGroup.RECURRENT:
            return Extent(arena, 0, 1, list(span.pages))
        return Extent(arena, span.start * self._size, stop, span.pages).cut(start, stop, self._size)

    def missing_pages(self, sequence: Sequence, stop: int) -> dict[CacheGroup, int]:
        """The pages that it must take before it can reach this length."""
        pages = pages_for(stop, self._size)
        return {
            a: pages - span.stop
            for a, span in sequence.page_tables.items()
            if pages > span.stop and a is not CacheGroup.RECURRENT
        }

    def grow(self, sequence: Sequence, stop: int) -> bool:
        lacking = self.missing_pages(sequence, stop)
        if any(count > self.ledger[arena].num_available for arena, count in lacking.items()):
            return False
        for arena, count in lacking.items():
            sequence.page_tables[arena].pages += self.ledger[arena].allocate(count)
        return True

    def allocate_snapshot(self, sequence: Sequence, start: int, stop: int) -> RecurrentSnapshot | None:
        """At the last page edge in these tokens from which the same prompt, or a longer one, could go on."""
        slots = self.ledger[CacheGroup.RECURRENT]
        known = len(sequence.token_ids)  # an overlapped step goes one token further
        pages = (stop if stop > known or sequence.num_output_tokens else min(stop, known - 1)) // self._size
        if not slots.num_available or sequence.request.fake_transfer or pages * self._size <= start:
            return None
        if stop <= known:
            sequence.extend_page_hashes(self._size, pages)
            if slots.prefix_index.get(sequence.page_hashes[pages - 1]) is not None:
                return None
        return RecurrentSnapshot(pages * self._size, *slots.allocate(1))

    def complete(self, entry: ScheduledSequence) -> None:
        sequence, snapshot = entry.sequence, entry.snapshot
        if entry.stop > len(sequence.token_ids):  # it ended before its token was known, so the state has no key
            if snapshot is not None:
                self.ledger[CacheGroup.RECURRENT].release([snapshot.page])
            return
        if snapshot is not None:
            sequence.extend_page_hashes(self._size, snapshot.num_tokens // self._size)
            slots, key = self.ledger[CacheGroup.RECURRENT], sequence.page_hashes[snapshot.num_tokens // self._size - 1]
            slots.prefix_index.insert(key, snapshot.page)
            slots.release([snapshot.page])
            if sequence.transient_snapshot_hash is not None:
                slots.evict(sequence.transient_snapshot_hash)
            # Snapshots are large, so a sequence leaves three: where it branches, and where prompt and answer end.
            lasting = (sequence.branch_point, (len(sequence.request.prompt) - 1) // self._size * self._size)
            sequence.transient_snapshot_hash = None if snapshot.num_tokens in lasting else key
        self.advance(sequence, entry.stop)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publish the pages that are now full, and let go of those that the window has left."""
        sequence.num_computed_tokens, sequence.max_computed_tokens = (
            computed,
            max(sequence.max_computed_tokens, computed),
        )
        sequence.num_launched_tokens = max(sequence.num_launched_tokens, computed)
        full = 0 if sequence.request.fake_transfer else computed // self._size
        sequence.extend_page_hashes(self._size, full)
        for arena, span in sequence.page_tables.items():
            if arena is CacheGroup.RECURRENT:
                continue
            if span.published_stop < full:
                self.publish(sequence, arena, full)
            while span.start < self._layout.first_needed_token(arena, computed) // self._size:
                self.ledger[arena].release([span.pages.pop(0)])
                span.start += 1

    def publish(self, sequence: Sequence, arena: CacheGroup, pages: int) -> None:
        span = sequence.page_tables[arena]
        sequence.extend_page_hashes(self._size, pages)
        while span.published_stop < pages:
            self.ledger[arena].prefix_index.insert(
                sequence.page_hashes[span.published_stop], span.pages[span.published_stop - span.start]
            )
            span.published_stop += 1

    def uncache_suspect_state(self, sequence: Sequence) -> None:
        """For a sequence whose logits are not finite.

        Attention passes a NaN only to later tokens, so its cached pages are what any request would compute. A
        recurrence is scanned in chunks, and passes it to earlier tokens too, which other prompts may share.
        """
        if CacheGroup.RECURRENT not in self.ledger:
            return
        for stock in self.ledger.values():
            for key in sequence.page_hashes:
                stock.uncache(key)

    def free(self, sequence: Sequence) -> None:
        for arena, span in sequence.page_tables.items():
            self.ledger[arena].release(span.pages)
        sequence.page_tables, sequence.num_computed_tokens, sequence.num_launched_tokens = {}, 0, 0

    def _first_stop(self, sequence: Sequence, hit: PrefixMatch) -> int:
        """How far the steps that are in flight at once can take it."""
        return min(len(sequence.token_ids), hit.num_tokens + self._ahead)

    def _spans(
        self, sequence: Sequence, hit: PrefixMatch, window_stop: int
    ) -> Iterator[tuple[CacheGroup, PageTable, list[int]]]:
        """For each arena: its span, with -1 for the pages that are yet to be taken, and the cached pages to retain."""
        for arena, (kept, shared, copied) in hit.pages.items():
            first, stop = kept // self._size, self.pages_needed_in(arena, len(sequence.token_ids))
            if arena is CacheGroup.WINDOW:
                stop = pages_for(window_stop, self._size)
            borrowed, pinned = first + len(shared), shared if copied is None else [*shared, copied]
            # A first page that lacks the tokens before `kept` never enters the cache.
            span = PageTable(
                shared + [-1] * (stop - borrowed), first, borrowed, max(borrowed, pages_for(kept, self._size))
            )
            yield arena, span, pinned

    def _hold(self, sequence: Sequence, hit: PrefixMatch, others: list[Sequence], window_stop: int) -> bool:
        """Its whole need in every arena, or nothing. A window takes its later pages as it slides, out of headroom."""
        holds = list(self._spans(sequence, hit, window_stop))
        for arena, span, pinned in holds:
            headroom = sum(self._headroom(other, arena, other.page_tables[arena]) for other in others)
            headroom += self._headroom(sequence, arena, span) if others else 0
            if not self.ledger[arena].has_room(pinned, span.stop - span.shared_stop + headroom):
                return False
        for arena, span, pinned in holds:
            self.ledger[arena].retain(pinned)
            span.pages[span.shared_stop - span.start :] = self.ledger[arena].allocate(span.stop - span.shared_stop)
            sequence.page_tables[arena] = span
        sequence.num_computed_tokens = sequence.num_launched_tokens = hit.num_tokens
        sequence.branch_point = hit.branch_point if self.ledger.keys() >= {CacheGroup.FULL, CacheGroup.RECURRENT} else 0
        return True

    def _headroom(self, sequence: Sequence, arena: CacheGroup, span: PageTable) -> int:
        """How many more pages it may hold at once, before it has grown by its headroom."""
        if arena is CacheGroup.RECURRENT:
            return 0
        length = len(sequence.token_ids)
        rest = pages_for(length + min(sequence.num_remaining_tokens, self._headroom_tokens), self._size) - span.stop
        if arena is CacheGroup.FULL:
            return max(0, rest)  # an overlapped step holds a page for a token that it has yet to get
        ahead = self._ahead if span.stop < pages_for(length - 1, self._size) else 1
        own = span.stop - max(span.start, span.shared_stop)  # leaving a borrowed page may free nothing
        return max(0, min(rest, max_window_pages(self._layout, ahead) - own))
