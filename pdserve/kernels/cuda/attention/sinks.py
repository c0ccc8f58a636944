"""Sinks and a gate, for the result of an attention kernel that has neither."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import LOG2E, Pointer, await_inputs, downcast, release_next, sigmoid
from pdserve.kernels.cuda.target import GpuTarget, cdiv


def apply_sinks_and_gate(
    target: GpuTarget, out: Tensor, totals: Tensor | None, sinks: Tensor | None, gate: Tensor | None
) -> None:
    """Rescales `out` in place. `totals` are each head's log-sum-exp, to the base 2."""
    rows, heads, dim = out.shape
    _apply_sinks_and_gate[rows, cdiv(heads * dim, 1024)](
        out, totals, sinks, gate, heads, dim, 1024, **target.pdl_options
    )


@triton.jit
def _apply_sinks_and_gate(
    out: Pointer,
    totals: Pointer,
    sinks: Pointer,
    gate: Pointer,
    HEADS: constexpr,
    DIM: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = row * HEADS * DIM + columns
    inside = columns < HEADS * DIM
    await_inputs(PDL)
    x = tl.load(out + places, inside, 0.0).to(tl.float32)
    if sinks is not None:
        total = tl.load(totals + row * HEADS + columns // DIM, inside, 0.0)
        x *= sigmoid(total / LOG2E - tl.load(sinks + columns // DIM, inside, 0.0))
    if gate is not None:
        x *= sigmoid(tl.load(gate + places, inside, 0.0).to(tl.float32))
    tl.store(out + places, downcast(x, out), inside)
