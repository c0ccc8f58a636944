import pytest

from pdserve.state.layout import CacheGroup, Extent
from pdserve.state.ledger import Ledger, PageAllocator
from pdserve.state.prefix_cache import extend_page_hashes
from tests.support.layouts import plain


def hashes(tokens):
    found = []
    extend_page_hashes(found, tokens, 2, len(tokens) // 2, b"")
    return found


def cache(allocator, tokens):
    pages = allocator.allocate(len(tokens) // 2)
    for page_hash, page in zip(hashes(tokens), pages, strict=True):
        allocator.prefix_index.insert(page_hash, page)
    allocator.release(pages)
    return pages


def test_a_page_matches_only_after_the_same_prefix():
    allocator = PageAllocator(8)
    pages = cache(allocator, [1, 2, 3, 4])
    assert allocator.prefix_index.match(hashes([1, 2, 3, 4, 5, 6])) == pages
    assert allocator.prefix_index.match(hashes([1, 2, 3, 9])) == pages[:1]
    assert allocator.prefix_index.match(hashes([3, 4])) == []


def test_eviction_takes_the_end_of_the_oldest_prompt_first():
    allocator = PageAllocator(4)
    old, new = cache(allocator, [1, 2, 3, 4]), cache(allocator, [5, 6, 7, 8])
    assert allocator.allocate(1) == old[1:]
    assert allocator.prefix_index.match(hashes([1, 2, 3, 4])) == old[:1]
    assert allocator.prefix_index.match(hashes([5, 6, 7, 8])) == new


def test_room_is_counted_without_the_cached_pages_that_are_to_be_pinned():
    allocator = PageAllocator(4)
    shared = cache(allocator, [1, 2, 3, 4])
    assert (allocator.fits([], 4), allocator.fits(shared, 3), allocator.fits(shared, 2)) == (
        True,
        False,
        True,
    )


def test_a_quarantined_page_outlives_its_request():
    ledger = Ledger(plain(pages=1))
    allocator = ledger[CacheGroup.FULL]
    granted = [Extent(CacheGroup.FULL, 0, 1, allocator.allocate(1))]
    ledger.quarantine(granted)
    ledger.release(granted)
    assert allocator.num_available == 0
    ledger.lift_quarantine(granted)
    assert (allocator.num_available, allocator.num_quarantined) == (1, 0)
    with pytest.raises(ValueError, match="not held"):
        ledger.release(granted)
