"""The routing policies: which of several suitable workers gets a request. Pure."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import attrgetter
from random import Random
from typing import cast

from router.policy.prefix_index import MAX_BLOCKS, RoutingPrefixIndex
from router.policy.prompt_hash import HashedPrompt
from router.workers.load import AnyWorker, WorkerLoad

# The cache-aware policy's costs are in units of the time that the fastest worker takes to compute one prompt token.
MISS_COST = 16.0  # to compute a token again also delays all that follow, and evicts another. Set by replaying traces.
HELD_COST = 0.1  # of a token that is received, or attended to while decoding
REQUEST_TOKENS = 2048  # an open request weighs as many, for its answer and its place in each step
RATE_NOISE = 2.0  # measured rates depend on the prompts, so within this factor an idle worker is as good as another
STALE_ROUNDS = 16  # a worker that is passed over for this long is tried again, since only work measures its rate
POOL_SLACK = 1.25  # tokens are estimates, and to forget too soon loses a hit, while too late costs next to nothing

# Among more workers than this, it compares only some that have the prompt, and a random sample.
MAX_COMPARED = 16
NUM_HOLDERS = 3
NUM_SAMPLED = 8


class RoutingPolicy(ABC):
    """Chooses among the workers of one role."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = Random(seed)
        self._turn = 0  # the number of the last request

    @abstractmethod
    def choose(self, workers: Sequence[AnyWorker], prompt: HashedPrompt, local_prefill_below: float) -> AnyWorker:
        """Picks a worker, which `assign` then confirms.

        The worker will compute the tokens that its cache lacks if they are fewer than `local_prefill_below`, and else
        receive them. For a decode worker that is --local-prefill-below, and for one that always computes, infinity.
        """

    def assign(self, worker: WorkerLoad, prompt: HashedPrompt) -> int:
        """Records that the worker gets this prompt. Returns the tokens that its cache is thought to lack."""
        self._turn += 1
        worker.last_turn = self._turn
        return prompt.num_tokens

    def forget(self, worker: WorkerLoad) -> None:  # noqa: B027
        """Records that the worker's cache is empty, or that it is gone."""


class RandomPolicy(RoutingPolicy):
    def choose(self, workers: Sequence[AnyWorker], prompt: HashedPrompt, local_prefill_below: float) -> AnyWorker:
        return self._random.choice(workers)


class RoundRobinPolicy(RoutingPolicy):
    """The worker that has waited longest for a request."""

    def choose(self, workers: Sequence[AnyWorker], prompt: HashedPrompt, local_prefill_below: float) -> AnyWorker:
        return min(workers, key=attrgetter("last_turn"))


class PowerOfTwoPolicy(RoutingPolicy):
    """Of two random workers, the one whose open requests have fewer prompt tokens."""

    def choose(self, workers: Sequence[AnyWorker], prompt: HashedPrompt, local_prefill_below: float) -> AnyWorker:
        two = self._random.sample(workers, 2) if len(workers) > 2 else workers
        return min(two, key=lambda worker: (worker.held_tokens + worker.other_held_tokens, worker.last_turn))


class CacheAwarePolicy(RoutingPolicy):
    """The worker at which a request costs least, for its queue, its open requests and its cache misses together.

    Equals take turns.
    """

    def __init__(self, seed: int | None = None, max_blocks: int = MAX_BLOCKS) -> None:
        super().__init__(seed)
        self.index = RoutingPrefixIndex(max_blocks)
        # A pairing group's list is the same object until the workers change, so its set is made only then.
        self._last_workers: Sequence[WorkerLoad] = ()
        self._last_worker_set: set[WorkerLoad] = set()

    def choose(self, workers: Sequence[AnyWorker], prompt: HashedPrompt, local_prefill_below: float) -> AnyWorker:
        if len(workers) == 1:
            return workers[0]
        stale_before_turn = self._turn - STALE_ROUNDS * len(workers)
        num_holders = len(workers)
        if len(workers) > MAX_COMPARED:
            holders = self._holders_among(workers, prompt)
            num_holders = len(holders)
            workers = [*holders, *self._random.choices(workers, k=NUM_SAMPLED)]

        # What each lacks. A common prefix counts as cached everywhere, so that it does not tie all prompts to one.
        common_tokens = self.index.common_prefix_tokens(prompt)
        missing_tokens = []
        fastest_rate = largest_pool = 0.0
        for position, worker in enumerate(workers):
            cached = self.index.cached_tokens(worker, prompt) if position < num_holders else 0
            missing_tokens.append(prompt.num_tokens - (cached if cached > common_tokens else common_tokens))
            if worker.prefill_rate and worker.prefill_rate > fastest_rate:
                fastest_rate = worker.prefill_rate
            if worker.pool_tokens and worker.pool_tokens > largest_pool:
                largest_pool = worker.pool_tokens
        computes = min(missing_tokens) < local_prefill_below

        best = workers[0]
        best_cost = math.inf
        for worker, missing in zip(workers, missing_tokens, strict=True):
            slowness = 1.0
            if worker.prefill_rate and worker.last_turn >= stale_before_turn:
                slowness = fastest_rate / worker.prefill_rate
            if not computes:
                missing_token_cost = HELD_COST
            elif slowness < RATE_NOISE:
                missing_token_cost = MISS_COST
            else:
                missing_token_cost = MISS_COST * slowness / RATE_NOISE
            queue_cost = (worker.queued_tokens + worker.other_queued_tokens) * slowness
            cost = queue_cost + _crowding_cost(worker, missing, largest_pool) + missing * missing_token_cost
            if cost < best_cost or (cost == best_cost and worker.last_turn < best.last_turn):
                best = worker
                best_cost = cost
        return best

    def assign(self, worker: WorkerLoad, prompt: HashedPrompt) -> int:
        max_tokens = POOL_SLACK * (worker.pool_tokens or math.inf)
        cached = self.index.add(worker, prompt, max_tokens, busy=worker.requests > 0)
        return super().assign(worker, prompt) - cached

    def forget(self, worker: WorkerLoad) -> None:
        self.index.forget(worker)

    def _holders_among(self, workers: Sequence[AnyWorker], prompt: HashedPrompt) -> list[AnyWorker]:
        if self._last_workers is not workers:
            self._last_workers = workers
            self._last_worker_set = set(workers)
        holders = self.index.holders(prompt, NUM_HOLDERS)
        return [cast(AnyWorker, holder) for holder in holders if holder in self._last_worker_set]


def _crowding_cost(worker: WorkerLoad, missing_tokens: int, largest_pool: float) -> float:
    """What a worker's open requests cost a new one. On a full worker, that must wait for one of them to end."""
    requests = worker.requests + worker.other_requests
    if not requests:
        return 0
    held_tokens = worker.held_tokens + worker.other_held_tokens
    pool_tokens = worker.pool_tokens
    is_full = requests >= (worker.max_running or math.inf) or held_tokens + missing_tokens > (pool_tokens or math.inf)
    token_cost = 1 if is_full else HELD_COST
    smallness = largest_pool / pool_tokens if pool_tokens else 1
    return (held_tokens + REQUEST_TOKENS * requests) * token_cost * smallness


POLICIES: dict[str, type[RoutingPolicy]] = {
    "cache_aware": CacheAwarePolicy,
    "power_of_two": PowerOfTwoPolicy,
    "round_robin": RoundRobinPolicy,
    "random": RandomPolicy,
}
