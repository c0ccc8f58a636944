"""The one owner of every page and staging buffer. A page is free, cached, or held; only holding keeps it."""

from collections import OrderedDict
from collections.abc import Sequence

from pdserve.state.layout import BUFFER_BYTES, BUFFERS
from pdserve.state.prefix import PrefixIndex

BUFFERS_PER_HOLDER = 4  # so that a slow peer leaves the rest to others


class Ledger:
    def __init__(self, pages: int, page_size: int) -> None:
        self.capacity = pages
        self.page_size = page_size
        self.index = PrefixIndex()
        self.quarantined = 0  # held pages that a peer may still write to, though their request is gone
        self._holds = [0] * pages
        self._free = list(reversed(range(pages)))  # a stack: low pages and warm pages go first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._buffers: list[object | None] = [None] * BUFFERS  # the holder of each
        self._lent: dict[object, int] = {}  # memory that backends stage in, one loan a link

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    @property
    def cached(self) -> int:
        return len(self._evictable)

    @property
    def staging_bytes(self) -> int:
        return (BUFFERS - self._buffers.count(None)) * BUFFER_BYTES + sum(self._lent.values())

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

    def take_buffer(self, holder: object) -> int | None:
        if None not in self._buffers or self._buffers.count(holder) >= BUFFERS_PER_HOLDER:
            return None
        buffer = self._buffers.index(None)
        self._buffers[buffer] = holder
        return buffer

    def release_buffer(self, buffer: int) -> None:
        if self._buffers[buffer] is None:
            raise ValueError(f"buffer {buffer} is released but not held")
        self._buffers[buffer] = None

    def lend(self, memory: object, nbytes: int) -> None:
        """Keeps the memory alive until it is taken back."""
        self._lent[memory] = nbytes

    def take_back(self, memory: object) -> None:
        del self._lent[memory]

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            self.index.remove(page)
        self._holds[page] = 1
        return page
