"""The requests of a benchmark, and when each is due. A prompt is a recipe, so a long trace takes little memory."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

from pdserve.errors import StartupError


class RandomTokens(NamedTuple):
    """Random tokens of a prompt. Of two parts with one key, the shorter is a prefix of the longer."""

    key: int
    length: int


PromptPart = RandomTokens | Sequence[int]


class BenchRequest(NamedTuple):
    """One request of a workload: its prompt's parts, its answer's length, and its time."""

    parts: tuple[PromptPart, ...]
    output_tokens: int
    due: float = 0.0  # in seconds from the start

    @property
    def input_tokens(self) -> int:
        return sum(part.length if isinstance(part, RandomTokens) else len(part) for part in self.parts)


def poisson(items: Iterable[BenchRequest], seed: int) -> list[BenchRequest]:
    """The requests with Poisson arrivals, at about one a second."""
    rng = Random(f"arrivals {seed}")
    listed = list(items)
    times = accumulate((rng.expovariate(1) for _ in listed[1:]), initial=0.0)
    return [item._replace(due=due) for item, due in zip(listed, times, strict=False)]


def paced(items: list[BenchRequest], rate: float) -> list[BenchRequest]:
    """The same pattern of arrivals, stretched so that their mean rate is exactly this."""
    span = items[-1].due
    new_span = (len(items) - 1) / rate
    if new_span and not span:
        raise StartupError("these requests all have one timestamp, so they cannot be given a rate")
    return [item._replace(due=item.due * new_span / span if span else 0.0) for item in items]


def rate_of(items: list[BenchRequest]) -> float | None:
    """The mean rate of arrivals, or None if all are due at once."""
    return (len(items) - 1) / items[-1].due if items[-1].due else None
