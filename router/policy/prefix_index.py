"""Estimates what each worker has in its prefix cache, from the prompts that it was sent. Pure."""

import math
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from router.policy.prompt_hash import HashedPrompt
from router.workers.load import WorkerLoad

MAX_BLOCKS = 1 << 18
MAX_BRANCH_POINTS = 1 << 13
MIN_BRANCHES = 4  # before a prefix counts as common
MIN_BRANCH_TOKENS = 256  # what a request costs, however little of it is new


@dataclass(slots=True)
class CacheEstimate:
    """One worker's blocks. It evicts as a worker does: what was used longest ago, and a prompt from its end."""

    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)  # their tokens by their hashes, oldest first
    num_tokens: int = 0

    def num_matching_blocks(self, block_hashes: list[int]) -> int:
        """How many leading blocks of a prompt it has. With any block it has those before, so a bisection finds that."""
        return len(block_hashes) - bisect_left(block_hashes[::-1], True, key=self.blocks.__contains__)


@dataclass(slots=True)
class BranchPoint:
    """A block after which prompts that begin alike part, as they do after a system prompt."""

    longest_prompt: int = 0
    num_branches: int = 0
    branch_tokens: int = 0


class RoutingPrefixIndex:
    """The estimated caches of the workers of one role, and the prefixes that are common to many prompts."""

    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks  # shared equally between the workers
        self._caches: dict[WorkerLoad, CacheEstimate] = {}
        # The last worker to be sent each block. Only large clusters need it, so it is kept from the first `holders`.
        self._last_holder: dict[int, WorkerLoad] | None = None
        self._branch_points: OrderedDict[int, BranchPoint] = OrderedDict()  # by the block's hash, oldest first
        self._common_blocks: set[int] = set()  # each ends a common prefix

    def __len__(self) -> int:
        return sum(len(cache.blocks) for cache in self._caches.values())

    def cached_tokens(self, worker: WorkerLoad, prompt: HashedPrompt) -> int:
        """How much of the prompt this worker is thought to have."""
        cache = self._caches.get(worker)
        if cache is None:
            return 0
        return prompt.prefix_tokens[cache.num_matching_blocks(prompt.block_hashes)]

    def holders(self, prompt: HashedPrompt, limit: int) -> list[WorkerLoad]:
        """Some workers that have much of the prompt, found without a look at each worker."""
        if self._last_holder is None:
            self._last_holder = {block: worker for worker, cache in self._caches.items() for block in cache.blocks}
        longest_match_first = filter(None, map(self._last_holder.get, reversed(prompt.block_hashes)))
        return list(islice(dict.fromkeys(longest_match_first), limit))

    def common_prefix_tokens(self, prompt: HashedPrompt) -> int:
        """The length of the prompt's common prefix: one that so many prompts share that every worker should have it."""
        common = self._common_blocks.intersection(prompt.block_hashes)
        if not common:
            return 0
        last_common_block = max(map(prompt.block_hashes.index, common))
        return prompt.prefix_tokens[last_common_block + 1]

    def add(self, worker: WorkerLoad, prompt: HashedPrompt, max_tokens: float, *, busy: bool = False) -> int:
        """Records a prompt that was sent to a worker with a cache of `max_tokens`. Returns the tokens that it had."""
        cache = self._caches.get(worker)
        if cache is None:
            cache = self._caches[worker] = CacheEstimate()
            for other in self._caches:  # each now has a smaller part of the index
                self._evict(other, math.inf)

        num_tokens, hashes, prefix_tokens = prompt
        num_matching = cache.num_matching_blocks(hashes)
        is_repeat = num_matching == len(hashes)
        if num_matching and (busy or not is_repeat):  # a mere repeat costs an idle worker nothing
            self._count_branch(hashes[num_matching - 1], prefix_tokens[num_matching], num_tokens)

        # From the end, so that the first block is the last to be evicted.
        blocks = cache.blocks
        for position in range(len(hashes) - 1, -1, -1):
            block = hashes[position]
            if block in blocks:
                blocks.move_to_end(block)
            else:
                block_tokens = prefix_tokens[position + 1] - prefix_tokens[position]
                blocks[block] = block_tokens
                cache.num_tokens += block_tokens
        if self._last_holder is not None:
            self._last_holder.update(dict.fromkeys(hashes, worker))
        self._evict(worker, max_tokens)
        return prefix_tokens[num_matching]

    def forget(self, worker: WorkerLoad) -> None:
        cache = self._caches.pop(worker, None)
        if cache is not None and self._last_holder:
            for block in cache.blocks:
                if self._last_holder.get(block) is worker:
                    del self._last_holder[block]

    def _evict(self, worker: WorkerLoad, max_tokens: float) -> None:
        cache = self._caches[worker]
        max_blocks = self._max_blocks // len(self._caches)
        while len(cache.blocks) > max_blocks or cache.num_tokens > max_tokens:
            block, block_tokens = cache.blocks.popitem(last=False)
            cache.num_tokens -= block_tokens
            if self._last_holder and self._last_holder.get(block) is worker:
                del self._last_holder[block]

    def _count_branch(self, block: int, shared_tokens: int, prompt_tokens: int) -> None:
        """Counts a prompt that leaves known ones after `block`.

        The prefix becomes common once more has been computed behind it than a further copy of it would cost.
        """
        if block in self._common_blocks:
            self._branch_points.move_to_end(block)
            return
        point = self._branch_points.setdefault(block, BranchPoint())
        self._branch_points.move_to_end(block)
        if len(self._branch_points) > MAX_BRANCH_POINTS:
            oldest_block, _ = self._branch_points.popitem(last=False)
            self._common_blocks.discard(oldest_block)

        if prompt_tokens > point.longest_prompt:  # the turns of one chat only get longer, and so never count
            point.longest_prompt = prompt_tokens
            return
        point.num_branches += 1
        point.branch_tokens += max(prompt_tokens - shared_tokens, MIN_BRANCH_TOKENS)
        if point.num_branches >= MIN_BRANCHES and point.branch_tokens >= shared_tokens:
            self._common_blocks.add(block)
