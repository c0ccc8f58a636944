"""How long a request is, and which workers can hold it. Pure.

A worker's *capacity* is the longest prompt and answer together that its KV cache and its context length allow.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from router.protocol.errors import ANSWER_DOES_NOT_FIT, NEVER_FITS, OVER_CONTEXT
from router.protocol.health import Role
from router.workers.load import AnyWorker, WorkerLoad

LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")  # of a body. The first that is set counts.
NEARLY_LARGEST = 0.9  # of the largest capacity. Workers above it share the requests that seem to fit none.
MAX_SAMPLING_PARAMS_BYTES = 1 << 20  # a larger batch of them is left to the workers to read

TokenLimit = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] | None


def capacity(worker: WorkerLoad) -> float:
    """A worker's capacity in tokens. One that does not say is taken to hold anything."""
    return worker.max_request_tokens or worker.pool_tokens or math.inf


def with_capacity(workers: Sequence[AnyWorker], num_tokens: float) -> list[AnyWorker]:
    """The workers that can hold so many tokens."""
    return [worker for worker in workers if capacity(worker) >= num_tokens]


def capacity_to_require(estimated_tokens: float, largest_capacity: float) -> float:
    """The capacity that a worker needs to be chosen.

    Some worker always has it: the balancer only estimates tokens, so only a worker may refuse a request for its size.
    """
    if estimated_tokens <= largest_capacity:
        return estimated_tokens
    return NEARLY_LARGEST * largest_capacity


class MinCapacity(NamedTuple):
    """The least capacity that a request is known to need, from what workers have said."""

    prefill: float = 0
    decode: float = 0  # also of a worker that serves it alone

    def for_role(self, role: Role) -> float:
        return self.prefill if role == "prefill" else self.decode


def min_capacity_from_refusal(message: str, prefill: WorkerLoad | None, decode: WorkerLoad) -> MinCapacity | None:
    """Reads the message with which either of these workers refused a request. None if that was not for its size."""
    if match := NEVER_FITS.search(message):
        prompt_tokens, new_tokens = map(int, match.groups())
        return MinCapacity(prefill=prompt_tokens + min(1, new_tokens), decode=prompt_tokens + new_tokens)
    if match := OVER_CONTEXT.search(message):
        needed = int(match[1]) + 1
        return MinCapacity(needed, needed)
    if match := ANSWER_DOES_NOT_FIT.search(message):
        if match[1] == "prefill" and prefill is not None:
            return MinCapacity(capacity(prefill) + 1, capacity(prefill) + 1)
        return MinCapacity(decode=capacity(decode) + 1)
    return None


class _SamplingLimit(msgspec.Struct):
    max_new_tokens: TokenLimit = None


def max_new_tokens_of(fields: Mapping[str, msgspec.Raw]) -> int | None:
    """The most new tokens that a body asks for. None if it leaves that to the worker, or the field is malformed."""
    try:
        for name in LIMIT_FIELDS:
            limit: int | None = msgspec.json.decode(fields.get(name, b"null"), type=TokenLimit)
            if limit is not None:
                return limit
        # /generate has it in its sampling parameters, of which a batch may have a list.
        raw = fields.get("sampling_params", b"{}")
        if len(raw) > MAX_SAMPLING_PARAMS_BYTES:
            return None
        sampling = msgspec.json.decode(raw, type=_SamplingLimit | list[_SamplingLimit])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    batch = sampling if isinstance(sampling, list) else [sampling]
    limits = [params.max_new_tokens for params in batch]
    if None in limits:
        return None
    return max(filter(None, limits), default=0)
