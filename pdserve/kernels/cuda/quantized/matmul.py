"""Linear layers with a quantized weight, alone or one for each head."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import SWIGLU, Pointer, Value, await_inputs, downcast, release_next, scale_and_bias
from pdserve.kernels.cuda.linear import epilogue
from pdserve.kernels.cuda.quantized.rounding import MatmulInputs, round_for_matmul
from pdserve.kernels.cuda.quantized.sums import operand_arguments, quantized_sums, quantized_tile
from pdserve.kernels.cuda.target import GpuTarget, cdiv
from pdserve.kernels.cuda.tiles import GemmTile, activate_tile, strip_lines
from pdserve.kernels.weights import Activation, PackedWeight

# The kernel's code depends on the batch only through these. Each is a power of two, so that warm-up meets every case.
MAX_DECODE_ROWS = 16
MAX_SPLIT_ROWS = 64
MAX_MEDIUM_ROWS = 256

MIN_STEPS_PER_SPLIT = 4  # which fill the pipeline of loads
BAND = constexpr(16)  # tiles of rows that take each strip of the weight together, while their inputs stay in L2


def quantized_linear(
    target: GpuTarget, x: Tensor, packed: PackedWeight, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A whole linear layer. With few rows the depth is split among programs, whose sums are added in a fixed order."""
    inputs = round_for_matmul(target, x, packed)
    tile = _tile(target, packed, len(x))
    splits = _count_splits(target, packed, tile) if len(x) <= MAX_SPLIT_ROWS else 1
    if splits == 1:
        out = x.new_empty(len(x), 1, packed.out_features, dtype=dtype)
        _launch(target, inputs, packed, tile, residual, out)
        return out.flatten(1)
    width = len(packed.weight)
    bare = replace(packed, scale=None, bias=None, activation=Activation.NONE, out_features=width)
    partial_sums = x.new_empty(len(x), splits, width, dtype=torch.float32)
    _launch(target, inputs, bare, tile, None, partial_sums, splits)
    return epilogue(target, partial_sums, packed, residual, dtype, splits)


def quantized_each_head(target: GpuTarget, x: Tensor, stack: PackedWeight, out: Tensor) -> None:
    """The start of each head of `x`, times that head's weight, into the start of that head of `out`."""
    inputs = round_for_matmul(target, x.flatten(0, 1), stack)
    _launch(target, inputs, stack, _tile(target, stack, len(x)), None, out)


def _tile(target: GpuTarget, packed: PackedWeight, rows: int) -> GemmTile:
    return quantized_tile(target, packed, 16 if rows <= MAX_DECODE_ROWS else 64 if rows <= MAX_MEDIUM_ROWS else 128)


def _count_splits(target: GpuTarget, packed: PackedWeight, tile: GemmTile) -> int:
    """Enough that every SM has several programs, whose loads together keep the memory busy."""
    wanted_programs = target.num_sms * (4 if tile.rows <= MAX_DECODE_ROWS else 2)
    wanted_splits = max(1, wanted_programs // cdiv(len(packed.weight), tile.columns))
    steps = cdiv(packed.in_features, tile.depth)
    return cdiv(steps, max(MIN_STEPS_PER_SPLIT, cdiv(steps, wanted_splits)))


def _launch(
    target: GpuTarget,
    inputs: MatmulInputs,
    packed: PackedWeight,
    tile: GemmTile,
    residual: Tensor | None,
    out: Tensor,
    splits: int = 1,
) -> None:
    """`out` has the shape (row, head or split, column)."""
    rows, parts, out_stride = out.shape
    _matmul[cdiv(rows, tile.rows) * cdiv(packed.weight.shape[-2], tile.columns), parts](
        **operand_arguments(target, inputs, packed, tile),
        scale=packed.scale,
        bias=packed.bias,
        residual=residual,
        out=out,
        rows=rows,
        limit=float(packed.limit),
        alpha=float(packed.alpha),
        HEADS=parts // splits,
        SPLITS=splits,
        X_STRIDE=inputs.values.shape[1],
        OUT_STRIDE=out_stride,
        DEPTH=packed.in_features,
        WIDTH=packed.out_features,
        ACTIVATION=int(packed.activation),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **target.pdl_options,
    )


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    group_scales: Pointer,
    zeros: Pointer,
    scale: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    rows: Value,
    limit: Value,
    alpha: Value,
    HEADS: constexpr,
    SPLITS: constexpr,
    X_STRIDE: constexpr,
    X_GROUPS: constexpr,
    OUT_STRIDE: constexpr,
    DEPTH: constexpr,
    WIDTH: constexpr,
    ACTIVATION: constexpr,
    VALUE_TYPE: constexpr,
    GROUP: constexpr,
    RUN: constexpr,
    STAGES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    STEP: constexpr,
    PDL: constexpr,
) -> None:
    """A program multiplies a tile of rows by a strip of one head's weight, over one split of the depth."""
    HALVES: constexpr = 2 if ACTIVATION >= SWIGLU else 1
    OUTPUTS: constexpr = COLUMNS // HALVES
    STRIPS: constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    STEPS: constexpr = (DEPTH + STEP - 1) // STEP
    STEPS_PER_SPLIT: constexpr = (STEPS + SPLITS - 1) // SPLITS
    release_next(PDL)
    first_tile = tl.program_id(0) // (BAND * STRIPS) * BAND
    band_tiles = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, BAND)
    within_band = tl.program_id(0) % (BAND * STRIPS)
    strip = within_band // band_tiles
    row = (first_tile + within_band % band_tiles) * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(1) // SPLITS
    first_step = tl.program_id(1) % SPLITS * STEPS_PER_SPLIT
    end_step = tl.minimum(first_step + STEPS_PER_SPLIT, STEPS)
    x_rows = tl.minimum(row, rows - 1) * HEADS + head
    lines = strip_lines(head, strip, WIDTH, HALVES, COLUMNS)

    await_inputs(PDL)
    total = quantized_sums(
        x,
        x_scales,
        weights,
        group_scales,
        zeros,
        x_rows,
        lines,
        first_step,
        end_step,
        X_STRIDE,
        X_GROUPS,
        DEPTH,
        STEP,
        VALUE_TYPE,
        GROUP,
        RUN,
        STAGES,
    )
    total = scale_and_bias(total, scale, bias, lines[None, :], lines[None, :] >= 0)
    result = activate_tile(total, ACTIVATION, limit, alpha)

    outputs = strip * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    places = (row.to(tl.int64)[:, None] * (HEADS * SPLITS) + tl.program_id(1)) * OUT_STRIDE + outputs
    inside = (row[:, None] < rows) & (outputs < WIDTH)
    if residual is not None:
        result += tl.load(residual + places, inside).to(tl.float32)
    tl.store(out + places, downcast(result, out), inside)
