"""The cost model, which says how long a step takes, and its fit to measured times."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from pdserve.state.layout import Component, StateSpec

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class StepWork(NamedTuple):
    """What a step's time depends on."""

    tokens: int
    samples: int  # tokens that it samples
    keys: float  # that attention reads
    pairs: float  # of a query and a key, that attention scores


def is_attended(state: StateSpec) -> bool:
    """Whether attention reads it. It does not read recurrent state, or a compressor's inputs."""
    return not state.recurrent and not state.precise


def numbers_on_rank(state: StateSpec, tp_size: int) -> int:
    """What a rank holds of one layer's state, for one token or one recurrent slot."""
    return max(1, state.heads // tp_size) * state.sides * state.dim


class _LayerMix:
    """The share of some cost that layers with each window have. None stands for full attention."""

    def __init__(self, costs: list[tuple[int | None, int]]) -> None:
        total = sum(cost for _, cost in costs)
        self._full = sum(cost / total for window, cost in costs if window is None)
        self._windows = [(window, cost / total) for window, cost in costs if window is not None]

    def keys(self, lengths: Sequence[float]) -> float:
        """The keys that the last tokens of sequences of these lengths see, all together, in the mean layer."""
        windowed = sum(share * min(length, window) for window, share in self._windows for length in lengths)
        return self._full * sum(lengths) + windowed


class AttentionSpan:
    """Counts a step's attention work. The keys that a token sees are averaged over full and sliding-window layers.

    For reading, a layer counts by the numbers that a rank caches for a token. For scoring, it counts by its head size.
    """

    def __init__(self, components: Iterable[Component], tp_size: int = 1) -> None:
        attended = [(each.state, len(each.layers)) for each in components if is_attended(each.state)]
        self._read = _LayerMix([(state.window, count * numbers_on_rank(state, tp_size)) for state, count in attended])
        self._scored = _LayerMix([(state.window, count * state.dim) for state, count in attended])

    def decoding(self, lengths: Sequence[float]) -> StepWork:
        """A decode step for sequences of these lengths."""
        return StepWork(len(lengths), len(lengths), self._read.keys(lengths), self._scored.keys(lengths))

    def work(self, spans: Sequence[tuple[int, int]], samples: int) -> StepWork:
        """A step that computes each of its sequences from a start to a stop position."""
        singles = [stop for start, stop in spans if stop - start == 1]
        chunks = [(start, stop) for start, stop in spans if stop - start > 1]
        pairs = sum((stop - start) * self._scored.keys([(start + stop + 1) / 2]) for start, stop in chunks)
        tokens = sum(stop - start for start, stop in spans)
        keys = self._read.keys([stop for _, stop in spans])
        return StepWork(tokens, samples, keys, self._scored.keys(singles) + pairs)

    def prefill(self, length: int, chunk: int) -> list[StepWork]:
        """The steps of a prompt that has a worker to itself."""
        spans = [(start, min(length, start + chunk)) for start in range(0, length, chunk)]
        return [self.work([(start, stop)], 1 if stop == length else 0) for start, stop in spans]


class CostModel(msgspec.Struct, frozen=True):
    """A step's time in seconds, for all the stages of a pipeline together. Profiles store these fields."""

    tokens: list[Count]
    weights: list[Seconds]  # for so many tokens, without attention. It is linear between them, and beyond.
    per_draw: Seconds  # for each sampled token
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
        """How long a step of this work takes."""
        tokens, weights = self.tokens, self.weights
        knot = min(max(1, bisect_left(tokens, work.tokens)), len(tokens) - 1)
        fraction = (work.tokens - tokens[knot - 1]) / (tokens[knot] - tokens[knot - 1])
        attention = self.per_key * work.keys + self.per_pair * work.pairs
        return (
            weights[knot - 1]
            + fraction * (weights[knot] - weights[knot - 1])
            + self.per_draw * work.samples
            + attention
        )


class TimedSteps(NamedTuple):
    """One measurement: some steps, and the time that they took together."""

    steps: list[StepWork]
    requests: int  # whose `per_request` is a part of that time
    seconds: float


def fit(timings: Sequence[TimedSteps]) -> tuple[CostModel, float]:
    """The costs, none below 0, with the least relative error over these timings, and the largest error left."""
    max_tokens = max(2, *(work.tokens for timing in timings for work in timing.steps))
    knots = [*(2**power for power in range((max_tokens - 1).bit_length())), max_tokens]

    # `weights` is fitted as its rises between knots, so that it cannot fall.
    def terms(work: StepWork) -> list[float]:
        rises = (min(max(0, work.tokens - low) / (high - low), 1) for low, high in pairwise(knots))
        return [1, *rises, work.samples, work.keys, work.pairs]

    rows = np.array([[*np.sum([terms(work) for work in each.steps], axis=0), each.requests] for each in timings])
    rows /= np.array([[each.seconds] for each in timings])
    coefficients = _nonnegative_least_squares(rows)
    *rises, per_draw, per_key, per_pair, per_request = map(float, coefficients)
    rises[0] = max(rises[0], 1e-6)
    costs = CostModel(knots, list(accumulate(rises)), per_draw, per_key, per_pair, per_request)
    return costs, float(np.abs(rows @ coefficients - 1).max())


def _nonnegative_least_squares(rows: np.ndarray) -> np.ndarray:
    """The x for which rows @ x is nearest to all ones. The term that is most negative drops out, until none is."""
    scales = np.linalg.norm(rows, axis=0)
    kept = list(np.flatnonzero(scales))
    coefficients = np.zeros(len(scales))
    while (solved := np.linalg.lstsq(rows[:, kept] / scales[kept], np.ones(len(rows)), rcond=None)[0]).min() < 0:
        del kept[solved.argmin()]
    coefficients[kept] = solved / scales[kept]
    return coefficients
