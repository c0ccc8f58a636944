"""The experts' kernels in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, release_next, sigmoid
from pdserve.kernels.cuda.float_keys import MASKED_KEY, from_sort_key, to_sort_key
from pdserve.kernels.cuda.moe.grouped_gemm import GroupedGemm
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.moe import MoEKernels, TopKConfig


class TritonMoE(MoEKernels):
    """`mix` and `add` return float32, since the ranks that have no residual are summed with the one that has."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._target, self._dtype = target, dtype

    def select_experts(self, logits: Tensor, routing: TopKConfig) -> Tensor:
        (rows, count), top_k = logits.shape, routing.top_k
        groups, top_groups = (
            (routing.num_groups, routing.topk_groups) if routing.topk_groups < routing.num_groups else (1, 1)
        )
        sides = (next_power_of_2(groups), next_power_of_2(count // groups))
        tile = (max(1, 128 // (sides[0] * sides[1])), *sides)
        out = logits.new_empty(rows, 2 * top_k, dtype=torch.float32)
        if rows:
            rule = (groups, count // groups, top_groups, top_k, routing.sigmoid, bool(routing.renormalize))
            _route[(cdiv(rows, tile[0]),)](
                logits,
                routing.bias,
                out,
                rows,
                float(routing.scale),
                *rule,
                *tile,
                num_warps=1,
                **self._target.pdl_options,
            )
        return out

    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        rows, top_k, held = len(x), routes.shape[1] // 2, len(up.weight)
        out = x.new_empty(rows, down.out_features, dtype=torch.float32)
        if rows:
            groups = GroupedGemm(self._target, routes, first, held)
            parts = groups.matmul(groups.matmul(x.to(self._dtype), up), down)
            grid, tile = _cover(out)
            _sum[grid](
                parts,
                routes,
                residual,
                out,
                rows,
                first,
                held,
                top_k,
                down.out_features,
                *tile,
                **self._target.pdl_options,
            )
        return out

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=torch.float32)
        if len(x):
            grid, tile = _cover(out)
            _add[grid](x, residual, gate, out, *x.shape, *tile, **self._target.pdl_options)
        return out


def _cover(matrix: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
    """A grid and its tile."""
    rows, width = matrix.shape
    columns = min(next_power_of_2(width), 1024)
    return (cdiv(rows, 1024 // columns), cdiv(width, columns)), (1024 // columns, columns)


@triton.jit
def _best(ranks: Value, COUNT: constexpr) -> Value:
    """Marks each row's highest. Of equal ones, the first wins."""
    columns = tl.arange(0, ranks.shape[1])[None, :]
    for _ in range(COUNT):
        first = tl.min(tl.where(ranks == tl.max(ranks, 1)[:, None], columns, ranks.shape[1]), 1)
        ranks = tl.where(columns == first[:, None], MASKED_KEY - 1, ranks)
    return ranks < MASKED_KEY


@triton.jit
def _bar_groups(ranks: Value, GROUPS: constexpr, TOP_GROUPS: constexpr) -> Value:
    """`ranks` has the shape (row, group, member)."""
    top = tl.max(ranks, 2)
    at_top = ranks == top[:, :, None]
    second = tl.where(tl.sum(at_top.to(tl.int32), 2) > 1, top, tl.max(tl.where(at_top, MASKED_KEY, ranks), 2))
    real = tl.arange(0, ranks.shape[1])[None, :] < GROUPS
    kept = _best(tl.where(real, to_sort_key(from_sort_key(top) + from_sort_key(second)), MASKED_KEY), TOP_GROUPS)
    return tl.where(kept[:, :, None], ranks, MASKED_KEY)


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Value,
    scale: Value,
    GROUPS: constexpr,
    MEMBERS: constexpr,
    TOP_GROUPS: constexpr,
    TOP_K: constexpr,
    SIGMOID: constexpr,
    NORMALIZE: constexpr,
    ROWS: constexpr,
    GROUP_SIDE: constexpr,
    MEMBER_SIDE: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, GROUP_SIDE * MEMBER_SIDE)[None, :]
    expert = column // MEMBER_SIDE * MEMBERS + column % MEMBER_SIDE
    real = (column // MEMBER_SIDE < GROUPS) & (column % MEMBER_SIDE < MEMBERS)
    await_inputs(EARLY)
    scores = tl.load(logits + row * (GROUPS * MEMBERS) + expert, real & (row < rows), 0.0).to(tl.float32)
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.where(real, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    merits = scores
    if bias is not None:
        merits = scores + tl.load(bias + expert, real, 0.0)
    ranks = tl.where(real, to_sort_key(merits), MASKED_KEY)
    if GROUPS > 1:
        ranks = _bar_groups(ranks.reshape(ROWS, GROUP_SIDE, MEMBER_SIDE), GROUPS, TOP_GROUPS)
        ranks = ranks.reshape(ROWS, GROUP_SIDE * MEMBER_SIDE)
    chosen = _best(ranks, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1)[:, None] + 1e-20
    places = out + row * (2 * TOP_K) + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(places, expert.to(tl.float32), chosen & (row < rows))
    tl.store(places + TOP_K, scores * scale, chosen & (row < rows))


@triton.jit(do_not_specialize=["rows", "first", "held"])
def _sum(
    parts: Pointer,
    routes: Pointer,
    residual: Pointer,
    out: Pointer,
    rows: Value,
    first: Value,
    held: Value,
    TOP_K: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(EARLY)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(routes + row * (2 * TOP_K) + choice, row < rows, -1.0)
        here = (expert >= first) & (expert < first + held)
        weight = tl.load(routes + row * (2 * TOP_K) + TOP_K + choice, row < rows, 0.0)
        part = tl.load(parts + (row * TOP_K + choice) * WIDTH + column, inside & here, 0.0)
        total += tl.where(here, weight, 0.0) * part.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, inside)


@triton.jit(do_not_specialize=["rows"])
def _add(
    x: Pointer,
    residual: Pointer,
    gate: Pointer,
    out: Pointer,
    rows: Value,
    WIDTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    release_next(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    await_inputs(EARLY)
    total = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if gate is not None:
        total *= sigmoid(tl.load(gate + row, row < rows, 0.0).to(tl.float32))
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, inside)
