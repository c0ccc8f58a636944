"""The gate and the norm after a recurrence."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, release_next, sigmoid
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.ssm import GatedNorm


def squares(target: GpuTarget, x: Tensor, gates: Tensor, norm: GatedNorm, group: int, out: Tensor) -> None:
    rows, width = x.shape
    groups = out.shape[1]
    tile = _tile(width)
    _squares[(cdiv(rows, tile["PIECES"]),)](
        x, gates, out, rows, group, groups, next_power_of_2(groups), norm.before_gate, **tile, **target.pdl_options
    )


def gate(
    target: GpuTarget, x: Tensor, gates: Tensor, norm: GatedNorm | None, sums: Tensor | None, group: int, out: Tensor
) -> None:
    width = norm.group_size if norm is not None and sums is None else x.shape[1]
    pieces = x.numel() // width
    tile = _tile(width)
    weight, eps, whole, before = (
        (norm.weight, norm.eps, norm.group_size, norm.before_gate) if norm else (None, 0, 1, False)
    )
    groups = x.shape[1] // width if sums is None else sums.shape[1]
    _gate[(cdiv(pieces, tile["PIECES"]),)](
        x, gates, weight, sums, out, pieces, group, float(eps), groups, whole, before, **tile, **target.pdl_options
    )


def _tile(width: int) -> dict[str, Any]:
    """A piece is the columns of one row that share a norm. A program has whole pieces."""
    columns = next_power_of_2(width)
    warps = min(16, max(4, columns // 256))
    return {"WIDTH": width, "PIECES": cdiv(2048, columns), "COLUMNS": columns, "num_warps": warps}


@triton.jit
def _gated(x: Pointer, gates: Pointer, cells: Value, inside: Value, BEFORE_GATE: constexpr) -> tuple[Value, Value]:
    """The product, and each piece's sum of squares."""
    plain = tl.load(x + cells, inside, 0.0).to(tl.float32)
    opening = tl.load(gates + cells, inside, 0.0).to(tl.float32)
    gated = plain * (opening * sigmoid(opening))
    normed = plain if BEFORE_GATE else gated
    return gated, tl.sum(normed * normed, 1)[:, None]


@triton.jit(do_not_specialize=["rows", "group"])
def _squares(
    x: Pointer,
    gates: Pointer,
    out: Pointer,
    rows: Value,
    group: Value,
    GROUPS: constexpr,
    SLOTS: constexpr,
    BEFORE_GATE: constexpr,
    WIDTH: constexpr,
    PIECES: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    await_inputs(PDL)
    release_next(PDL)
    row = tl.program_id(0) * PIECES + tl.arange(0, PIECES)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    slots = tl.arange(0, SLOTS)[None, :]
    _, total = _gated(x, gates, row.to(tl.int64) * WIDTH + columns, (row < rows) & (columns < WIDTH), BEFORE_GATE)
    tl.store(out + row * GROUPS + slots, tl.where(slots == group, total, 0.0), (row < rows) & (slots < GROUPS))


@triton.jit(do_not_specialize=["pieces", "group"])
def _gate(
    x: Pointer,
    gates: Pointer,
    weight: Pointer,
    sums: Pointer,
    out: Pointer,
    pieces: Value,
    group: Value,
    eps: Value,
    GROUPS: constexpr,
    WHOLE: constexpr,
    BEFORE_GATE: constexpr,
    WIDTH: constexpr,
    PIECES: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """With `sums`, a piece is this rank's WIDTH columns of a group of WHOLE."""
    await_inputs(PDL)
    release_next(PDL)
    piece = tl.program_id(0) * PIECES + tl.arange(0, PIECES)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    cells = piece.to(tl.int64) * WIDTH + columns
    inside = (piece < pieces) & (columns < WIDTH)
    gated, total = _gated(x, gates, cells, inside, BEFORE_GATE)
    if weight is not None:
        if sums is None:
            scale = tl.load(weight + piece % GROUPS * WIDTH + columns, inside, 0.0)
        else:
            scale = tl.load(weight + columns, columns < WIDTH, 0.0)
            total = tl.load(sums + piece * GROUPS + group, piece < pieces, 1.0)
        gated *= tl.rsqrt(total / WHOLE + eps) * scale
    tl.store(out + cells, downcast(gated, out), inside)
