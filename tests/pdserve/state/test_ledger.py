import pytest

from pdserve.state.ledger import Ledger
from pdserve.state.prefix import extend_keys


def keys(tokens):
    found = []
    extend_keys(found, tokens, 2, len(tokens) // 2)
    return found


def cache(ledger, tokens):
    pages = ledger.acquire((), len(tokens) // 2)
    for key, page in zip(keys(tokens), pages, strict=True):
        ledger.index.insert(key, page)
    ledger.release(pages)
    return pages


def test_a_page_matches_only_after_the_same_prefix():
    ledger = Ledger(8, 2)
    pages = cache(ledger, [1, 2, 3, 4])
    assert ledger.index.match(keys([1, 2, 3, 4, 5, 6])) == pages
    assert ledger.index.match(keys([1, 2, 3, 9])) == pages[:1]
    assert ledger.index.match(keys([3, 4])) == []


def test_eviction_takes_the_end_of_the_oldest_prompt_first():
    ledger = Ledger(4, 2)
    old, new = cache(ledger, [1, 2, 3, 4]), cache(ledger, [5, 6, 7, 8])
    assert ledger.acquire((), 1) == old[1:]
    assert ledger.index.match(keys([1, 2, 3, 4])) == old[:1]
    assert ledger.index.match(keys([5, 6, 7, 8])) == new


def test_acquiring_is_all_or_nothing_and_counts_the_cached_pages_that_it_pins():
    ledger = Ledger(4, 2)
    shared = cache(ledger, [1, 2, 3, 4])
    assert ledger.acquire(shared, 3) is None
    assert ledger.acquire(shared, 2, headroom=1) is None
    assert (ledger.held, ledger.cached) == (0, 2)
    assert len(set(ledger.acquire(shared, 2))) == 4


def test_a_quarantined_page_outlives_its_request():
    ledger = Ledger(1, 2)
    pages = ledger.acquire((), 1)
    ledger.quarantine(pages)
    ledger.release(pages)
    assert ledger.acquire((), 1) is None
    ledger.lift_quarantine(pages)
    assert (ledger.available, ledger.quarantined) == (1, 0)
    with pytest.raises(ValueError, match="not held"):
        ledger.release(pages)
