"""How much of the batch and of the pool each request group holds, and so which group must give way to another."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.sequence import Sequence
from pdserve.state.layout import CacheGroup
from pdserve.state.ledger import Ledger

NUM_POOL_SHARES = 4
"""The pool has fewer and larger shares than the batch, since a long sequence costs much to recompute."""


class FairShares:
    """A tally of what each request group holds at one moment. `add` and `remove` change only the tally.

    A group may use all that is free. While others wait, it is sure only of its share of the batch or of the pool.
    """

    def __init__(self, holders: Iterable[Sequence], ledger: Ledger, max_running: int) -> None:
        """`holders` are the sequences that hold pages and a place in the batch."""
        self._ledger = ledger
        self._places_per_share = max(1, max_running // NUM_FAIR_SHARES)
        self._sequences: defaultdict[int, list[Sequence]] = defaultdict(list)  # by group, oldest first
        self._usage: dict[int, float] = {}  # by group, computed when first asked for
        for sequence in holders:
            self._sequences[sequence.request.group_id].append(sequence)

    def usage(self, group_id: int) -> float:
        """What a group holds, as a multiple of its share: of places or of pages, whichever is more."""
        if group_id not in self._usage:
            self._usage[group_id] = self._usage_of(self._sequences.get(group_id, []))
        return self._usage[group_id]

    def has_share(self, group_id: int) -> bool:
        """Whether a group holds at least its share."""
        return self.usage(group_id) >= 1

    def is_over_share(self, num_pages: Mapping[CacheGroup, int]) -> bool:
        """Whether these pages alone are more than a share of some cache group."""
        return any(
            count * NUM_POOL_SHARES > self._ledger[cache_group].capacity for cache_group, count in num_pages.items()
        )

    def add(self, sequence: Sequence) -> None:
        """Count a sequence as if it had been admitted."""
        self._sequences[sequence.request.group_id].append(sequence)
        self._usage.pop(sequence.request.group_id, None)

    def remove(self, sequence: Sequence) -> None:
        """Count a sequence as if it had been preempted."""
        self._sequences[sequence.request.group_id].remove(sequence)
        self._usage.pop(sequence.request.group_id, None)

    def choose_victim(self, priority: int, preemptible: set[Sequence]) -> Sequence | None:
        """The sequence that is to give way to one of this priority, if any.

        It is the youngest of its group, and the group keeps its share. Against a higher priority, a group keeps only
        one sequence. Groups of low priority give way first, and among those the ones that hold most.
        """

        def giving_way_order(sequences: list[Sequence]) -> tuple[int, float]:
            request = sequences[0].request
            return request.priority, -self.usage(request.group_id)

        groups = [sequences for sequences in self._sequences.values() if len(sequences) > 1]
        for sequences in sorted(groups, key=giving_way_order):
            youngest = next((sequence for sequence in reversed(sequences) if sequence in preemptible), None)
            if youngest is None or youngest.request.priority > priority:
                continue
            others = [sequence for sequence in sequences if sequence is not youngest]
            if youngest.request.priority < priority or self._usage_of(others) >= 1:
                return youngest
        return None

    def _usage_of(self, sequences: list[Sequence]) -> float:
        usage = len(sequences) / self._places_per_share
        for cache_group, allocator in self._ledger.items():
            tables = [sequence.page_tables[cache_group] for sequence in sequences if sequence.page_tables]
            num_private = sum(table.num_private_pages for table in tables)
            # The choices of a prompt share its cached prefix, so only the longest counts.
            num_shared = max((len(table.pages) - table.num_private_pages for table in tables), default=0)
            usage = max(usage, (num_private + num_shared) * NUM_POOL_SHARES / allocator.capacity)
        return usage
