"""What lies between the QKV projection and attention: norms of heads, RoPE and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, poisoned_key, release_next, rows_fit
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2, operand_type
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import QueryScale
from pdserve.kernels.weights import Norm


def qk_mean_squares(target: GpuTarget, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
    """`Kernels.qk_mean_squares`, with one program for each result."""
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    columns = next_power_of_2(max(q_width, k_width))
    _qk_mean_squares[len(qkv), 2](
        *(qkv, out, float(scale), qkv.shape[1], q_width, k_width, columns),
        num_warps=min(16, max(1, columns // 512)),
        **target.pdl_options,
    )
    return out


def write_kv(
    target: GpuTarget,
    qkv: Tensor,
    kv_cache: Tensor,
    batch: ForwardBatch,
    cos_sin: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    value_norm: Norm | None,
    query_scale: QueryScale | None,
    mean_squares: Tensor | None,
) -> Tensor:
    """`Kernels.write_kv`, in one kernel."""
    _, kv_heads, _, page_size, dim = kv_cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    together = max(1, 1024 // next_power_of_2(dim))
    pairs = 0 if cos_sin is None else cos_sin.shape[1] // 2
    q = qkv.new_empty(len(qkv), heads * dim, dtype=operand_type(kv_cache))
    q_norm, k_norm = qk_norms or (None, None)
    beta, period, offset = query_scale or (0, 0, 0)
    _write_kv[len(qkv), cdiv(heads + 2 * kv_heads, together)](
        *(qkv, q, target.cache_view(kv_cache) if kv_heads else None, batch.slot_mapping, cos_sin),
        *(*_norm_arguments(q_norm), *_norm_arguments(k_norm), *_norm_arguments(value_norm), mean_squares),
        *(batch.positions, float(beta), period, offset),
        *(heads, kv_heads, page_size, dim, pairs, together, next_power_of_2(dim)),
        **target.pdl_options,
    )
    return q


def _norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))


@triton.jit
def _qk_mean_squares(
    qkv: Pointer,
    out: Pointer,
    scale: Value,
    WIDTH: constexpr,
    Q_WIDTH: constexpr,
    K_WIDTH: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)  # 0 for the queries, and 1 for the keys
    width = tl.where(part == 0, Q_WIDTH, K_WIDTH)
    columns = tl.arange(0, COLUMNS)
    await_inputs(PDL)
    x = tl.load(qkv + row * WIDTH + part * Q_WIDTH + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + row * 2 + part, tl.sum(x * x) / width * scale)


@triton.jit
def _write_kv(
    qkv: Pointer,
    q: Pointer,
    kv_cache: Pointer,
    slot_mapping: Pointer,
    cos_sin: Pointer,
    q_weight: Pointer,
    q_eps: Value,
    k_weight: Pointer,
    k_eps: Value,
    v_weight: Pointer,
    v_eps: Value,
    mean_squares: Pointer,
    positions: Pointer,
    beta: Value,
    PERIOD: constexpr,
    OFFSET: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    PAGE: constexpr,
    DIM: constexpr,
    PAIRS: constexpr,
    TOGETHER: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """A program has TOGETHER heads of one token, counted through its queries, its keys and its values."""
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, COLUMNS)[None, :]
    heads = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    inside = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * DIM
    slot = tl.load(slot_mapping + row).to(tl.int64)
    await_inputs(PDL)
    given = tl.load(source + dims, inside, 0.0).to(tl.float32)
    x = given
    if q_weight is not None:
        if mean_squares is not None:
            mean_square = tl.load(mean_squares + row * 2 + tl.where(is_query, 0, 1))
            q_weights = q_weight + tl.where(is_query, heads, 0) * DIM
            k_weights = k_weight + tl.where(is_query | is_value, 0, heads - HEADS) * DIM
        else:
            mean_square = tl.sum(x * x, 1, keep_dims=True) / DIM
            q_weights = q_weight
            k_weights = k_weight
        gain = tl.rsqrt(mean_square + tl.where(is_query, q_eps, k_eps))
        x *= gain * tl.where(is_query, tl.load(q_weights + dims, dims < DIM), tl.load(k_weights + dims, dims < DIM))
    if cos_sin is not None:
        partners = (dims + PAIRS) % (2 * PAIRS)
        rotated = dims < 2 * PAIRS
        other = tl.load(source + partners, inside, 0.0).to(tl.float32)
        if q_weight is not None:
            other *= gain * tl.where(is_query, tl.load(q_weights + partners), tl.load(k_weights + partners))
        angles = cos_sin + row * 2 * PAIRS + dims % PAIRS
        x = tl.where(rotated, x * tl.load(angles) + tl.where(dims < PAIRS, -other, other) * tl.load(angles + PAIRS), x)
    queries = x
    if PERIOD:
        periods = (tl.load(positions + row) + OFFSET) // PERIOD
        queries *= 1 + beta * tl.log(1 + periods.to(tl.float32))
    tl.store(q + (row * HEADS + heads) * DIM + dims, downcast(queries, q), inside & is_query)
    if KV_HEADS:
        # A key is poisoned if its value does not fit, so each key's row looks at that value too.
        is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
        value = tl.where(is_value, given, tl.load(source + KV_HEADS * DIM + dims, inside & is_key, 0.0).to(tl.float32))
        if v_weight is not None:
            value_gain = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / DIM + v_eps)
            value *= value_gain * tl.load(v_weight + dims, dims < DIM, 0.0)
        x = tl.where(is_value, value, x)
        sound = rows_fit(x, inside, kv_cache) & rows_fit(value, inside, kv_cache)
        x = tl.where(sound, x, tl.where(is_value, 0.0, poisoned_key(dims, DIM)))
        plane = (slot // PAGE * KV_HEADS + (heads - HEADS) % KV_HEADS) * 2 + is_value.to(tl.int64)
        kept = inside & (heads >= HEADS) & (slot >= 0)
        tl.store(kv_cache + (plane * PAGE + slot % PAGE) * DIM + dims, downcast(x, kv_cache), kept)
