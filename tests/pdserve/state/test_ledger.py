import pytest

from pdserve.state.layout import CacheGroup, Extent
from pdserve.state.ledger import Ledger, PageAllocator
from pdserve.state.prefix_cache import extend_page_hashes
from tests.support.layouts import plain


def keys(tokens):
    found = []
    extend_page_hashes(found, tokens, 2, len(tokens) // 2, b"")
    return found


def cache(stock, tokens):
    pages = stock.allocate(len(tokens) // 2)
    for key, page in zip(keys(tokens), pages, strict=True):
        stock.prefix_index.insert(key, page)
    stock.release(pages)
    return pages


def test_a_page_matches_only_after_the_same_prefix():
    stock = PageAllocator(8)
    pages = cache(stock, [1, 2, 3, 4])
    assert stock.prefix_index.match(keys([1, 2, 3, 4, 5, 6])) == pages
    assert stock.prefix_index.match(keys([1, 2, 3, 9])) == pages[:1]
    assert stock.prefix_index.match(keys([3, 4])) == []


def test_eviction_takes_the_end_of_the_oldest_prompt_first():
    stock = PageAllocator(4)
    old, new = cache(stock, [1, 2, 3, 4]), cache(stock, [5, 6, 7, 8])
    assert stock.allocate(1) == old[1:]
    assert stock.prefix_index.match(keys([1, 2, 3, 4])) == old[:1]
    assert stock.prefix_index.match(keys([5, 6, 7, 8])) == new


def test_room_is_counted_without_the_cached_pages_that_are_to_be_pinned():
    stock = PageAllocator(4)
    shared = cache(stock, [1, 2, 3, 4])
    assert (stock.has_room([], 4), stock.has_room(shared, 3), stock.has_room(shared, 2)) == (True, False, True)


def test_a_quarantined_page_outlives_its_request():
    ledger = Ledger(plain(pages=1))
    stock = ledger[CacheGroup.FULL]
    granted = [Extent(CacheGroup.FULL, 0, 1, stock.allocate(1))]
    ledger.quarantine(granted)
    ledger.release(granted)
    assert stock.num_available == 0
    ledger.lift_quarantine(granted)
    assert (stock.num_available, stock.num_quarantined) == (1, 0)
    with pytest.raises(ValueError, match="not held"):
        ledger.release(granted)
