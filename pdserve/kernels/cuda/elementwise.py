"""The kernels that treat each token alone: embedding look-ups, norms, RoPE and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, poisoned_key, release_next, rows_fit
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2, operand_type
from pdserve.kernels.weights import Norm


def look_up(target: GpuTarget, ids: Tensor, table: Tensor, residual: Tensor | None, first: int, scale: float) -> Tensor:
    """table[ids - first] * scale + residual, where a row that the table lacks is zero."""
    width = table.shape[1]
    out = table.new_empty(len(ids), width, dtype=torch.float32)
    columns = min(1024, next_power_of_2(width))
    grid = len(ids), cdiv(width, columns)
    _look_up[grid](ids, table, residual, out, first, len(table), float(scale), width, columns, **target.pdl_options)
    return out


def normalize(target: GpuTarget, x: Tensor, norm: Norm, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """norm(x) + residual, with one program for each row."""
    out = torch.empty_like(x, dtype=dtype)
    columns = next_power_of_2(x.shape[1])
    _norm[len(x),](
        *(x, norm.weight, norm.bias, residual, out, float(norm.eps), x.shape[1], columns, norm.center),
        num_warps=min(16, max(1, columns // 512)),
        **target.pdl_options,
    )
    return out


def rope_cos_sin(target: GpuTarget, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    out = inv_freq.new_empty(len(positions), 2 * len(inv_freq))
    pairs = len(inv_freq)
    _rope_cos_sin[len(out),](
        positions, inv_freq, out, float(scale), pairs, next_power_of_2(pairs), num_warps=2, **target.pdl_options
    )
    return out


def write_kv(
    target: GpuTarget,
    qkv: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    cos_sin: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
) -> Tensor:
    """`Kernels.write_kv`, in one kernel."""
    _, kv_heads, _, page_size, dim = kv_cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    together = max(1, 1024 // next_power_of_2(dim))
    q = qkv.new_empty(len(qkv), heads * dim, dtype=operand_type(kv_cache))
    q_norm, k_norm = ((norm.weight, float(norm.eps)) for norm in qk_norms) if qk_norms else [(None, 0.0)] * 2
    _write_kv[len(qkv), cdiv(heads + 2 * kv_heads, together)](
        *(
            qkv,
            q,
            target.cache_view(kv_cache),
            slot_mapping,
            cos_sin,
            *q_norm,
            *k_norm,
            heads,
            kv_heads,
            page_size,
            dim,
        ),
        *(0 if cos_sin is None else cos_sin.shape[1] // 2, together, next_power_of_2(dim)),
        **target.pdl_options,
    )
    return q


@triton.jit(do_not_specialize=["first", "count"])
def _look_up(
    ids: Pointer,
    table: Pointer,
    residual: Pointer,
    out: Pointer,
    first: Value,
    count: Value,
    scale: Value,
    WIDTH: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    await_inputs(PDL)
    source = tl.load(ids + row).to(tl.int64) - first
    x = tl.load(table + source * WIDTH + columns, inside & (source >= 0) & (source < count), 0.0).to(tl.float32) * scale
    if residual is not None:
        x += tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, inside)


@triton.jit
def _norm(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    eps: Value,
    WIDTH: constexpr,
    COLUMNS: constexpr,
    CENTER: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    columns = tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside)
    await_inputs(PDL)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if CENTER:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains
    if bias is not None:
        row += tl.load(bias + columns, inside)
    if residual is not None:
        row += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, downcast(row, out), inside)


@triton.jit
def _rope_cos_sin(
    positions: Pointer,
    inv_freq: Pointer,
    out: Pointer,
    scale: Value,
    PAIRS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, COLUMNS)
    await_inputs(PDL)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(inv_freq + pairs, pairs < PAIRS, 0.0)
    tl.store(out + row * 2 * PAIRS + pairs, tl.cos(angles) * scale, pairs < PAIRS)
    tl.store(out + row * 2 * PAIRS + PAIRS + pairs, tl.sin(angles) * scale, pairs < PAIRS)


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
        gain = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + tl.where(is_query, q_eps, k_eps))
        x *= gain * tl.where(is_query, tl.load(q_weight + dims, dims < DIM), tl.load(k_weight + dims, dims < DIM))
    if cos_sin is not None:
        partners = (dims + PAIRS) % (2 * PAIRS)
        rotated = dims < 2 * PAIRS
        other = tl.load(source + partners, inside, 0.0).to(tl.float32)
        if q_weight is not None:
            other *= gain * tl.where(is_query, tl.load(q_weight + partners), tl.load(k_weight + partners))
        angles = cos_sin + row * 2 * PAIRS + dims % PAIRS
        x = tl.where(rotated, x * tl.load(angles) + tl.where(dims < PAIRS, -other, other) * tl.load(angles + PAIRS), x)
    x = tl.where(is_value, given, x)
    tl.store(q + (row * HEADS + heads) * DIM + dims, downcast(x, q), inside & is_query)
    # A key is poisoned if its value does not fit, so each key's row looks at that value too.
    value = tl.load(source + KV_HEADS * DIM + dims, inside & (heads >= HEADS) & (heads < HEADS + KV_HEADS), 0.0)
    sound = rows_fit(x, inside, kv_cache) & rows_fit(value.to(tl.float32), inside, kv_cache)
    x = tl.where(sound, x, tl.where(is_value, 0.0, poisoned_key(dims, DIM)))
    plane = (slot // PAGE * KV_HEADS + (heads - HEADS) % KV_HEADS) * 2 + is_value.to(tl.int64)
    kept = inside & (heads >= HEADS) & (slot >= 0)
    tl.store(kv_cache + (plane * PAGE + slot % PAGE) * DIM + dims, downcast(x, kv_cache), kept)
