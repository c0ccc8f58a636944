"""What each worker is thought to have cached, from the prompts that it was sent. Pure."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from router.policy.prompt_hash import HashedPrompt

W = TypeVar("W", bound=Hashable)

MAX_BLOCKS = 1 << 18
MAX_BRANCH_POINTS = 1 << 13
LEAST_FORKS = 4
LEAST_FORK_TOKENS = 256  # what a request costs, however little of it is new


@dataclass(slots=True)
class CacheEstimate:
    """It evicts as a worker does: what was used longest ago, and a prompt from its end."""

    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)  # their tokens by their hashes
    tokens: int = 0

    def depth(self, hashes: list[int]) -> int:
        return len(hashes) - bisect_left(hashes[::-1], True, key=self.blocks.__contains__)


@dataclass(slots=True)
class BranchPoint:
    """Where prompts that begin alike part. The turns of one chat only get longer, and so never count."""

    longest: int = 0
    count: int = 0
    tokens: int = 0  # in the branches


class PrefixIndex(Generic[W]):
    def __init__(self, most_blocks: int = MAX_BLOCKS) -> None:
        self._most_blocks = most_blocks  # shared equally between the workers
        self._caches: dict[W, CacheEstimate] = {}
        self._latest: dict[int, W] | None = None  # to be sent each block; kept once `holders` has been asked
        self._forks: OrderedDict[int, BranchPoint] = OrderedDict()
        self._common: set[int] = set()

    def __len__(self) -> int:
        return sum(len(cache.blocks) for cache in self._caches.values())

    def cached_tokens(self, worker: W, prompt: HashedPrompt) -> int:
        cache = self._caches.get(worker)
        return 0 if cache is None else prompt.ends[cache.depth(prompt.hashes)]

    def holders(self, prompt: HashedPrompt, most: int) -> list[W]:
        """Some that hold much of it, found without asking each."""
        if self._latest is None:
            self._latest = {block: worker for worker, cache in self._caches.items() for block in cache.blocks}
        return list(islice(dict.fromkeys(filter(None, map(self._latest.get, reversed(prompt.hashes)))), most))

    def common_prefix_tokens(self, prompt: HashedPrompt) -> int:
        """The tokens of a start that is worth a copy on every worker, as more than it has been computed behind it."""
        shared = self._common.intersection(prompt.hashes)
        return prompt.ends[max(map(prompt.hashes.index, shared)) + 1] if shared else 0

    def add(self, worker: W, prompt: HashedPrompt, most_tokens: float, *, busy: bool = False) -> int:
        """Returns the tokens that it already held."""
        if (cache := self._caches.get(worker)) is None:
            cache = self._caches[worker] = CacheEstimate()
            for other in self._caches:
                self._trim(other, math.inf)
        _, hashes, ends = prompt
        depth, blocks = cache.depth(hashes), cache.blocks
        if depth and (busy or depth < len(hashes)):  # a mere repeat costs an idle worker nothing
            self._note_fork(hashes[depth - 1], ends[depth], prompt.tokens)
        for at in range(len(hashes) - 1, -1, -1):
            if (block := hashes[at]) in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = size = ends[at + 1] - ends[at]
                cache.tokens += size
        if self._latest is not None:
            self._latest.update(dict.fromkeys(hashes, worker))
        self._trim(worker, most_tokens)
        return ends[depth]

    def forget(self, worker: W) -> None:
        if (cache := self._caches.pop(worker, None)) is not None and self._latest:
            for block in cache.blocks:
                if self._latest.get(block) is worker:
                    del self._latest[block]

    def _trim(self, worker: W, most_tokens: float) -> None:
        cache, share = self._caches[worker], self._most_blocks // len(self._caches)
        while len(cache.blocks) > share or cache.tokens > most_tokens:
            block, size = cache.blocks.popitem(last=False)
            cache.tokens -= size
            if self._latest and self._latest.get(block) is worker:
                del self._latest[block]

    def _note_fork(self, block: int, shared: int, tokens: int) -> None:
        if block in self._common:
            self._forks.move_to_end(block)
            return
        fork = self._forks.setdefault(block, BranchPoint())
        self._forks.move_to_end(block)
        if len(self._forks) > MAX_BRANCH_POINTS:
            self._common.discard(self._forks.popitem(last=False)[0])
        if tokens > fork.longest:
            fork.longest = tokens
            return
        fork.count += 1
        fork.tokens += max(tokens - shared, LEAST_FORK_TOKENS)
        if fork.count >= LEAST_FORKS and fork.tokens >= shared:
            self._common.add(block)
