"""The prefix cache's index: which page holds the state of which run of tokens."""

import hashlib
from collections.abc import Sequence

import msgspec


def extend_page_hashes(keys: list[bytes], tokens: Sequence[int], page_size: int, pages: int, salt: bytes) -> None:
    """Grow `keys` to `pages` entries. A page's key stands for its tokens and all those before."""
    for page in range(len(keys), pages):
        keys.append(hash_next_page(keys, tokens[page * page_size : (page + 1) * page_size], salt))


def hash_next_page(keys: Sequence[bytes], tokens: Sequence[int], salt: bytes) -> bytes:
    data = msgspec.msgpack.encode((keys[-1] if keys else b"", tokens))
    return hashlib.blake2b(data, digest_size=16, salt=salt).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def get(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def match(self, keys: Sequence[bytes]) -> list[int]:
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def insert(self, key: bytes, page: int) -> None:
        """The first page to claim a key keeps it; a twin stays private. A page has one key."""
        if page not in self._keys and self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def remove(self, page: int) -> None:
        del self._pages[self._keys.pop(page)]
