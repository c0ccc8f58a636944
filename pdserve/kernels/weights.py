"""Weights as kernels take them."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Activation(IntEnum):
    """The activation that is fused into a linear layer. The C++ and Triton kernels rely on these numbers."""

    NONE = 0
    GELU_TANH = 1
    RELU2 = 2
    SOFTCAP = 3  # limit * tanh(x / limit)
    SWIGLU = 4
    GEGLU_TANH = 5
    CLAMPED_SWIGLU = 6  # g * sigmoid(alpha * g) * (u + 1), with the gate g at most `limit` and u within ±`limit`

    @property
    def gated(self) -> bool:
        """Whether the weight's first half of rows is a gate for the second."""
        return self >= Activation.SWIGLU


@dataclass(frozen=True)
class PackedWeight:
    """A linear layer, whose `weight` and `bias` are in the memory layout of the kernel set that packed them.

    A *stack* holds one for each expert, or for each head of MLA: each of its tensors has one more first dimension.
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


@dataclass(frozen=True)
class Norm:
    """The float32 weights of an RMS norm or, with `center`, of a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    center: bool = False
