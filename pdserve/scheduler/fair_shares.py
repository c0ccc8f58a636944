"""How much of the batch and of the pool each HTTP body holds, and so which body must give way to another."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pdserve.scheduler.fair_queue import NUM_FAIR_SHARES
from pdserve.scheduler.sequence import Sequence
from pdserve.state.layout import CacheGroup
from pdserve.state.ledger import Ledger

NUM_POOL_SHARES = 4  # fewer than those of the batch, since a long sequence costs much to compute again


class FairShares:
    """A body may use all that is free. While others wait, it is sure only of its share of the batch or of the pool."""

    def __init__(self, placed: Iterable[Sequence], ledger: Ledger, max_running: int) -> None:
        """`placed` are the sequences that hold a place in the batch."""
        self._ledger = ledger
        self._places = max(1, max_running // NUM_FAIR_SHARES)
        self._sequences: defaultdict[int, list[Sequence]] = defaultdict(list)
        self._usage: dict[int, float] = {}
        for sequence in placed:
            self._sequences[sequence.request.group_id].append(sequence)

    def usage(self, body: int) -> float:
        """As a multiple of its share, of whatever it holds the most of."""
        if body not in self._usage:
            self._usage[body] = self._usage_of(self._sequences.get(body, []))
        return self._usage[body]

    def has_share(self, body: int) -> bool:
        return self.usage(body) >= 1

    def is_over_share(self, pages: Mapping[CacheGroup, int]) -> bool:
        return any(count * NUM_POOL_SHARES > self._ledger[arena].capacity for arena, count in pages.items())

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.group_id].append(sequence)
        self._usage.pop(sequence.request.group_id, None)

    def remove(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.group_id].remove(sequence)
        self._usage.pop(sequence.request.group_id, None)

    def choose_victim(self, priority: int, preemptible: set[Sequence]) -> Sequence | None:
        """The sequence that is to give way to one of this priority, if any.

        Its body keeps its share. Against a higher priority it keeps only one sequence.
        """
        several = [sequences for sequences in self._sequences.values() if len(sequences) > 1]
        several.sort(key=lambda sequences: (sequences[0].request.priority, -self.usage(sequences[0].request.group_id)))
        for sequences in several:
            youngest = next((sequence for sequence in reversed(sequences) if sequence in preemptible), None)
            if youngest is None or youngest.request.priority > priority:
                continue
            kept = [sequence for sequence in sequences if sequence is not youngest]
            if youngest.request.priority < priority or self._usage_of(kept) >= 1:
                return youngest
        return None

    def _usage_of(self, sequences: list[Sequence]) -> float:
        usage = len(sequences) / self._places
        for arena, stock in self._ledger.items():
            spans = [sequence.page_tables[arena] for sequence in sequences if sequence.page_tables]
            own = sum(span.stop - max(span.start, span.shared_stop) for span in spans)
            prefix = max((span.shared_stop - span.start for span in spans), default=0)  # which choices share
            usage = max(usage, (own + max(0, prefix)) * NUM_POOL_SHARES / stock.capacity)
        return usage
