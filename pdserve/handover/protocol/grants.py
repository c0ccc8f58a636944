"""Caps what a receiver grants to one sender, so that a sender which stalls cannot hold all of its pages."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from pdserve.scheduler import Scheduler, Sequence
from pdserve.state.layout import CacheGroup, Extent


@dataclass
class GrantTally:
    """What one sender has been granted. Its replicas count as one, since they all freeze together."""

    num_pages: Counter[CacheGroup] = field(default_factory=Counter)  # quarantined ones too
    largest_prompt_pages: Counter[CacheGroup] = field(default_factory=Counter)
    num_sequences: int = 0

    def add(self, granted: list[Extent], *, quarantined: bool = False) -> None:
        """Count one grant. A quarantined one holds its pages, but no place in the batch."""
        num_pages = count_pages(granted)
        self.num_pages.update(num_pages)
        self.largest_prompt_pages |= num_pages
        if not quarantined:
            self.num_sequences += 1

    def exceeds_cap_with(self, sequence: Sequence, scheduler: Scheduler) -> bool:
        """Whether a grant for this sequence too would give the sender over half of the batch or of the pool.

        There are two exceptions. A sender's first grant is always allowed. And one prompt may take it over half of the
        pool, as long as its other prompts together take only a small share.
        """
        if not self.num_pages:
            return False
        if 2 * (self.num_sequences + 1) > scheduler.max_running:
            return True
        cache_manager = scheduler.cache_manager
        num_pages = self.num_pages + cache_manager.pages_needed(len(sequence.token_ids))
        if not cache_manager.exceeds_half_of_pool(num_pages):
            return False
        return not cache_manager.is_small_share(num_pages - self.largest_prompt_pages)


def count_pages(extents: Iterable[Extent]) -> Counter[CacheGroup]:
    """The pages of these extents in each of the target's cache groups. No request waits for those of a drafter."""
    num_pages: Counter[CacheGroup] = Counter()
    for extent in extents:
        if not extent.cache_group.is_draft:
            num_pages[extent.cache_group] += len(extent.pages)
    return num_pages
