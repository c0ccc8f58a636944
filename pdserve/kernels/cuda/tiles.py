"""What the tiled matmuls share. A *strip* is the rows of a weight that one program multiplies."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import SWIGLU, Value, activate


class GemmTile(NamedTuple):
    rows: int
    columns: int  # rows of the weight, a gate's included
    depth: int
    warps: int
    stages: int


@triton.jit
def strip_lines(index: Value, strip: Value, WIDTH: constexpr, HALVES: constexpr, COLUMNS: constexpr) -> Value:
    """The rows of a strip of the weight at `index` in a stack, counted through the whole stack.

    With two halves, each gate lies beside what it gates. Past the weight's end, its last row repeats.
    """
    column = tl.arange(0, COLUMNS)
    output = tl.minimum(strip * (COLUMNS // HALVES) + column // HALVES, WIDTH - 1)
    return (index * HALVES + column % HALVES) * WIDTH + output


@triton.jit
def activate_tile(total: Value, ACTIVATION: constexpr, limit: Value, alpha: Value) -> Value:
    """The activation of sums whose columns are `strip_lines`. A gated one gives half as many columns."""
    if ACTIVATION >= SWIGLU:
        gate, up = tl.split(total.reshape(total.shape[0], total.shape[1] // 2, 2))
    else:
        gate = total
        up = total
    return activate(gate, up, ACTIVATION, limit, alpha)
