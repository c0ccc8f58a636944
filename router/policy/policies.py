"""Which worker gets a request. Pure."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Literal, TypeVar, cast

from router.policy.prefix_index import MAX_BLOCKS, PrefixIndex
from router.policy.prompt_hash import HashedPrompt

Role = Literal["prefill", "decode"]

# Times are in units of what the fastest worker takes to compute one token of a prompt.
MISS = (
    16.0  # computing a token again also delays all that follow, and evicts another. bench/routing/replay.py set this.
)
HELD = 0.1  # a token that is received, or attended to while decoding
REQUEST_TOKENS = 2048  # an open request weighs as many, for its answer and its place in each step
RATE_NOISE = 2.0  # measured rates depend on the prompts, so within this factor an idle worker is as good as another
STALE_ROUNDS = 16  # a worker that is passed over for this long is tried again, since only work measures its rate
POOL_SLACK = 1.25  # tokens are estimates, and to forget too soon loses a hit, while too late costs next to nothing
COMPARED = 16  # of more workers, only a sample and some that hold the prompt


@dataclass(eq=False, kw_only=True)
class WorkerLoad:
    """A worker's size and load. Sizes are None until it has said them."""

    pool_tokens: int | None = None
    max_request_tokens: int | None = None  # prompt and answer together
    max_running: int | None = None
    prefill_rate: float | None = None
    requests: int = 0
    held_tokens: int = 0  # the prompt tokens of those requests
    queued_tokens: int = 0  # those that it has yet to compute
    other_requests: int = 0  # the same three, from other balancers
    other_held_tokens: int = 0
    other_queued_tokens: int = 0
    last_turn: int = 0

    def add_load(self, requests: int, held: int) -> None:
        self.requests += requests
        self.held_tokens += held

    def update_other_load(self, requests: int, held: int, waiting: int, ours: int) -> None:
        """Its own totals. Our tokens are only estimates, so the others' share is taken from the count of requests."""
        self.other_requests = max(0, requests - ours)
        share = self.other_requests / max(1, requests)
        self.other_held_tokens, self.other_queued_tokens = int((held + waiting) * share), int(waiting * share)


C = TypeVar("C", bound=WorkerLoad)


class RoutingPolicy(ABC):
    """For the workers of one role."""

    def __init__(self, seed: int | None = None) -> None:
        self._chance, self._turn = Random(seed), 0

    @abstractmethod
    def choose(self, workers: Sequence[C], prompt: HashedPrompt, computes_below: float) -> C:
        """A worker computes what it lacks of the prompt if that is under `computes_below` tokens, else receives it."""

    def assign(self, worker: WorkerLoad, prompt: HashedPrompt) -> int:
        """Notes that it got this prompt. Returns the tokens that it is thought to lack."""
        worker.last_turn = self._turn = self._turn + 1
        return prompt.tokens

    def forget(self, worker: WorkerLoad) -> None:  # noqa: B027
        """Its cache is empty, or it is gone."""


class RandomPolicy(RoutingPolicy):
    def choose(self, workers: Sequence[C], prompt: HashedPrompt, computes_below: float) -> C:
        return self._chance.choice(workers)


class RoundRobinPolicy(RoutingPolicy):
    def choose(self, workers: Sequence[C], prompt: HashedPrompt, computes_below: float) -> C:
        return min(workers, key=attrgetter("last_turn"))


class PowerOfTwoPolicy(RoutingPolicy):
    def choose(self, workers: Sequence[C], prompt: HashedPrompt, computes_below: float) -> C:
        two = self._chance.sample(workers, 2) if len(workers) > 2 else workers
        return min(two, key=lambda worker: (worker.held_tokens + worker.other_held_tokens, worker.last_turn))


class CacheAwarePolicy(RoutingPolicy):
    """The least time for a worker's queue and for what it lacks of the prompt. Equals take turns."""

    def __init__(self, seed: int | None = None, most_blocks: int = MAX_BLOCKS) -> None:
        super().__init__(seed)
        self.index = PrefixIndex[WorkerLoad](most_blocks)
        self._last: tuple[Sequence[WorkerLoad], set[WorkerLoad]] = (), set()  # a team's list lasts until it changes

    def choose(self, workers: Sequence[C], prompt: HashedPrompt, computes_below: float) -> C:
        if len(workers) == 1:
            return workers[0]
        fresh = self._turn - STALE_ROUNDS * len(workers)
        holders = workers
        if len(workers) > COMPARED:
            if self._last[0] is not workers:
                self._last = workers, set(workers)
            holders = [cast(C, holder) for holder in self.index.holders(prompt, 3) if holder in self._last[1]]
            workers = [*holders, *self._chance.choices(workers, k=COMPARED // 2)]
        common, lacks = self.index.common_prefix_tokens(prompt), []
        fastest = largest = 0.0
        for at, worker in enumerate(workers):
            cached = self.index.cached_tokens(worker, prompt) if at < len(holders) else 0
            lacks.append(prompt.tokens - (cached if cached > common else common))
            if worker.prefill_rate and worker.prefill_rate > fastest:
                fastest = worker.prefill_rate
            if worker.pool_tokens and worker.pool_tokens > largest:
                largest = worker.pool_tokens
        computes = min(lacks) < computes_below
        best, least = workers[0], math.inf
        for worker, lack in zip(workers, lacks, strict=True):
            slowness = fastest / worker.prefill_rate if worker.prefill_rate and worker.last_turn >= fresh else 1
            time = (worker.queued_tokens + worker.other_queued_tokens) * slowness + _crowding(worker, lack, largest)
            time += lack * (HELD if not computes else MISS if slowness < RATE_NOISE else MISS * slowness / RATE_NOISE)
            if time < least or (time == least and worker.last_turn < best.last_turn):
                best, least = worker, time
        return best

    def assign(self, worker: WorkerLoad, prompt: HashedPrompt) -> int:
        cached = self.index.add(worker, prompt, POOL_SLACK * (worker.pool_tokens or math.inf), busy=worker.requests > 0)
        return super().assign(worker, prompt) - cached

    def forget(self, worker: WorkerLoad) -> None:
        self.index.forget(worker)


def _crowding(worker: WorkerLoad, lack: int, largest_pool: float) -> float:
    """What its open requests cost a new one. On a full worker that must wait for one of them to end."""
    if not (requests := worker.requests + worker.other_requests):
        return 0
    held, pool = worker.held_tokens + worker.other_held_tokens, worker.pool_tokens
    full = requests >= (worker.max_running or math.inf) or held + lack > (pool or math.inf)
    return (held + REQUEST_TOKENS * requests) * (1 if full else HELD) * (largest_pool / pool if pool else 1)


POLICIES: dict[str, type[RoutingPolicy]] = {
    "cache_aware": CacheAwarePolicy,
    "power_of_two": PowerOfTwoPolicy,
    "round_robin": RoundRobinPolicy,
    "random": RandomPolicy,
}
