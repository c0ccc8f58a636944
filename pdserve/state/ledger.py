"""The one owner of every page and staging buffer. A page is free, cached, or held; only holding keeps it."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from pdserve.state.layout import NUM_STAGING_BUFFERS, STAGING_BUFFER_BYTES, CacheGroup, Extent, StateLayout
from pdserve.state.prefix_cache import PrefixIndex

BUFFERS_PER_HOLDER = 4  # so that a slow peer leaves the rest to others


class PageAllocator:
    """The pages of one arena. A number stands for the same page on every rank."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.prefix_index = PrefixIndex()
        self.num_quarantined = 0  # held pages that a peer may still write to, though their request is gone
        self._holds = [0] * pages
        self._free = list(reversed(range(pages)))  # a stack: low pages and warm pages go first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self.capacity - self.num_available

    @property
    def num_cached(self) -> int:
        return len(self._evictable)

    def has_room(self, shared: Sequence[int], fresh: int) -> bool:
        """To retain these cached pages, and then take this many."""
        return self.cost(shared, fresh) <= self.num_available

    def cost(self, shared: Sequence[int], fresh: int) -> int:
        """How many fewer pages are available, once these cached ones are retained and this many are taken."""
        return fresh + sum(page in self._evictable for page in shared)

    def count_held_once(self, pages: Iterable[int]) -> int:
        """How many of these a release would make available."""
        return sum(self._holds[page] == 1 for page in pages)

    def allocate(self, count: int) -> list[int]:
        """Private pages. Sorted, so that neighbours merge into longer transfers."""
        return sorted(self._take() for _ in range(count))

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
            if page in self.prefix_index:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def evict(self, key: bytes) -> None:
        """Free the cached page with this key, unless someone holds it."""
        if (page := self.prefix_index.get(key)) is not None and page in self._evictable:
            del self._evictable[page]
            self.prefix_index.remove(page)
            self._free.append(page)

    def uncache(self, key: bytes) -> None:
        """Take the page with this key out of the cache. If someone holds it, it becomes private."""
        self.evict(key)
        if (page := self.prefix_index.get(key)) is not None:
            self.prefix_index.remove(page)

    def flush(self) -> None:
        """Empty the cache. Pages that are held become private."""
        self._free += self._evictable
        self._evictable.clear()
        self.prefix_index = PrefixIndex()

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            self.prefix_index.remove(page)
        self._holds[page] = 1
        return page


class Ledger(dict[CacheGroup, PageAllocator]):
    def __init__(self, layout: StateLayout) -> None:
        super().__init__({arena: PageAllocator(layout.pages[arena]) for arena in layout.cache_groups})

    def retain(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self[extent.cache_group].retain(extent.pages)

    def release(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self[extent.cache_group].release(extent.pages)

    def quarantine(self, extents: Sequence[Extent]) -> None:
        self.retain(extents)
        for extent in extents:
            self[extent.cache_group].num_quarantined += len(extent.pages)

    def lift_quarantine(self, extents: Sequence[Extent]) -> None:
        for extent in extents:
            self[extent.cache_group].num_quarantined -= len(extent.pages)
        self.release(extents)


class StagingLedger:
    """The ledger's leaf for one rank's staging memory. No decision waits on it, so that rank keeps it."""

    def __init__(self) -> None:
        self._buffers: list[object | None] = [None] * NUM_STAGING_BUFFERS  # the holder of each
        self._lent: dict[object, int] = {}  # memory that backends stage in, one loan a link

    @property
    def nbytes(self) -> int:
        return (NUM_STAGING_BUFFERS - self._buffers.count(None)) * STAGING_BUFFER_BYTES + sum(self._lent.values())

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
