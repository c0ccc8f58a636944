"""How long a request is, and which workers can hold it. Pure.

A worker's capacity is the longest prompt and answer together that its pool and its context length allow.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from router.policy.policies import Role, WorkerLoad

NEARLY = 0.9  # of the largest capacity. Workers above it share the requests that seem to fit none.
MOST_BYTES = 1 << 20  # of a batch's `sampling_params`. More is left to the workers to read.

# How workers word a refusal for size. Its status is shared with other causes, and either leg may bring it.
NEVER_FITS = re.compile(r"a prompt of (\d{1,20}) and an answer of (\d{1,20}) tokens can never fit the [a-z' ]+ of \d+$")
OVER_CONTEXT = re.compile(r"(?:is longer than|is too long for) the context of (\d{1,20})(?: tokens)?$")
ANSWER_DOES_NOT_FIT = re.compile(r"the answer so far does not fit this (prefill|decode) worker$")

C = TypeVar("C", bound=WorkerLoad)
Limit = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] | None


class MinCapacity(NamedTuple):
    """The least capacity that a request is known to need, from what workers have said."""

    prefill: float = 0
    decode: float = 0  # also of a worker that serves it alone

    def of(self, role: Role) -> float:
        return self.prefill if role == "prefill" else self.decode


def min_capacity_from_refusal(refusal: str, prefill: WorkerLoad | None, decode: WorkerLoad) -> MinCapacity | None:
    """From the message with which these workers refused a request. None if that was not for its size."""
    if match := NEVER_FITS.search(refusal):
        prompt, answer = map(int, match.groups())
        return MinCapacity(prompt + min(1, answer), prompt + answer)
    if match := OVER_CONTEXT.search(refusal):
        return MinCapacity(int(match[1]) + 1, int(match[1]) + 1)
    if match := ANSWER_DOES_NOT_FIT.search(refusal):
        if match[1] == "prefill" and prefill is not None:
            return MinCapacity(capacity(prefill) + 1, capacity(prefill) + 1)
        return MinCapacity(decode=capacity(decode) + 1)
    return None


class _SamplingLimit(msgspec.Struct):
    max_new_tokens: Limit = None


def max_new_tokens_of(fields: Mapping[str, msgspec.Raw]) -> int | None:
    """The most new tokens that the client asks for. None if it leaves that to the worker, or the field is malformed."""
    try:
        for name in ("max_completion_tokens", "max_tokens"):
            limit: int | None = msgspec.json.decode(fields.get(name, b"null"), type=Limit)
            if limit is not None:
                return limit
        raw = fields.get("sampling_params", b"{}")
        if len(raw) > MOST_BYTES:
            return None
        sampling = msgspec.json.decode(raw, type=_SamplingLimit | list[_SamplingLimit])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    limits = [each.max_new_tokens for each in (sampling if isinstance(sampling, list) else [sampling])]
    return None if None in limits else max(filter(None, limits), default=0)


def capacity(worker: WorkerLoad) -> float:
    """One that does not say is taken to hold anything."""
    return worker.max_request_tokens or worker.pool_tokens or math.inf


def least_capacity(tokens: float, largest: float) -> float:
    """That a worker needs to be chosen. `tokens` is an estimate, so only a worker can refuse a request for its size."""
    return tokens if tokens <= largest else NEARLY * largest


def with_capacity(workers: Sequence[C], tokens: float) -> list[C]:
    return [worker for worker in workers if capacity(worker) >= tokens]
