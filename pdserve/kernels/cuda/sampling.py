"""Samples a token from each row, with no sort: top-k and top-p each become a threshold, found by bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, Values
from pdserve.kernels.cuda.target import next_power_of_2

INFINITY = constexpr(float("inf"))


def sample_tokens(logits: Tensor, params: Tensor) -> Tensor:
    """`Kernels.sample`, with one program for each row."""
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    vocab = logits.shape[1]
    columns = min(8192, next_power_of_2(vocab))
    _sample[len(logits),](logits, params, tokens, vocab, columns, num_warps=max(1, columns // 512))
    return tokens


@triton.jit
def _sample(logits: Pointer, sampling_params: Pointer, tokens: Pointer, VOCAB: constexpr, COLUMNS: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    sampling_params += row * 5
    max_logit, token = _best(logits, VOCAB, COLUMNS)
    temperature = tl.load(sampling_params)
    if not (tl.abs(max_logit) < INFINITY):
        token = -1
    elif temperature != 0:
        top_k = tl.load(sampling_params + 1)
        top_p = tl.load(sampling_params + 2)
        min_p = tl.load(sampling_params + 3)
        scaling = max_logit, tl.minimum(1 / temperature, 1e30).to(tl.float32)
        threshold = max_logit - tl.minimum(104 * temperature, 1e38).to(tl.float32)  # below it, float32 weights are 0
        if (top_k > 0) & (top_k < VOCAB):
            threshold = _threshold(logits, scaling, threshold, top_k, False, VOCAB, COLUMNS)
        if top_p < 1:
            mass, _, _ = _measure(logits, scaling, threshold, True, VOCAB, COLUMNS)
            threshold = _threshold(logits, scaling, threshold, top_p * mass, True, VOCAB, COLUMNS)
        if min_p > 0:
            threshold = tl.maximum(threshold, (max_logit + temperature * tl.log(min_p)).to(tl.float32))
        token = _pick(logits, scaling, threshold, tl.load(sampling_params + 4), VOCAB, COLUMNS)
    tl.store(tokens + row, token)


@triton.jit
def _read(logits: Pointer, start: Value, VOCAB: constexpr, COLUMNS: constexpr) -> Value:
    ids = start + tl.arange(0, COLUMNS)
    return tl.load(logits + ids, ids < VOCAB, -INFINITY)


@triton.jit
def _weights(x: Value, scaling: Values, threshold: Value) -> Value:
    """Each token's probability relative to the highest, or 0 if its logit is below the threshold."""
    max_logit, inv_temperature = scaling
    return tl.where(x >= threshold, tl.exp((x - max_logit) * inv_temperature), 0.0)


@triton.jit
def _best(logits: Pointer, VOCAB: constexpr, COLUMNS: constexpr) -> tuple[Value, Value]:
    """The highest logit and the first id that has it. NaN counts as infinite."""
    maxima = tl.full((COLUMNS,), -INFINITY, tl.float32)
    starts = tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        x = _read(logits, start, VOCAB, COLUMNS)
        x = tl.where(x != x, INFINITY, x)
        maxima, starts = tl.maximum(maxima, x), tl.where(x > maxima, start, starts)
    max_logit = tl.max(maxima)
    return max_logit, tl.min(tl.where(maxima == max_logit, starts + tl.arange(0, COLUMNS), VOCAB))


@triton.jit
def _measure(
    logits: Pointer, scaling: Values, pivot: Value, WEIGHED: constexpr, VOCAB: constexpr, COLUMNS: constexpr
) -> tuple[Value, Value, Value]:
    """The count or weight of the logits from `pivot` up, the lowest of them, and the highest of the others."""
    sums = tl.zeros((COLUMNS,), tl.float32)
    above = sums + INFINITY
    below = sums - INFINITY
    for start in range(0, VOCAB, COLUMNS):
        x = _read(logits, start, VOCAB, COLUMNS)
        sums += _weights(x, scaling, pivot) if WEIGHED else (x >= pivot).to(tl.float32)
        above = tl.where(x >= pivot, tl.minimum(above, x), above)
        below = tl.where(x >= pivot, below, tl.maximum(below, x))
    return tl.sum(sums.to(tl.float64)), tl.min(above), tl.max(below)


@triton.jit
def _threshold(
    logits: Pointer,
    scaling: Values,
    low: Value,
    goal: Value,
    WEIGHED: constexpr,
    VOCAB: constexpr,
    COLUMNS: constexpr,
) -> Value:
    """The highest logit from which the measure reaches the goal, or else `low`."""
    high = scaling[0]
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        measure, above, below = _measure(logits, scaling, tl.where(pivot > low, pivot, high), WEIGHED, VOCAB, COLUMNS)
        low = tl.where(measure >= goal, above, low)
        high = tl.where(measure >= goal, high, below)
    return low


@triton.jit
def _pick(
    logits: Pointer, scaling: Values, threshold: Value, uniform: Value, VOCAB: constexpr, COLUMNS: constexpr
) -> Value:
    """The last token with any weight whose predecessors weigh no more than the number's share of all."""
    blocks = tl.arange(0, triton.next_power_of_2((VOCAB + COLUMNS - 1) // COLUMNS))
    masses = tl.zeros(blocks.shape, tl.float64)
    for start in range(0, VOCAB, COLUMNS):
        mass = tl.sum(_weights(_read(logits, start, VOCAB, COLUMNS), scaling, threshold).to(tl.float64))
        masses = tl.where(blocks == start // COLUMNS, mass, masses)
    block, left = _locate(masses, uniform * tl.sum(masses))
    token, _ = _locate(
        _weights(_read(logits, block * COLUMNS, VOCAB, COLUMNS), scaling, threshold).to(tl.float64), left
    )
    return block * COLUMNS + token


@triton.jit
def _locate(weights: Value, goal: Value) -> tuple[Value, Value]:
    places = tl.arange(0, weights.shape[0])
    before = tl.cumsum(weights) - weights
    first = tl.min(tl.where(weights > 0, places, weights.shape[0] - 1))
    place = tl.max(tl.where((weights > 0) & (before <= goal), places, first))
    return place, goal - tl.sum(tl.where(places == place, before, 0.0))
