"""The requests of a benchmark, and when each is due. A prompt is a recipe, so a long trace takes little memory."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

from pdserve.errors import StartupError


class RandomTokens(NamedTuple):
    """Random tokens. Of two with one key, the shorter is the start of the longer."""

    key: int
    length: int


PromptPart = RandomTokens | Sequence[int]


class BenchRequest(NamedTuple):
    parts: tuple[PromptPart, ...]
    output_tokens: int
    due: float = 0.0  # in seconds from the start

    @property
    def input_tokens(self) -> int:
        return sum(part.length if isinstance(part, RandomTokens) else len(part) for part in self.parts)


def poisson(items: Iterable[BenchRequest], seed: int) -> list[BenchRequest]:
    """At about one a second."""
    chance, listed = Random(f"arrivals {seed}"), list(items)
    times = accumulate((chance.expovariate(1) for _ in listed[1:]), initial=0.0)
    return [item._replace(due=due) for item, due in zip(listed, times, strict=False)]


def paced(items: list[BenchRequest], rate: float) -> list[BenchRequest]:
    """The same pattern of arrivals, stretched so that their mean rate is exactly this."""
    span, wanted = items[-1].due, (len(items) - 1) / rate
    if wanted and not span:
        raise StartupError("these requests all have one timestamp, so they cannot be given a rate")
    return [item._replace(due=item.due * wanted / span if span else 0.0) for item in items]


def rate_of(items: list[BenchRequest]) -> float | None:
    """None if all are due at once."""
    return (len(items) - 1) / items[-1].due if items[-1].due else None
