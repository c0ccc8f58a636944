"""The MoE kernels in Triton."""

from collections.abc import Iterable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, release_next, sigmoid
from pdserve.kernels.cuda.float_keys import MASKED_KEY, from_sort_key, to_sort_key
from pdserve.kernels.cuda.moe.grouped_gemm import GroupedGemm
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.moe import NO_EXPERT, MoEKernels, Scoring, TopKConfig
from pdserve.kernels.weights import PackedWeight

SIGMOID = constexpr(int(Scoring.SIGMOID))
SQRT_SOFTPLUS = constexpr(int(Scoring.SQRT_SOFTPLUS))
UNUSED_CHOICE = constexpr(float(NO_EXPERT))


class TritonMoE(MoEKernels):
    """`fused_moe` and `gated_add` return float32: the ranks that have no residual are summed with the one that has."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._target = target
        self._dtype = dtype

    def stack_weights(self, weights: Iterable[PackedWeight], count: int) -> PackedWeight:
        """No library multiplies a stack, so it has no `block_scales`."""
        return super().stack_weights((replace(packed, block_scales=None) for packed in weights), count)

    def select_experts(self, logits: Tensor, config: TopKConfig, fixed_experts: Tensor | None = None) -> Tensor:
        rows, count = logits.shape
        top_k = config.top_k
        groups, top_groups = (
            (config.num_groups, config.topk_groups) if config.topk_groups < config.num_groups else (1, 1)
        )
        sides = (next_power_of_2(groups), next_power_of_2(count // groups))
        tile = (max(1, 128 // (sides[0] * sides[1])), *sides)
        out = logits.new_empty(rows, 2 * top_k, dtype=torch.float32)
        if rows:
            shape = (groups, count // groups, top_groups, config.group_score_terms, top_k)
            rule = (int(config.scoring), config.chooses_by_logits, bool(config.renormalize))
            _route[(cdiv(rows, tile[0]),)](
                logits,
                config.bias,
                fixed_experts,
                out,
                rows,
                float(config.scale),
                *shape,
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
        first_expert: int,
        residual: Tensor | None = None,
        weight_on_input: bool = False,
    ) -> Tensor:
        rows = len(x)
        top_k = routes.shape[1] // 2
        num_local_experts = len(up.weight)
        out = x.new_empty(rows, down.out_features, dtype=torch.float32)
        if rows:
            groups = GroupedGemm(self._target, routes, first_expert, num_local_experts)
            parts = groups.matmul(groups.matmul(x.to(self._dtype), up, weight_on_input), down)
            grid, tile = _cover(out)
            _sum[grid](
                parts,
                routes,
                residual,
                out,
                rows,
                first_expert,
                num_local_experts,
                top_k,
                not weight_on_input,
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
    """A grid and a tile that cover a matrix."""
    rows, width = matrix.shape
    columns = min(next_power_of_2(width), 1024)
    return (cdiv(rows, 1024 // columns), cdiv(width, columns)), (1024 // columns, columns)


@triton.jit
def _best(sort_keys: Value, COUNT: constexpr) -> Value:
    """Marks each row's COUNT highest keys. Of equal ones, the first wins."""
    columns = tl.arange(0, sort_keys.shape[1])[None, :]
    for _ in range(COUNT):
        first = tl.min(tl.where(sort_keys == tl.max(sort_keys, 1)[:, None], columns, sort_keys.shape[1]), 1)
        sort_keys = tl.where(columns == first[:, None], MASKED_KEY - 1, sort_keys)
    return sort_keys < MASKED_KEY


@triton.jit
def _bar_groups(sort_keys: Value, GROUPS: constexpr, TOP_GROUPS: constexpr, TERMS: constexpr) -> Value:
    """Masks the experts outside each row's best groups. `sort_keys` has the shape (row, group, member)."""
    top = tl.max(sort_keys, 2)
    group_keys = top
    if TERMS == 2:
        at_top = sort_keys == top[:, :, None]
        second = tl.where(tl.sum(at_top.to(tl.int32), 2) > 1, top, tl.max(tl.where(at_top, MASKED_KEY, sort_keys), 2))
        group_keys = to_sort_key(from_sort_key(top) + from_sort_key(second))
    real = tl.arange(0, sort_keys.shape[1])[None, :] < GROUPS
    kept = _best(tl.where(real, group_keys, MASKED_KEY), TOP_GROUPS)
    return tl.where(kept[:, :, None], sort_keys, MASKED_KEY)


@triton.jit
def _scores(logits: Value, real: Value, SCORING: constexpr) -> Value:
    """The scores of the `real` columns. See `Scoring`."""
    if SCORING == SIGMOID:
        scores = sigmoid(logits)
    elif SCORING == SQRT_SOFTPLUS:
        power = tl.exp(tl.where(logits > 20, 20.0, logits))
        log1p = tl.where(power < 0.02, power * (1 - power * (0.5 - power / 3)), tl.log(1 + power))
        scores = tl.sqrt(tl.where(logits > 20, logits, log1p))
    else:
        scores = tl.where(real, logits, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    return scores


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: Pointer,
    bias: Pointer,
    fixed_experts: Pointer,
    out: Pointer,
    rows: Value,
    scale: Value,
    GROUPS: constexpr,
    MEMBERS: constexpr,
    TOP_GROUPS: constexpr,
    GROUP_SCORE_TERMS: constexpr,
    TOP_K: constexpr,
    SCORING: constexpr,
    BY_LOGITS: constexpr,
    NORMALIZE: constexpr,
    ROWS: constexpr,
    GROUP_SIDE: constexpr,
    MEMBER_SIDE: constexpr,
    PDL: constexpr,
) -> None:
    """`MoEKernels.select_experts`. Groups and their members are each padded to a power of two."""
    release_next(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, GROUP_SIDE * MEMBER_SIDE)[None, :]
    expert = column // MEMBER_SIDE * MEMBERS + column % MEMBER_SIDE
    real = (column // MEMBER_SIDE < GROUPS) & (column % MEMBER_SIDE < MEMBERS)
    await_inputs(PDL)
    merits = tl.load(logits + row * (GROUPS * MEMBERS) + expert, real & (row < rows), 0.0).to(tl.float32)
    scores = _scores(merits, real, SCORING)
    if fixed_experts is not None:
        mentions = tl.zeros(scores.shape, tl.float32)
        for choice in tl.static_range(TOP_K):
            named = tl.load(fixed_experts + row * TOP_K + choice, row < rows, 0.0)
            mentions += (real & (expert == named)).to(tl.float32)
        chosen = mentions > 0
        scores *= mentions
        unused = (column >= tl.sum(chosen.to(tl.int32), 1)[:, None]) & (column < TOP_K) & (row < rows)
        tl.store(out + row * (2 * TOP_K) + column, UNUSED_CHOICE, unused)
        tl.store(out + row * (2 * TOP_K) + TOP_K + column, 0.0, unused)
    else:
        if not BY_LOGITS:
            merits = scores
        if bias is not None:
            merits += tl.load(bias + expert, real, 0.0)
        sort_keys = tl.where(real, to_sort_key(merits), MASKED_KEY)
        if GROUPS > 1:
            sort_keys = sort_keys.reshape(ROWS, GROUP_SIDE, MEMBER_SIDE)
            sort_keys = _bar_groups(sort_keys, GROUPS, TOP_GROUPS, GROUP_SCORE_TERMS)
            sort_keys = sort_keys.reshape(ROWS, GROUP_SIDE * MEMBER_SIDE)
        chosen = _best(sort_keys, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1)[:, None] + 1e-20
    places = out + row * (2 * TOP_K) + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(places, expert.to(tl.float32), chosen & (row < rows))
    tl.store(places + TOP_K, scores * scale, chosen & (row < rows))


@triton.jit(do_not_specialize=["rows", "first_expert", "num_local_experts"])
def _sum(
    parts: Pointer,
    routes: Pointer,
    residual: Pointer,
    out: Pointer,
    rows: Value,
    first_expert: Value,
    num_local_experts: Value,
    TOP_K: constexpr,
    WEIGHTED: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """Adds up the results of each row's experts, each times its weight if WEIGHTED, and the residual."""
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(PDL)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(routes + row * (2 * TOP_K) + choice, row < rows, -1.0)
        here = (expert >= first_expert) & (expert < first_expert + num_local_experts)
        part = tl.load(parts + (row * TOP_K + choice) * WIDTH + column, inside & here, 0.0).to(tl.float32)
        if WEIGHTED:
            weight = tl.load(routes + row * (2 * TOP_K) + TOP_K + choice, row < rows, 0.0)
            part *= tl.where(here, weight, 0.0)
        total += part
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
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    await_inputs(PDL)
    total = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if gate is not None:
        total *= sigmoid(tl.load(gate + row, row < rows, 0.0).to(tl.float32))
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, inside)
