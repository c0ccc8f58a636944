"""Floats as integer keys in the same order, so that NaN has a place and a score can be searched for bit by bit."""

import triton
import triton.language as tl
from triton.language import constexpr

from pdserve.kernels.cuda.common import Value

MASKED_KEY = constexpr(-(2**31) + 1)  # below the key of any score


@triton.jit
def to_sort_key(score: Value) -> Value:
    """A score's key. The two zeros are equal, and NaN is highest, as torch sorts it."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(score != score, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def from_sort_key(key: Value) -> Value:
    """The score that has this key."""
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)
