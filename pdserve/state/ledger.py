"""The one owner of every page. A page is free, cached, or held; only holding keeps it."""

from collections import OrderedDict
from collections.abc import Sequence

from pdserve.state.prefix import PrefixIndex


class Ledger:
    def __init__(self, pages: int, page_size: int) -> None:
        self.capacity = pages
        self.page_size = page_size
        self.index = PrefixIndex()
        self.quarantined = 0  # held pages that a peer may still write to, though their request is gone
        self._holds = [0] * pages
        self._free = list(reversed(range(pages)))  # a stack: low pages and warm pages go first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    @property
    def cached(self) -> int:
        return len(self._evictable)

    def acquire(self, shared: Sequence[int], fresh: int, headroom: int = 0) -> list[int] | None:
        """Hold cached pages and `fresh` private ones after them: all of it, or nothing."""
        if fresh + headroom + sum(page in self._evictable for page in shared) > self.available:
            return None
        self.retain(shared)
        # Sorted, so that neighbours merge into longer transfers.
        return [*shared, *sorted(self._take() for _ in range(fresh))]

    def retain(self, pages: Sequence[int]) -> None:
        for page in pages:
            if not self._holds[page]:
                del self._evictable[page]
            self._holds[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            if not self._holds[page]:
                raise ValueError(f"page {page} is released but not held")
            self._holds[page] -= 1
            if self._holds[page]:
                continue
            if page in self.index:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def quarantine(self, pages: Sequence[int]) -> None:
        self.retain(pages)
        self.quarantined += len(pages)

    def lift_quarantine(self, pages: Sequence[int]) -> None:
        self.quarantined -= len(pages)
        self.release(pages)

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            self.index.remove(page)
        self._holds[page] = 1
        return page
