"""The ledger: the one owner of every page of the KV cache and every staging buffer.

A page is in one of three states:

    free    it holds nothing
    held    its reference count is above zero: a sequence, a write, a verification or the quarantine uses it
    cached  nobody holds it, but the prefix cache knows its content. It is evicted once no page is free.

The least recently used page is evicted first, with one exception. A long prompt leaves a trail of *passed* pages behind
its sliding window. They push other pages out only until they are half of the cache, and from then on each other.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from pdserve.state.layout import NUM_STAGING_BUFFERS, STAGING_BUFFER_BYTES, CacheGroup, Extent, StateLayout
from pdserve.state.prefix_cache import PrefixIndex

MAX_BUFFERS_PER_HOLDER = 4  # so that a slow peer leaves the rest to others


class PageAllocator:
    """The pages of one cache group, with their reference counts. A number stands for the same page on every rank."""

    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages
        self.prefix_index = PrefixIndex()
        self.num_quarantined = 0  # held pages that a peer may still write to, though their request is gone
        self._ref_counts = [0] * num_pages
        self._free = list(reversed(range(num_pages)))  # a stack: low pages and recently used pages go first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the cached pages, least recently used first
        self._passed: OrderedDict[int, None] = OrderedDict()  # those of them that are passed, in the same order

    @property
    def num_available(self) -> int:
        """The pages that can be allocated: the free ones and the cached ones."""
        return len(self._free) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self.capacity - self.num_available

    @property
    def num_cached(self) -> int:
        return len(self._evictable)

    def fits(self, shared: Sequence[int], num_new: int) -> bool:
        """Whether the `shared` pages can be retained, and then `num_new` more allocated."""
        return self.cost(shared, num_new) <= self.num_available

    def cost(self, shared: Sequence[int], num_new: int) -> int:
        """How many fewer pages are available, once the `shared` ones are retained and `num_new` are allocated."""
        return num_new + sum(1 for page in shared if page in self._evictable)

    def count_held_once(self, pages: Iterable[int]) -> int:
        """How many of these pages a release would make available."""
        return sum(1 for page in pages if self._ref_counts[page] == 1)

    def allocate(self, num_pages: int) -> list[int]:
        """Hold this many private pages. They are sorted, so that neighbours merge into longer transfers."""
        return sorted(self._allocate_one() for _ in range(num_pages))

    def retain(self, pages: Sequence[int]) -> None:
        """Add a reference to pages that are held or cached."""
        for page in pages:
            if not self._ref_counts[page]:
                self._remove_evictable(page)
            self._ref_counts[page] += 1

    def release(self, pages: Sequence[int], *, passed: bool = False) -> None:
        """Drop a reference to each page. With its last one, a page becomes cached or free."""
        # The last page goes first, so that a prefix is evicted after what follows it.
        for page in reversed(pages):
            if not self._ref_counts[page]:
                raise ValueError(f"page {page} is released but not held")
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page not in self.prefix_index:
                self._free.append(page)
                continue
            self._evictable[page] = None
            if passed:
                self._passed[page] = None

    def evict(self, page_hash: bytes) -> None:
        """Free the cached page with this hash, unless someone holds it."""
        page = self.prefix_index.get(page_hash)
        if page is not None and page in self._evictable:
            self._remove_evictable(page)
            self.prefix_index.remove(page)
            self._free.append(page)

    def uncache(self, page_hash: bytes) -> None:
        """Take the page with this hash out of the prefix cache. If someone holds it, it becomes private."""
        self.evict(page_hash)
        page = self.prefix_index.get(page_hash)
        if page is not None:
            self.prefix_index.remove(page)

    def flush(self) -> None:
        """Empty the prefix cache. Pages that are held become private."""
        self._free += self._evictable
        self._evictable.clear()
        self._passed.clear()
        self.prefix_index = PrefixIndex()

    def _allocate_one(self) -> int:
        """Hold a free page, or else evict a cached one."""
        if self._free:
            page = self._free.pop()
        else:
            mostly_passed = 2 * len(self._passed) > len(self._evictable)
            page = next(iter(self._passed if mostly_passed else self._evictable))
            self._remove_evictable(page)
            self.prefix_index.remove(page)
        self._ref_counts[page] = 1
        return page

    def _remove_evictable(self, page: int) -> None:
        del self._evictable[page]
        self._passed.pop(page, None)


class Ledger(dict[CacheGroup, PageAllocator]):
    """The page allocator of each of the target's cache groups in one replica. Those of a drafter are in `draft`."""

    def __init__(self, layout: StateLayout) -> None:
        super().__init__({cache_group: PageAllocator(layout.pages[cache_group]) for cache_group in layout.cache_groups})
        self.draft = {group: PageAllocator(layout.num_pages(group)) for group in layout.draft_cache_groups}
        self.all_allocators = self | self.draft

    def allocator(self, cache_group: CacheGroup) -> PageAllocator:
        """That of any cache group, the target's or the drafter's."""
        return self.all_allocators[cache_group]

    def retain(self, extents: Iterable[Extent]) -> None:
        """Add a reference to the pages of these extents."""
        for extent in extents:
            self.allocator(extent.cache_group).retain(extent.pages)

    def release(self, extents: Iterable[Extent]) -> None:
        """Drop a reference to the pages of these extents."""
        for extent in extents:
            self.allocator(extent.cache_group).release(extent.pages)

    def quarantine(self, extents: Sequence[Extent]) -> None:
        """Hold granted pages beyond the end of their request, since the sender may still write to them."""
        self.retain(extents)
        for extent in extents:
            self.allocator(extent.cache_group).num_quarantined += len(extent.pages)

    def lift_quarantine(self, extents: Sequence[Extent]) -> None:
        """Release quarantined pages, once it is certain that no write can land in them."""
        for extent in extents:
            self.allocator(extent.cache_group).num_quarantined -= len(extent.pages)
        self.release(extents)


class StagingLedger:
    """The part of the ledger for one rank's staging memory. No decision waits on it, so that rank keeps it."""

    def __init__(self) -> None:
        self._holders: list[object | None] = [None] * NUM_STAGING_BUFFERS  # of each staging buffer
        self._lent: dict[object, int] = {}  # memory that a backend's link stages in, and its size in bytes

    @property
    def nbytes(self) -> int:
        """The staging memory that is in use."""
        num_held = NUM_STAGING_BUFFERS - self._holders.count(None)
        return num_held * STAGING_BUFFER_BYTES + sum(self._lent.values())

    def take_buffer(self, holder: object) -> int | None:
        """The number of a free staging buffer, or None if there is none or the holder has its limit."""
        if None not in self._holders or self._holders.count(holder) >= MAX_BUFFERS_PER_HOLDER:
            return None
        buffer = self._holders.index(None)
        self._holders[buffer] = holder
        return buffer

    def release_buffer(self, buffer: int) -> None:
        if self._holders[buffer] is None:
            raise ValueError(f"buffer {buffer} is released but not held")
        self._holders[buffer] = None

    def lend(self, memory: object, nbytes: int) -> None:
        """Count memory that is lent to a backend, and keep it alive until it is taken back."""
        self._lent[memory] = nbytes

    def take_back(self, memory: object) -> None:
        del self._lent[memory]
