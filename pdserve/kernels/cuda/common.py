"""What the Triton kernels share.

Triton compiles a kernel again for each value of a `constexpr`, and for an integer that becomes 1 or a multiple of 16.
So a model's sizes are `constexpr`, and counts that change from step to step are named in `do_not_specialize`.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pdserve.kernels.weights import Activation

Pointer: TypeAlias = tl.tensor  # or None, where a kernel tests for that
Value: TypeAlias = tl.tensor
Values: TypeAlias = tl.tuple

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
LOG2E = constexpr(1.4426950408889634)
FLOAT32_MAX, BFLOAT16_MAX, FLOAT16_MAX, FP8_MAX = (
    constexpr(torch.finfo(dtype).max) for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
)
GELU_TANH, RELU2, SOFTCAP, SWIGLU, GEGLU_TANH, CLAMPED_SWIGLU, LIMITED_SWIGLU = (
    constexpr(int(kind)) for kind in Activation if kind
)


@triton.jit
def release_next(PDL: constexpr) -> None:
    """With programmatic dependent launch (PDL), lets the next kernel start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: constexpr) -> None:
    """With PDL, waits for the kernel before. Until here, one may read only weights and the batch, and not write."""
    if PDL:
        gdc_wait()


@triton.jit
def dot(a: Value, b: Value, total: Value = None) -> Value:
    """a @ b + total. float32 operands keep all their bits, and the interpreter cannot multiply bfloat16."""
    if INTERPRETED or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def clamp(x: Value, limit: Value) -> Value:
    """Limits x to ±limit. NaN stays NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def from_cache(x: Value) -> Value:
    """What was loaded from a KV cache, in its `operand_type`. Bytes are FP8."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        out = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        out = tl.where(bits & 0x7F == 0x7F, float("nan"), out * 256).to(tl.float16)
    elif x.dtype == tl.float32 or x.dtype == tl.bfloat16:
        out = x
    else:
        out = x.to(tl.float16)
    return out


@triton.jit
def fits(x: Value, to: Pointer) -> Value:
    """Whether each float32 is finite and within the range of the type that `to` points to. Bytes are FP8."""
    kind: constexpr = to.dtype.element_ty
    if kind == tl.float32:
        inside = tl.abs(x) <= FLOAT32_MAX
    elif kind == tl.bfloat16:
        inside = tl.abs(x) <= BFLOAT16_MAX
    elif kind == tl.float16:
        inside = tl.abs(x) <= FLOAT16_MAX
    else:
        inside = tl.abs(x) <= FP8_MAX
    return inside


@triton.jit
def rows_fit(x: Value, present: Value, to: Pointer) -> Value:
    """A column that says of each row whether all its `present` numbers fit."""
    return tl.min(tl.where(present, fits(x, to).to(tl.int32), 1), 1, keep_dims=True) == 1


@triton.jit
def poisoned_key(column: Value, DIM: constexpr) -> Value:
    """What the KV cache holds for a token that does not fit it. See `kernels/overflow.py`."""
    return tl.where(column == DIM - 1, float("nan"), 0.0)


@triton.jit
def downcast(x: Value, to: Pointer) -> Value:
    """float32, in the type that `to` points to. A number that is too large for float16 or FP8 becomes NaN."""
    kind: constexpr = to.dtype.element_ty
    if kind == tl.uint8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)  # to the nearest, and ties to even
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last bit is worth 2**-9
        code = tl.where(fits(x, to), tl.where(size < 2**-6, small, normal), 0x7F)
        out = (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    elif kind == tl.float16 or kind == tl.float8e4nv:
        out = tl.where(fits(x, to), x, float("nan")).to(kind)
    else:
        out = rounded(x, kind)
    return out


@triton.jit
def rounded(x: Value, kind: constexpr) -> Value:
    """float32, to the nearest number of a type that has the range for it."""
    if INTERPRETED and kind == tl.bfloat16:  # where a plain cast would cut
        bits = x.to(tl.int32, bitcast=True)
        out = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0).to(tl.int16).to(kind, bitcast=True)
    else:
        out = x.to(kind)
    return out


@triton.jit
def sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def tanh(x: Value) -> Value:
    square = x * x
    return tl.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), 2 * sigmoid(2 * x) - 1)


@triton.jit
def activate(x: Value, up: Value, ACTIVATION: constexpr, limit: Value, alpha: Value) -> Value:
    """A linear layer's activation. With a gated one, `x` is the gate for `up`."""
    if ACTIVATION == GELU_TANH or ACTIVATION == GEGLU_TANH:
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == RELU2:
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == SOFTCAP:
        x = limit * tanh(x / limit)
    elif ACTIVATION == SWIGLU:
        x *= sigmoid(x)
    elif ACTIVATION == CLAMPED_SWIGLU:
        x = tl.where(x > limit, limit, x)
        x *= sigmoid(alpha * x)
        up = clamp(up, limit) + 1
    elif ACTIVATION == LIMITED_SWIGLU:
        x = tl.where(x > limit, limit, x)
        x *= sigmoid(x)
        up = clamp(up, limit)
    if ACTIVATION >= SWIGLU:
        x *= up
    return x


@triton.jit
def scale_and_bias(x: Value, scale: Pointer, bias: Pointer, columns: Value, inside: Value) -> Value:
    """Applies a linear layer's scale and bias to these columns of its sums."""
    if scale is not None:
        x *= tl.load(scale + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    return x


@triton.jit
def find_block(query_start_loc: Pointer, num_seqs: Value, block: Value, ROWS: constexpr) -> tuple[Value, Value]:
    """The sequence of one of `tokens // ROWS + sequences` blocks, and the block's first row within that sequence.

    A block whose first row is past its sequence's last has nothing to do.
    """
    low = 0
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_start_loc + middle) // ROWS + middle <= block
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, (block - tl.load(query_start_loc + low) // ROWS - low) * ROWS
