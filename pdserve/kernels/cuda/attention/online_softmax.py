"""Attention's online softmax over a range of one head's paged keys. Scores are scaled so that exp2 applies."""

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import LOG2E, Pointer, Value, Values, dot, downcast, from_cache, rounded, sigmoid, tanh

INITIAL_MAX = constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN


@triton.jit
def accumulate(
    running: Values,
    q: Value,
    visible: Values,
    keys: Values,
    descriptor: Pointer,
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
    """Takes the keys from `first`, a multiple of KEYS, to `stop` into each row's sum of values, maximum and sum.

    `visible` are the first and the last key that each row sees. `keys` are the KV cache, the sequence's page table, the
    head, and the range that may be read. Unless `MASKED`, every row sees every key, and `descriptor` may describe the
    cache to the GPU's copy engine (TMA).
    """
    total, row_max, row_sum = running
    first_keys, positions = visible
    kv_cache, page_table, head, low, high = keys
    dims = tl.arange(0, q.shape[1])[None, :]
    offsets = tl.arange(0, KEYS)
    factor = LOG2E * SOFTCAP if SOFTCAP != 0 else LOG2E * scale
    spread = 0 if PAGE % KEYS == 0 else offsets  # a tile lies in one page, or each key has its own
    # Pages are read a turn ahead. Read where they are used, they would take half of the loop's pipeline stages.
    page = _page(
        page_table, first + spread, low // KEYS * KEYS if PAGE % KEYS == 0 else low, tl.minimum(high, stop), PAGE
    )
    for start in range(first, stop, KEYS):
        at = start + offsets
        wanted = (at >= low) & (at < high) if MASKED else offsets < KEYS
        row = (page.to(tl.int64) * KV_HEADS + head) * 2 * PAGE + (start + spread) % PAGE
        rows = row + offsets if PAGE % KEYS == 0 else row
        page = _page(page_table, start + KEYS + spread, 0, tl.minimum(high, stop), PAGE)
        source = kv_cache + rows[:, None] * DIM + dims
        inside = wanted[:, None] & (dims < DIM)
        k = tl.load(source, inside, 0.0) if descriptor is None else descriptor.load([row.to(tl.int32), 0])
        scores = dot(q, from_cache(k).T)
        if SOFTCAP != 0:
            scores = tanh(scores * (scale / SOFTCAP))
        if MASKED:
            seen = at[None, :] <= positions[:, None]
            if WINDOW:
                seen &= at[None, :] >= first_keys[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        probs = tl.exp2(scores * factor - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        v = (
            tl.load(source + PAGE * DIM, inside, 0.0)
            if descriptor is None
            else descriptor.load([row.to(tl.int32) + PAGE, 0])
        )
        total = dot(rounded(probs, q.dtype), from_cache(v), total * rescale[:, None])
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
    return total, row_max, row_sum


@triton.jit
def _page(page_table: Pointer, at: Value, low: Value, high: Value, PAGE: constexpr) -> Value:
    return tl.load(page_table + at // PAGE, (at >= low) & (at < high), 0)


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
    """Ends an online softmax: adds any sink to its sum, divides by that, applies any gate, and stores the rows."""
    total, row_max, row_sum = running
    if sinks is not None:
        row_sum += tl.exp2(tl.minimum(tl.load(sinks + heads) * LOG2E - row_max, 120.0))
    total *= 1 / tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    if gate is not None:
        total *= sigmoid(tl.load(gate + at, inside, 0.0).to(tl.float32))
    tl.store(out + at, downcast(total, out), inside)
