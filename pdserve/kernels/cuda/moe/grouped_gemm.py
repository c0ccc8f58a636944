"""Grouped matmuls, in which each row has the weight of its own expert.

A *pair* is one of a token's choices of expert, and is numbered row * top_k + choice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import (
    SWIGLU,
    Pointer,
    Value,
    await_inputs,
    dot,
    downcast,
    release_next,
    scale_and_bias,
)
from pdserve.kernels.cuda.quantized.rounding import round_for_matmul
from pdserve.kernels.cuda.quantized.sums import operand_arguments, quantized_sums, quantized_tile
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.cuda.tiles import GemmTile, activate_tile, strip_lines
from pdserve.kernels.weights import PackedWeight

MAX_UNSORTED_ROWS = 16  # rows, which fit any tile and so need no sorting
PAIRS_PER_SORT = 512  # pairs, by one program


class GroupedGemm:
    """A batch's pairs, sorted by their expert among the `held` from `first` on, for the matmuls to share."""

    def __init__(self, target: GpuTarget, routes: Tensor, first: int, held: int) -> None:
        self._target = target
        self._routes = routes
        self._first = first
        self._held = held
        self._rows, self._top_k = rows, top_k = len(routes), routes.shape[1] // 2
        self._sorted: tuple[Tensor, Tensor] | tuple[None, None] = (None, None)
        if rows > MAX_UNSORTED_ROWS:
            self._sorted = routes.new_zeros(held, dtype=torch.int32), routes.new_empty(held, rows, dtype=torch.int32)
            grid = (cdiv(rows * top_k, PAIRS_PER_SORT),)
            _sort[grid](routes, *self._sorted, rows, first, held, top_k, PAIRS_PER_SORT, **target.pdl_options)

    def matmul(self, x: Tensor, stack: PackedWeight, weighted: bool = False) -> Tensor:
        """Each pair's row times its expert's weight. It is left unwritten where the expert is not held.

        `x` has the activations' type, and a row for each token or for each pair.
        With `weighted`, a row is first multiplied by its pair's weight in the routes.
        """
        rows = self._rows
        held = self._held
        pairs = self._rows * self._top_k
        tile = self._tile(stack)
        out = x.new_empty(pairs, stack.out_features)
        most = min(pairs, pairs // tile.rows + held, held * cdiv(rows, tile.rows))
        _product[(most * cdiv(stack.weight.shape[1], tile.columns),)](
            *(stack.scale, stack.bias, out, self._routes, *self._sorted),
            *(rows, self._first, float(stack.limit), float(stack.alpha)),
            **self._operands(x, stack, tile),
            HELD=held,
            HELD_SIDE=next_power_of_2(held),
            TOP_K=self._top_k,
            TOP_K_SIDE=next_power_of_2(self._top_k),
            SHARING=pairs // len(x),
            WEIGHTED=weighted,
            DEPTH=stack.in_features,
            WIDTH=stack.out_features,
            ACTIVATION=int(stack.activation),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._target.pdl_options,
        )
        return out

    def _operands(self, x: Tensor, stack: PackedWeight, tile: GemmTile) -> dict[str, Any]:
        if stack.scheme is None:
            return {"x": x, "weights": stack.weight}
        return operand_arguments(self._target, round_for_matmul(self._target, x, stack), stack, tile)

    def _tile(self, stack: PackedWeight) -> GemmTile:
        tile = self._unquantized_tile(stack)
        return tile if stack.scheme is None else quantized_tile(self._target, stack, tile.rows)

    def _unquantized_tile(self, stack: PackedWeight) -> GemmTile:
        rows_per_expert = self._rows * min(1, self._top_k / self._held)  # an expert's rows, if no others took any
        if stack.weight.dtype is torch.float32:
            return GemmTile(MAX_UNSORTED_ROWS, 64, 32, 4, 2)
        if self._rows <= MAX_UNSORTED_ROWS or rows_per_expert <= 8:
            return GemmTile(MAX_UNSORTED_ROWS, 64, 128, 4, 4)
        if rows_per_expert <= 96:
            return GemmTile(64, 128, 64, 4, 4)
        if self._target.shared_bytes >= 200 << 10 and stack.in_features >= 2048:
            return GemmTile(128, 256, 64, 8, 4)
        return GemmTile(128, 128, 64, 8, 3)  # two programs share a processor, and hide each other's start and end


@triton.jit(do_not_specialize=["rows", "first", "held"])
def _sort(
    routes: Pointer,
    counts: Pointer,
    members: Pointer,
    rows: Value,
    first: Value,
    held: Value,
    TOP_K: constexpr,
    PAIRS: constexpr,
    PDL: constexpr,
) -> None:
    """Lists each expert's pairs. They come in any order, since no result depends on its place in a tile."""
    release_next(PDL)
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    await_inputs(PDL)
    named = tl.load(routes + pair // TOP_K * TOP_K + pair, pair < rows * TOP_K, -1.0) - first
    here = (named >= 0) & (named < held)
    expert = tl.where(here, named, 0.0).to(tl.int32)
    place = tl.atomic_add(counts + expert, 1, here, sem="relaxed")
    tl.store(members + expert * rows + place, pair, here & (place < rows))


@triton.jit
def _sorted_work(
    counts: Pointer,
    members: Pointer,
    rows: Value,
    HELD: constexpr,
    HELD_SIDE: constexpr,
    ROWS: constexpr,
    STRIPS: constexpr,
) -> tuple[Value, Value, Value]:
    """This program's expert or -1, its strip of that weight, and its pairs or -1s.

    Programs that share a strip are neighbours, so that it comes from memory once.
    """
    experts = tl.arange(0, HELD_SIDE)
    sizes = (tl.minimum(tl.load(counts + experts, experts < HELD, 0), rows) + ROWS - 1) // ROWS * STRIPS
    before = tl.cumsum(sizes, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32), 0)
    within = tl.program_id(0) - tl.sum(tl.where(before, sizes, 0), 0)
    count = tl.minimum(tl.load(counts + expert, expert < HELD, 0), rows)
    tiles = tl.maximum((count + ROWS - 1) // ROWS, 1)
    place = within % tiles * ROWS + tl.arange(0, ROWS)
    pairs = tl.load(members + expert * rows + place, place < count, -1)
    return tl.where(expert < HELD, expert, -1), within // tiles, pairs


@triton.jit
def _unsorted_work(
    routes: Pointer,
    rows: Value,
    first: Value,
    HELD: constexpr,
    TOP_K: constexpr,
    TOP_K_SIDE: constexpr,
    ROWS: constexpr,
    STRIPS: constexpr,
) -> tuple[Value, Value, Value]:
    """The same where one tile has every row. There are programs for each expert or each pair, whichever are fewer."""
    index = tl.program_id(0) // STRIPS
    row = tl.arange(0, ROWS)[:, None]
    choice = tl.arange(0, TOP_K_SIDE)[None, :]
    named = tl.load(routes + row * (2 * TOP_K) + choice, (row < rows) & (choice < TOP_K), -1.0) - first
    by_pair = rows * TOP_K < HELD
    expert = tl.where(by_pair, tl.load(routes + index // TOP_K * TOP_K + index) - first, index.to(tl.float32))
    pairs = tl.max(tl.where(named == expert, row * TOP_K + choice, -1), 1)
    leader = tl.min(tl.where(pairs < 0, ROWS * TOP_K, pairs), 0)  # which works for all of its expert's pairs
    wanted = (expert >= 0) & (expert < HELD) & tl.where(by_pair, leader == index, leader < ROWS * TOP_K)
    return tl.where(wanted, expert, -1.0).to(tl.int32), tl.program_id(0) % STRIPS, pairs


@triton.jit
def _sums(
    x: Pointer, weights: Pointer, x_rows: Value, present: Value, lines: Value, DEPTH: constexpr, STEP: constexpr
) -> Value:
    """x[x_rows] @ weights[lines].T, in float32."""
    along = tl.arange(0, STEP)
    left = x + x_rows.to(tl.int64)[:, None] * DEPTH + along[None, :]
    right = weights + lines.to(tl.int64)[None, :] * DEPTH + along[:, None]
    total = tl.zeros((x_rows.shape[0], lines.shape[0]), tl.float32)
    for start in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            a = tl.load(left + start, present, 0.0)
            b = tl.load(right + start)
        else:
            within = start + along < DEPTH
            a = tl.load(left + start, present & within[None, :], 0.0)
            b = tl.load(right + start, within[:, None], 0.0)
        total = dot(a, b, total)
    return total


@triton.jit(do_not_specialize=["rows", "first"])
def _product(
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    routes: Pointer,
    counts: Pointer,
    members: Pointer,
    rows: Value,
    first: Value,
    limit: Value,
    alpha: Value,
    x: Pointer,
    weights: Pointer,
    HELD: constexpr,
    HELD_SIDE: constexpr,
    TOP_K: constexpr,
    TOP_K_SIDE: constexpr,
    SHARING: constexpr,  # pairs to a row of x
    WEIGHTED: constexpr,
    DEPTH: constexpr,
    WIDTH: constexpr,
    ACTIVATION: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    STEP: constexpr,
    PDL: constexpr,
    x_scales: Pointer = None,  # from here on, for a quantized weight: see `quantized_sums`
    group_scales: Pointer = None,
    zeros: Pointer = None,
    X_GROUPS: constexpr = None,
    VALUE_TYPE: constexpr = None,
    GROUP: constexpr = None,
    RUN: constexpr = None,
    STAGES: constexpr = None,
) -> None:
    """A program multiplies one tile of an expert's pairs by one strip of its weight, and applies the epilogue."""
    HALVES: constexpr = 2 if ACTIVATION >= SWIGLU else 1
    OUTPUTS: constexpr = COLUMNS // HALVES
    STRIPS: constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    release_next(PDL)
    await_inputs(PDL)
    if counts is None:
        expert, strip, pairs = _unsorted_work(routes, rows, first, HELD, TOP_K, TOP_K_SIDE, ROWS, STRIPS)
    else:
        expert, strip, pairs = _sorted_work(counts, members, rows, HELD, HELD_SIDE, ROWS, STRIPS)
    if expert < 0:
        return

    lines = strip_lines(expert, strip, WIDTH, HALVES, COLUMNS)
    x_rows = tl.maximum(pairs, 0) // SHARING
    present = pairs[:, None] >= 0
    if VALUE_TYPE is None:
        total = _sums(x, weights, x_rows, present, lines, DEPTH, STEP)
    else:
        total = quantized_sums(
            x,
            x_scales,
            weights,
            group_scales,
            zeros,
            x_rows,
            lines,
            0,
            (DEPTH + STEP - 1) // STEP,
            DEPTH,
            X_GROUPS,
            DEPTH,
            STEP,
            VALUE_TYPE,
            GROUP,
            RUN,
            STAGES,
        )

    if WEIGHTED:
        total *= tl.load(routes + (pairs // TOP_K + 1) * TOP_K + pairs, pairs >= 0, 0.0)[:, None]
    total = scale_and_bias(total, scale, bias, lines[None, :], lines[None, :] >= 0)
    outputs = strip * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    result = downcast(activate_tile(total, ACTIVATION, limit, alpha), out)
    tl.store(out + pairs.to(tl.int64)[:, None] * WIDTH + outputs, result, present & (outputs < WIDTH))
