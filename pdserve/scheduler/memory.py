"""Which pages a sequence holds in each arena, from admission to release, and what it leaves in the cache."""

from collections import Counter
from collections.abc import Iterator, Mapping

from pdserve.scheduler.lookup import Hit, Lookup
from pdserve.scheduler.queue import SHARES
from pdserve.scheduler.sequence import Entry, Sequence, Snapshot, Span, Step
from pdserve.state.layout import Arena, Extent, Layout, pages_for
from pdserve.state.ledger import Ledger


def window_pages(layout: Layout, ahead: int) -> int:
    """The most that a sequence holds while this many of its tokens are being computed."""
    return pages_for(layout.window + ahead, layout.page_size) + 1


class Memory:
    def __init__(self, layout: Layout, ahead: int, headroom: int) -> None:
        """`ahead` is the most tokens of one sequence that steps in flight compute.

        Admission leaves every sequence room to grow by `headroom` tokens. Beyond that, preemption pays.
        """
        self._headroom_tokens = headroom
        self.ledger = Ledger(layout)
        self.lookup = Lookup(layout, self.ledger)
        self._layout, self._size, self._ahead = layout, layout.page_size, ahead

    def need(self, arena: Arena, length: int) -> int:
        """The most pages that a sequence holds on its way to this length."""
        pages = 1 if arena is Arena.SLOT else pages_for(length, self._size)
        return min(pages, window_pages(self._layout, self._ahead)) if arena is Arena.WINDOW else pages

    def needs(self, length: int) -> Counter[Arena]:
        return Counter({arena: self.need(arena, length) for arena in self.ledger})

    def fits(self, length: int, without: Mapping[Arena, int]) -> bool:
        return all(self.need(arena, length) <= stock.capacity - without[arena] for arena, stock in self.ledger.items())

    def over_half(self, pages: Mapping[Arena, int]) -> bool:
        return any(2 * count > self.ledger[arena].capacity for arena, count in pages.items())

    def is_little(self, pages: Mapping[Arena, int]) -> bool:
        """Whether a peer may have these beside its largest prompt, even if that has half of the pool."""
        return all(count <= max(1, self.ledger[arena].capacity // SHARES) for arena, count in pages.items())

    def admit(self, sequence: Sequence, others: list[Sequence], step: Step) -> bool:
        """Hold pages to compute it in, from the cache where it has them. The step prepares them."""
        for hit in self.lookup.to_compute(sequence):
            if self._hold(sequence, hit, others, self._first_stop(sequence, hit)):
                break
            if others:  # they will make room. Alone, it may only lack the room to copy.
                return False
        else:
            return False
        for arena, span in sequence.spans.items():
            if (source := hit.found[arena].copied) is not None:
                step.copies.append((arena, source, span.pages[span.borrowed - span.first]))
            elif arena is Arena.SLOT or sequence.request.blank:
                step.zeros += [(arena, page) for page in span.pages]
        return True

    def reserve(self, sequence: Sequence, others: list[Sequence]) -> list[Extent] | None:
        """Hold pages to receive it in, and say which to write. Ahead of a move, only those that can be cached."""
        hit, length = self.lookup.to_receive(sequence), len(sequence.tokens)
        if not self._hold(sequence, hit, others, length):
            return None
        starts = {
            arena: max(span.borrowed * self._size, self._layout.first_kept(arena, length))
            for arena, span in sequence.spans.items()
        }
        if (move := sequence.request.move) is not None and not move.whole:
            start, edge = starts.get(Arena.FULL, length), (length - 1) // self._size * self._size
            return [self.extent(sequence, Arena.FULL, start, edge)] if start < edge else []
        return [self.extent(sequence, arena, start, length) for arena, start in starts.items()]

    def spare(self, placed: list[Sequence]) -> Counter[Arena]:
        """The pages that are available beyond the headroom of these sequences. It may be negative."""
        spare: Counter[Arena] = Counter()
        for arena, stock in self.ledger.items():
            spare[arena] = stock.available - sum(self._headroom(each, arena, each.spans[arena]) for each in placed)
        return spare

    def demand(self, sequence: Sequence, *, received: bool) -> tuple[Counter[Arena], set[tuple[Arena, int]]]:
        """What `reserve` or `admit` would take of the spare pages, and the cached pages that it would share."""
        hit = self.lookup.to_receive(sequence) if received else next(self.lookup.to_compute(sequence))
        window_stop = len(sequence.tokens) if received else self._first_stop(sequence, hit)
        demand: Counter[Arena] = Counter()
        shared: set[tuple[Arena, int]] = set()
        for arena, span, pinned in self._spans(sequence, hit, window_stop):
            fresh = span.stop - span.borrowed + self._headroom(sequence, arena, span)
            demand[arena] = self.ledger[arena].cost(pinned, fresh)
            shared.update((arena, page) for page in pinned)
        return demand, shared

    def freed_by(self, sequence: Sequence, shared: set[tuple[Arena, int]]) -> Counter[Arena]:
        """The pages that would become spare if it were preempted, and the `shared` ones were held by another."""
        freed: Counter[Arena] = Counter()
        for arena, span in sequence.spans.items():
            pages = (page for page in span.pages if (arena, page) not in shared)
            freed[arena] = self.ledger[arena].held_once(pages) + self._headroom(sequence, arena, span)
        return freed

    def extent(self, sequence: Sequence, arena: Arena, start: int, stop: int) -> Extent:
        span = sequence.spans[arena]
        if arena is Arena.SLOT:
            return Extent(arena, 0, 1, list(span.pages))
        return Extent(arena, span.first * self._size, stop, span.pages).cut(start, stop, self._size)

    def lacks(self, sequence: Sequence, stop: int) -> dict[Arena, int]:
        """The pages that it must take before it can reach this length."""
        pages = pages_for(stop, self._size)
        return {a: pages - span.stop for a, span in sequence.spans.items() if pages > span.stop and a is not Arena.SLOT}

    def grow(self, sequence: Sequence, stop: int) -> bool:
        lacking = self.lacks(sequence, stop)
        if any(count > self.ledger[arena].available for arena, count in lacking.items()):
            return False
        for arena, count in lacking.items():
            sequence.spans[arena].pages += self.ledger[arena].take(count)
        return True

    def snapshot(self, sequence: Sequence, start: int, stop: int) -> Snapshot | None:
        """At the last page edge in these tokens from which the same prompt, or a longer one, could go on."""
        slots = self.ledger[Arena.SLOT]
        known = len(sequence.tokens)  # an overlapped step goes one token further
        pages = (stop if stop > known or sequence.generated else min(stop, known - 1)) // self._size
        if not slots.available or sequence.request.blank or pages * self._size <= start:
            return None
        if stop <= known:
            sequence.extend_keys(self._size, pages)
            if slots.index.get(sequence.keys[pages - 1]) is not None:
                return None
        return Snapshot(pages * self._size, *slots.take(1))

    def complete(self, entry: Entry) -> None:
        sequence, snapshot = entry.sequence, entry.snapshot
        if entry.stop > len(sequence.tokens):  # it ended before its token was known, so the state has no key
            if snapshot is not None:
                self.ledger[Arena.SLOT].release([snapshot.page])
            return
        if snapshot is not None:
            sequence.extend_keys(self._size, snapshot.tokens // self._size)
            slots, key = self.ledger[Arena.SLOT], sequence.keys[snapshot.tokens // self._size - 1]
            slots.index.insert(key, snapshot.page)
            slots.release([snapshot.page])
            if sequence.spare_snapshot is not None:
                slots.forget(sequence.spare_snapshot)
            # Snapshots are large, so a sequence leaves three: where it branches, and where prompt and answer end.
            lasting = (sequence.branch, (len(sequence.request.prompt) - 1) // self._size * self._size)
            sequence.spare_snapshot = None if snapshot.tokens in lasting else key
        self.advance(sequence, entry.stop)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Publish the pages that are now full, and let go of those that the window has left."""
        sequence.computed, sequence.known = computed, max(sequence.known, computed)
        sequence.launched = max(sequence.launched, computed)
        full = 0 if sequence.request.blank else computed // self._size
        sequence.extend_keys(self._size, full)
        for arena, span in sequence.spans.items():
            if arena is Arena.SLOT:
                continue
            if span.published < full:
                self.publish(sequence, arena, full)
            while span.first < self._layout.first_kept(arena, computed) // self._size:
                self.ledger[arena].release([span.pages.pop(0)])
                span.first += 1

    def publish(self, sequence: Sequence, arena: Arena, pages: int) -> None:
        span = sequence.spans[arena]
        sequence.extend_keys(self._size, pages)
        while span.published < pages:
            self.ledger[arena].index.insert(sequence.keys[span.published], span.pages[span.published - span.first])
            span.published += 1

    def uncache_suspect_state(self, sequence: Sequence) -> None:
        """For a sequence whose logits are not finite.

        Attention passes a NaN only to later tokens, so its cached pages are what any request would compute. A
        recurrence is scanned in chunks, and passes it to earlier tokens too, which other prompts may share.
        """
        if Arena.SLOT not in self.ledger:
            return
        for stock in self.ledger.values():
            for key in sequence.keys:
                stock.uncache(key)

    def release(self, sequence: Sequence) -> None:
        for arena, span in sequence.spans.items():
            self.ledger[arena].release(span.pages)
        sequence.spans, sequence.computed, sequence.launched = {}, 0, 0

    def _first_stop(self, sequence: Sequence, hit: Hit) -> int:
        """How far the steps that are in flight at once can take it."""
        return min(len(sequence.tokens), hit.tokens + self._ahead)

    def _spans(self, sequence: Sequence, hit: Hit, window_stop: int) -> Iterator[tuple[Arena, Span, list[int]]]:
        """For each arena: its span, with -1 for the pages that are yet to be taken, and the cached pages to retain."""
        for arena, (kept, shared, copied) in hit.found.items():
            first, stop = kept // self._size, self.need(arena, len(sequence.tokens))
            if arena is Arena.WINDOW:
                stop = pages_for(window_stop, self._size)
            borrowed, pinned = first + len(shared), shared if copied is None else [*shared, copied]
            # A first page that lacks the tokens before `kept` never enters the cache.
            span = Span(shared + [-1] * (stop - borrowed), first, borrowed, max(borrowed, pages_for(kept, self._size)))
            yield arena, span, pinned

    def _hold(self, sequence: Sequence, hit: Hit, others: list[Sequence], window_stop: int) -> bool:
        """Its whole need in every arena, or nothing. A window takes its later pages as it slides, out of headroom."""
        holds = list(self._spans(sequence, hit, window_stop))
        for arena, span, pinned in holds:
            headroom = sum(self._headroom(other, arena, other.spans[arena]) for other in others)
            headroom += self._headroom(sequence, arena, span) if others else 0
            if not self.ledger[arena].has_room(pinned, span.stop - span.borrowed + headroom):
                return False
        for arena, span, pinned in holds:
            self.ledger[arena].retain(pinned)
            span.pages[span.borrowed - span.first :] = self.ledger[arena].take(span.stop - span.borrowed)
            sequence.spans[arena] = span
        sequence.computed = sequence.launched = hit.tokens
        sequence.branch = hit.branch if self.ledger.keys() >= {Arena.FULL, Arena.SLOT} else 0
        return True

    def _headroom(self, sequence: Sequence, arena: Arena, span: Span) -> int:
        """How many more pages it may hold at once, before it has grown by its headroom."""
        if arena is Arena.SLOT:
            return 0
        length = len(sequence.tokens)
        rest = pages_for(length + min(sequence.remaining, self._headroom_tokens), self._size) - span.stop
        if arena is Arena.FULL:
            return max(0, rest)  # an overlapped step holds a page for a token that it has yet to get
        ahead = self._ahead if span.stop < pages_for(length - 1, self._size) else 1
        own = span.stop - max(span.first, span.borrowed)  # leaving a borrowed page may free nothing
        return max(0, min(rest, window_pages(self._layout, ahead) - own))
