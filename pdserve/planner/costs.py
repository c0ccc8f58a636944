"""How long a step takes, and the fit of that to measured times. Pure."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from pdserve.state.layout import Component

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class StepWork(NamedTuple):
    """What a step's time depends on."""

    tokens: int
    samples: int
    keys: float  # that it reads
    pairs: float  # of a query and a key


class AttentionSpan:
    """How many keys a token sees, in the mean of the layers."""

    def __init__(self, components: Iterable[Component]) -> None:
        paged = [(each.state.window, len(each.layers)) for each in components if not each.state.recurrent]
        layers = sum(count for _, count in paged)
        self._full = sum(count / layers for window, count in paged if window is None)
        self._windows = [(window, count / layers) for window, count in paged if window is not None]

    def keys(self, lengths: Sequence[float]) -> float:
        windowed = sum(share * min(length, window) for window, share in self._windows for length in lengths)
        return self._full * sum(lengths) + windowed

    def decoding(self, lengths: Sequence[float]) -> StepWork:
        return StepWork(len(lengths), len(lengths), keys := self.keys(lengths), keys)

    def work(self, spans: Sequence[tuple[int, int]], draws: int) -> StepWork:
        """Each sequence is computed from a start to a stop."""
        single = self.keys([stop for start, stop in spans if stop - start == 1])
        chunks = [(start, stop) for start, stop in spans if stop - start > 1]
        pairs = sum((stop - start) * self.keys([(start + stop + 1) / 2]) for start, stop in chunks)
        tokens = sum(stop - start for start, stop in spans)
        return StepWork(tokens, draws, single + self.keys([stop for _, stop in chunks]), single + pairs)

    def prefill(self, length: int, chunk: int) -> list[StepWork]:
        """The steps of a prompt that has a worker to itself."""
        return [self.work([(at, min(length, at + chunk))], at + chunk >= length) for at in range(0, length, chunk)]


class CostModel(msgspec.Struct, frozen=True):
    """In seconds, for all the stages of a pipeline together."""

    tokens: list[Count]
    weights: list[Seconds]  # for so many tokens, without attention. It is straight between them, and beyond.
    per_draw: Seconds
    per_key: Seconds
    per_pair: Seconds
    per_request: Seconds  # before its first token, and outside any step

    def __post_init__(self) -> None:
        tokens, weights = self.tokens, self.weights
        if not (len(tokens) == len(weights) >= 2 and tokens[0] == 1 and weights[0] > 0):
            raise ValueError("`weights` needs a time above 0 for each of two or more `tokens`, the first of which is 1")
        if any(a >= b for a, b in pairwise(tokens)) or any(a > b for a, b in pairwise(weights)):
            raise ValueError("`tokens` and `weights` must rise")

    def seconds(self, work: StepWork) -> float:
        tokens, weights = self.tokens, self.weights
        at = min(max(1, bisect_left(tokens, work.tokens)), len(tokens) - 1)
        share = (work.tokens - tokens[at - 1]) / (tokens[at] - tokens[at - 1])
        attention = self.per_key * work.keys + self.per_pair * work.pairs
        return weights[at - 1] + share * (weights[at] - weights[at - 1]) + self.per_draw * work.samples + attention


class TimedSteps(NamedTuple):
    steps: list[StepWork]
    requests: int  # whose way in and out is part of it
    seconds: float


def fit(timings: Sequence[TimedSteps]) -> tuple[CostModel, float]:
    """The costs with the least relative error, none of them below 0. With them, the largest error that is left."""
    most = max(2, *(work.tokens for timing in timings for work in timing.steps))
    knots = [*(2**power for power in range((most - 1).bit_length())), most]

    def terms(work: StepWork) -> list[float]:
        rises = (min(max(0, work.tokens - low) / (high - low), 1) for low, high in pairwise(knots))
        return [1, *rises, work.samples, work.keys, work.pairs]

    rows = np.array([[*np.sum([terms(work) for work in each.steps], axis=0), each.requests] for each in timings])
    rows /= np.array([[each.seconds] for each in timings])
    found = _not_negative(rows)
    *rises, per_draw, per_key, per_pair, per_request = map(float, found)
    rises[0] = max(rises[0], 1e-6)
    costs = CostModel(knots, list(accumulate(rises)), per_draw, per_key, per_pair, per_request)
    return costs, float(np.abs(rows @ found - 1).max())


def _not_negative(rows: np.ndarray) -> np.ndarray:
    """The x for which rows @ x is nearest to all ones. The term that is most negative drops out, until none is."""
    scales = np.linalg.norm(rows, axis=0)
    kept, found = list(np.flatnonzero(scales)), np.zeros(len(scales))
    while (solved := np.linalg.lstsq(rows[:, kept] / scales[kept], np.ones(len(rows)), rcond=None)[0]).min() < 0:
        del kept[solved.argmin()]
    found[kept] = solved / scales[kept]
    return found
