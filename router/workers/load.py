"""A worker's size and load, which is all that a routing policy knows of it. Pure."""

from dataclasses import dataclass
from typing import TypeVar


@dataclass(eq=False, kw_only=True)
class WorkerLoad:
    """The size that a worker has reported, and the load that this balancer and others have put on it."""

    # Each is None until the worker has said it.
    pool_tokens: int | None = None  # the size of its KV cache
    max_request_tokens: int | None = None  # prompt and answer together
    max_running: int | None = None
    prefill_rate: float | None = None

    # From this balancer. Tokens are estimates.
    requests: int = 0
    held_tokens: int = 0  # the prompt tokens of those requests
    queued_tokens: int = 0  # those of them that it has yet to compute

    # The same from other balancers, as of its last health check.
    other_requests: int = 0
    other_held_tokens: int = 0
    other_queued_tokens: int = 0

    last_turn: int = 0  # the number of the last request that its policy gave it

    def add_load(self, requests: int, held_tokens: int) -> None:
        self.requests += requests
        self.held_tokens += held_tokens

    def update_other_load(self, requests: int, held_tokens: int, waiting_tokens: int, own_requests: int) -> None:
        """Takes in the worker's own totals, of which `own_requests` came from this balancer.

        Our tokens are only estimates, so the others' part of the tokens is taken from their part of the requests.
        """
        self.other_requests = max(0, requests - own_requests)
        other_fraction = self.other_requests / max(1, requests)
        self.other_held_tokens = int((held_tokens + waiting_tokens) * other_fraction)
        self.other_queued_tokens = int(waiting_tokens * other_fraction)


AnyWorker = TypeVar("AnyWorker", bound=WorkerLoad)
