"""The kernels of a mixture of experts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from pdserve.kernels.interface import PackedWeight


@dataclass(frozen=True)
class TopKConfig:
    """How a row's logits choose its experts. Of equal scores, the first wins."""

    top_k: int
    renormalize: bool = True  # the chosen scores, so that they add up to 1
    scale: float = 1.0
    sigmoid: bool = False  # scores are each logit's sigmoid, and otherwise their softmax
    bias: Tensor | None = None  # counts in the choice, but not in the weights
    num_groups: int = 1
    topk_groups: int = 1  # experts come from these alone. A group counts for as much as its best two.


class MoEKernels(ABC):
    def stack_weights(self, weights: Iterable["PackedWeight"], count: int) -> "PackedWeight":
        """Weights of one shape, as one whose tensors have a first dimension of `count`."""
        stacks: dict[str, Any] = {}
        for index, packed in enumerate(weights):
            for name, value in vars(packed).items():
                if isinstance(value, Tensor):
                    if index == 0:
                        stacks[name] = self._allocate(value, (count, *value.shape))
                    stacks[name][index] = value
        return replace(packed, **stacks)

    @abstractmethod
    def select_experts(self, logits: Tensor, routing: TopKConfig) -> Tensor:
        """For each row, its experts in rising order and then their weights."""

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: "PackedWeight",
        down: "PackedWeight",
        first: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The sum of weight * down(up(x)) over a row's experts, plus `residual`.

        The stacks hold the experts from `first` on. Those that they do not hold add nothing.
        """

    @abstractmethod
    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """x * sigmoid(gate) + residual, with one gate a row."""

    def _allocate(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape)
