"""Attention's running softmax over a range of one head's paged keys. Scores are in powers of two."""

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import LOG2E, Pointer, Value, Values, dot, downcast, from_cache, rounded, sigmoid, tanh

INITIAL_MAX = constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN


@triton.jit
def accumulate(
    running: Values,
    q: Value,
    positions: Value,
    keys: Values,
    tiles: Pointer,
    first: Value,
    stop: Value,
    scale: Value,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    WINDOW: constexpr,
    SOFTCAP: constexpr,
    KEYS: constexpr,
    MASKED: constexpr,
) -> tuple[Value, Value, Value]:
    """Takes the keys from `first`, a multiple of a tile's, to `stop` into each row's sum of values, peak and weight.

    `keys` are the pool, the sequence's pages, the head, and the range that may be read. Unless `MASKED`, every row sees
    every key, and `tiles` may describe the pool to the GPU's copy engine.
    """
    total, peak, weight = running
    pool, pages, head, low, high = keys
    dims, offsets = tl.arange(0, q.shape[1])[None, :], tl.arange(0, KEYS)
    factor = LOG2E * SOFTCAP if SOFTCAP != 0 else LOG2E * scale
    spread = 0 if PAGE % KEYS == 0 else offsets  # a tile lies in one page, or each key has its own
    # Pages are read a turn ahead. Read where they are used, they would take half of the loop's pipeline stages.
    page = _page(pages, first + spread, low // KEYS * KEYS if PAGE % KEYS == 0 else low, tl.minimum(high, stop), PAGE)
    for start in range(first, stop, KEYS):
        at = start + offsets
        wanted = (at >= low) & (at < high) if MASKED else offsets < KEYS
        row = (page.to(tl.int64) * KV_HEADS + head) * 2 * PAGE + (start + spread) % PAGE
        rows = row + offsets if PAGE % KEYS == 0 else row
        page = _page(pages, start + KEYS + spread, 0, tl.minimum(high, stop), PAGE)
        source, inside = pool + rows[:, None] * DIM + dims, wanted[:, None] & (dims < DIM)
        k = tl.load(source, inside, 0.0) if tiles is None else tiles.load([row.to(tl.int32), 0])
        scores = dot(q, from_cache(k).T)
        if SOFTCAP != 0:
            scores = tanh(scores * (scale / SOFTCAP))
        if MASKED:
            seen = at[None, :] <= positions[:, None]
            if WINDOW:
                seen &= at[None, :] > positions[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        shares, faded = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        v = tl.load(source + PAGE * DIM, inside, 0.0) if tiles is None else tiles.load([row.to(tl.int32) + PAGE, 0])
        total = dot(rounded(shares, q.dtype), from_cache(v), total * faded[:, None])
        peak, weight = higher, weight * faded + tl.sum(shares, 1)
    return total, peak, weight


@triton.jit
def _page(pages: Pointer, at: Value, low: Value, high: Value, PAGE: constexpr) -> Value:
    return tl.load(pages + at // PAGE, (at >= low) & (at < high), 0)


@triton.jit
def store_output(
    running: Values,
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
    tl.store(out + at, downcast(total, out), inside)
