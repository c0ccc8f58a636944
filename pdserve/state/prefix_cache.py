"""The prefix cache's index: which page holds the state of which prefix.

A full page is known by a chained hash of its tokens and of all the tokens before it. So a dictionary does the work of
a radix tree: the longest cached prefix is the run of a sequence's hashes that are in it. Eviction is in `ledger.py`.
"""

import hashlib
from collections.abc import Sequence

import msgspec


def extend_page_hashes(
    page_hashes: list[bytes], token_ids: Sequence[int], page_size: int, num_pages: int, salt: bytes
) -> None:
    """Append to `page_hashes` until it covers the first `num_pages` pages of `token_ids`."""
    for index in range(len(page_hashes), num_pages):
        page_tokens = token_ids[index * page_size : (index + 1) * page_size]
        page_hashes.append(hash_next_page(page_hashes, page_tokens, salt))


def hash_next_page(earlier_hashes: Sequence[bytes], token_ids: Sequence[int], salt: bytes) -> bytes:
    """The hash of the page with these tokens that follows the pages with `earlier_hashes`."""
    parent_hash = earlier_hashes[-1] if earlier_hashes else b""
    data = msgspec.msgpack.encode((parent_hash, token_ids))
    return hashlib.blake2b(data, digest_size=16, salt=salt).digest()


class PrefixIndex:
    """A one-to-one map between page hashes and the pages of one cache group."""

    def __init__(self) -> None:
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._hash_of

    def get(self, page_hash: bytes) -> int | None:
        """The page with this hash, if it is cached."""
        return self._page_of.get(page_hash)

    def match(self, page_hashes: Sequence[bytes]) -> list[int]:
        """The pages with these hashes, up to the first that is not cached."""
        pages = []
        for page_hash in page_hashes:
            if page_hash not in self._page_of:
                break
            pages.append(self._page_of[page_hash])
        return pages

    def insert(self, page_hash: bytes, page: int) -> None:
        """Cache a page, unless it or its hash is already in the index. A duplicate thus stays private."""
        if page not in self._hash_of and page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def remove(self, page: int) -> None:
        """Forget a cached page."""
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
