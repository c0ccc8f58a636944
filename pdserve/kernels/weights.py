"""Weights as kernels take them."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.kernels.quantized import QuantScheme


class Activation(IntEnum):
    """The activation that is fused into a linear layer. The C++ and Triton kernels rely on these numbers."""

    NONE = 0
    GELU_TANH = 1
    RELU2 = 2
    SOFTCAP = 3  # limit * tanh(x / limit)
    SWIGLU = 4
    GEGLU_TANH = 5
    CLAMPED_SWIGLU = 6  # g * sigmoid(alpha * g) * (u + 1), with the gate g at most `limit` and u within ±`limit`
    LIMITED_SWIGLU = 7  # g * sigmoid(g) * u, with the same limits

    @property
    def gated(self) -> bool:
        """Whether the weight's first half of rows is a gate for the second."""
        return self >= Activation.SWIGLU


class InputRounding(NamedTuple):
    """The type in which a matmul with a quantized weight multiplies. Sums are exact, or float32.

    With int8 or FP8, each group of a row's inputs is scaled to fill that type's range, and multiplies the weight's
    values as they are. With a 16-bit type, both the inputs and the weight, with its group scales, are rounded to it.
    """

    dtype: torch.dtype = torch.float32
    group_size: int | None = None  # of the inputs that share a scale. None is the whole row.


@dataclass(frozen=True)
class PackedWeight:
    """A linear layer, whose `weight` and `bias` are in the memory layout of the kernel set that packed them.

    A *stack* holds one for each expert, or for each head of MLA: each of its tensors has one more first dimension.
    Unless the activation is gated, a flattened `bias` is in row order in every kernel set, followed by any padding.
    """

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int  # after the activation, so half of the weight's rows if that is gated
    activation: Activation

    # These are the same in every kernel set, and are set with `dataclasses.replace`:
    scale: Tensor | None = None  # float32, one for each row of the weight
    limit: float = 0.0  # see `Activation`
    alpha: float = 1.0
    float32_output: bool = False  # even in a kernel set whose activations have 16 bits

    escapes: Tensor | None = None  # the rest of a weight that the C++ kernels have compressed: see cpu/compression.py

    # For a `QuantizedWeight`, whose values are in `weight` and whose row scales are in `scale`:
    scheme: QuantScheme | None = None
    group_scales: Tensor | None = None  # these two are in the kernel set's layout
    zeros: Tensor | None = None
    block_scales: Tensor | None = (
        None  # for a GPU library: `group_scales` again, once for each 128 rows that share them
    )
    input_rounding: InputRounding = InputRounding()  # noqa: RUF009 (immutable)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))


def limit_swiglu(packed: PackedWeight, limit: float) -> PackedWeight:
    """A SwiGLU layer, or a stack of them, with DeepSeek-V4's clamp before the activation."""
    return replace(packed, activation=Activation.LIMITED_SWIGLU, limit=limit)


@dataclass(frozen=True)
class Norm:
    """The float32 weights of an RMS norm or, with `center`, of a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    center: bool = False
