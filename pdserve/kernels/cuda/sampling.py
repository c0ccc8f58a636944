"""Draws a token from each row, with no sort: a filter is a threshold, found by bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, Values
from pdserve.kernels.cuda.target import next_power_of_2

INFINITY = constexpr(float("inf"))


def sample_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    tokens, vocab = logits.new_empty(len(logits), dtype=torch.int32), logits.shape[1]
    columns = min(8192, next_power_of_2(vocab))
    _sample[len(logits),](logits, draws, tokens, vocab, columns, num_warps=max(1, columns // 512))
    return tokens


@triton.jit
def _sample(logits: Pointer, draws: Pointer, tokens: Pointer, VOCAB: constexpr, COLUMNS: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    draws += row * 5
    peak, token = _best(logits, VOCAB, COLUMNS)
    temperature = tl.load(draws)
    if not (tl.abs(peak) < INFINITY):
        token = -1
    elif temperature != 0:
        top_k, top_p, min_p = tl.load(draws + 1), tl.load(draws + 2), tl.load(draws + 3)
        shape = peak, tl.minimum(1 / temperature, 1e30).to(tl.float32)
        least = peak - tl.minimum(104 * temperature, 1e38).to(tl.float32)  # below it, float32 weights are 0
        if (top_k > 0) & (top_k < VOCAB):
            least = _threshold(logits, shape, least, top_k, False, VOCAB, COLUMNS)
        if top_p < 1:
            mass, _, _ = _measure(logits, shape, least, True, VOCAB, COLUMNS)
            least = _threshold(logits, shape, least, top_p * mass, True, VOCAB, COLUMNS)
        if min_p > 0:
            least = tl.maximum(least, (peak + temperature * tl.log(min_p)).to(tl.float32))
        token = _pick(logits, shape, least, tl.load(draws + 4), VOCAB, COLUMNS)
    tl.store(tokens + row, token)


@triton.jit
def _read(logits: Pointer, start: Value, VOCAB: constexpr, COLUMNS: constexpr) -> Value:
    ids = start + tl.arange(0, COLUMNS)
    return tl.load(logits + ids, ids < VOCAB, -INFINITY)


@triton.jit
def _weights(x: Value, shape: Values, least: Value) -> Value:
    peak, sharpness = shape
    return tl.where(x >= least, tl.exp((x - peak) * sharpness), 0.0)


@triton.jit
def _best(logits: Pointer, VOCAB: constexpr, COLUMNS: constexpr) -> tuple[Value, Value]:
    """The highest logit and the first id that has it. NaN counts as infinite."""
    peaks, starts = tl.full((COLUMNS,), -INFINITY, tl.float32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        x = _read(logits, start, VOCAB, COLUMNS)
        x = tl.where(x != x, INFINITY, x)
        peaks, starts = tl.maximum(peaks, x), tl.where(x > peaks, start, starts)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, starts + tl.arange(0, COLUMNS), VOCAB))


@triton.jit
def _measure(
    logits: Pointer, shape: Values, pivot: Value, WEIGHED: constexpr, VOCAB: constexpr, COLUMNS: constexpr
) -> tuple[Value, Value, Value]:
    """The count or weight of the logits from `pivot` up, the lowest of them, and the highest of the others."""
    sums = tl.zeros((COLUMNS,), tl.float32)
    above, below = sums + INFINITY, sums - INFINITY
    for start in range(0, VOCAB, COLUMNS):
        x = _read(logits, start, VOCAB, COLUMNS)
        sums += _weights(x, shape, pivot) if WEIGHED else (x >= pivot).to(tl.float32)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x >= pivot, below, tl.maximum(below, x))
    return tl.sum(sums.to(tl.float64)), tl.min(above), tl.max(below)


@triton.jit
def _threshold(
    logits: Pointer,
    shape: Values,
    low: Value,
    goal: Value,
    WEIGHED: constexpr,
    VOCAB: constexpr,
    COLUMNS: constexpr,
) -> Value:
    """The highest logit from which the measure reaches the goal, or else `low`."""
    high = shape[0]
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        measure, above, below = _measure(logits, shape, tl.where(pivot > low, pivot, high), WEIGHED, VOCAB, COLUMNS)
        low, high = tl.where(measure >= goal, above, low), tl.where(measure >= goal, high, below)
    return low


@triton.jit
def _pick(logits: Pointer, shape: Values, least: Value, uniform: Value, VOCAB: constexpr, COLUMNS: constexpr) -> Value:
    """The last token with any weight whose predecessors weigh no more than the number's share of all."""
    blocks = tl.arange(0, triton.next_power_of_2((VOCAB + COLUMNS - 1) // COLUMNS))
    masses = tl.zeros(blocks.shape, tl.float64)
    for start in range(0, VOCAB, COLUMNS):
        mass = tl.sum(_weights(_read(logits, start, VOCAB, COLUMNS), shape, least).to(tl.float64))
        masses = tl.where(blocks == start // COLUMNS, mass, masses)
    block, left = _locate(masses, uniform * tl.sum(masses))
    token, _ = _locate(_weights(_read(logits, block * COLUMNS, VOCAB, COLUMNS), shape, least).to(tl.float64), left)
    return block * COLUMNS + token


@triton.jit
def _locate(weights: Value, goal: Value) -> tuple[Value, Value]:
    places, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights) - weights
    first = tl.min(tl.where(weights > 0, places, weights.shape[0] - 1))
    place = tl.max(tl.where((weights > 0) & (before <= goal), places, first))
    return place, goal - tl.sum(tl.where(places == place, before, 0.0))
