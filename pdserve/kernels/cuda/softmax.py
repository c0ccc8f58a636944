"""Attention's running softmax over a range of one head's paged keys. Scores are in powers of two."""

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import LOG2E, Pointer, Value, dot, from_state, narrowed, sigmoid, tanh

NO_PEAK = constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN


@triton.jit
def absorb(
    running: tuple[Value, Value, Value],
    q: Value,
    positions: Value,
    keys: tuple[Pointer, Pointer, Value, Value, Value],
    tiles: Pointer,
    first: Value,
    stop: Value,
    scale: Value,
    SHAPE: constexpr,
    MASKED: constexpr,
) -> tuple[Value, Value, Value]:
    """Takes the keys from `first`, a multiple of a tile's, to `stop` into each row's sum of values, peak and weight.

    `keys` are the pool, the sequence's pages, the head, and the range that may be read. Unless `MASKED`, every row sees
    every key, and `tiles` may describe the pool to the GPU's copy engine.
    """
    total, peak, weight = running
    pool, pages, head, low, high = keys
    KV_HEADS: constexpr = SHAPE[0]
    PAGE: constexpr = SHAPE[1]
    DIM: constexpr = SHAPE[2]
    WINDOW: constexpr = SHAPE[3]
    SOFTCAP: constexpr = SHAPE[4]
    KEYS: constexpr = SHAPE[5]
    dims, offsets = tl.arange(0, q.shape[1])[None, :], tl.arange(0, KEYS)
    factor = LOG2E * SOFTCAP if SOFTCAP else LOG2E * scale
    for start in range(first, stop, KEYS):
        at = start + offsets
        wanted = (at >= low) & (at < high) if MASKED else offsets < KEYS
        if PAGE % KEYS == 0:
            row = (tl.load(pages + start // PAGE).to(tl.int64) * KV_HEADS + head) * 2 * PAGE + start % PAGE
            rows = row + offsets
        else:
            rows = (tl.load(pages + at // PAGE, wanted, 0).to(tl.int64) * KV_HEADS + head) * 2 * PAGE + at % PAGE
        source, inside = pool + rows[:, None] * DIM + dims, wanted[:, None] & (dims < DIM)
        k = tl.load(source, inside, 0.0) if tiles is None else tiles.load([row.to(tl.int32), 0])
        scores = dot(q, from_state(k).T)
        if SOFTCAP:
            scores = tanh(scores * (scale / SOFTCAP))
        if MASKED:
            seen = at[None, :] <= positions[:, None]
            if WINDOW:
                seen &= at[None, :] > positions[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        shares, faded = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        v = tl.load(source + PAGE * DIM, inside, 0.0) if tiles is None else tiles.load([row.to(tl.int32) + PAGE, 0])
        total = dot(shares.to(q.dtype), from_state(v), total * faded[:, None])
        peak, weight = higher, weight * faded + tl.sum(shares, 1)
    return total, peak, weight


@triton.jit
def conclude(
    running: tuple[Value, Value, Value],
    heads: Value,
    sinks: Pointer,
    gate: Pointer,
    out: Pointer,
    at: Value,
    inside: Value,
) -> None:
    total, peak, weight = running
    if sinks is not None:
        weight += tl.exp2(tl.minimum(tl.load(sinks + heads) * LOG2E - peak, 120.0))
    total *= 1 / tl.where(weight == 0, 1.0, weight)[:, None]
    if gate is not None:
        total *= sigmoid(tl.load(gate + at, inside, 0.0).to(tl.float32))
    tl.store(out + at, narrowed(total, out), inside)
