"""Which worker gets a request. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Literal, TypeVar

from router.prompt import Prompt

Role = Literal["prefill", "decode"]

LEAD_BYTES = 32 << 10


@dataclass(eq=False, kw_only=True)
class Candidate:
    """A worker's size and load. Sizes are None until it has said them."""

    pool_tokens: int | None = None
    max_running: int | None = None
    prefill_rate: float | None = None
    requests: int = 0
    held: int = 0  # the prompt tokens of those requests
    queued: int = 0  # those that it has yet to compute
    other_requests: int = 0  # the same three, from other balancers
    other_held: int = 0
    other_queued: int = 0
    last_turn: int = 0

    def count(self, requests: int, held: int) -> None:
        self.requests += requests
        self.held += held

    def report(self, requests: int, held: int, waiting: int, ours: int) -> None:
        """Its own totals. Our tokens are only estimates, so the others' share is taken from the count of requests."""
        self.other_requests = max(0, requests - ours)
        share = self.other_requests / max(1, requests)
        self.other_held, self.other_queued = int((held + waiting) * share), int(waiting * share)


C = TypeVar("C", bound=Candidate)


class Policy:
    """For the workers of one role."""

    def __init__(self, seed: int | None = None) -> None:
        self._chance, self._turn = Random(seed), 0

    def choose(self, workers: Sequence[C], prompt: Prompt, computes_below: float) -> C:
        """A worker computes what it lacks of the prompt if that is under `computes_below` tokens, else receives it."""
        raise NotImplementedError

    def assign(self, worker: Candidate, prompt: Prompt) -> int:
        """Notes that it got this prompt. Returns the tokens that it is thought to lack."""
        worker.last_turn = self._turn = self._turn + 1
        return prompt.tokens

    def forget(self, worker: Candidate) -> None:
        """Its cache is empty, or it is gone."""


class AtRandom(Policy):
    def choose(self, workers: Sequence[C], prompt: Prompt, computes_below: float) -> C:
        return self._chance.choice(workers)


class RoundRobin(Policy):
    def choose(self, workers: Sequence[C], prompt: Prompt, computes_below: float) -> C:
        return min(workers, key=attrgetter("last_turn"))


class PowerOfTwo(Policy):
    def choose(self, workers: Sequence[C], prompt: Prompt, computes_below: float) -> C:
        two = self._chance.sample(workers, 2) if len(workers) > 2 else workers
        return min(two, key=lambda worker: (worker.held + worker.other_held, worker.last_turn))


class CacheAware(PowerOfTwo):
    pass


POLICIES: dict[str, type[Policy]] = {
    "cache_aware": CacheAware,
    "power_of_two": PowerOfTwo,
    "round_robin": RoundRobin,
    "random": AtRandom,
}
