"""The kernels of a mixture of experts, which a kernel set offers as `moe`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pdserve.kernels.weights import PackedWeight


@dataclass(frozen=True)
class TopKConfig:
    """How a token's router logits choose its experts. Of equal scores, the first wins."""

    top_k: int
    renormalize: bool = True  # the chosen scores, so that they add up to 1
    scale: float = 1.0  # of the weights
    sigmoid: bool = False  # scores are each logit's sigmoid, and otherwise their softmax
    bias: Tensor | None = None  # counts in the choice, but not in the weights
    num_groups: int = 1
    topk_groups: int = 1  # experts come from the best groups alone. A group's score is the sum of its best two.


class MoEKernels(ABC):
    """Routing, and the experts' MLPs."""

    def stack_weights(self, weights: Iterable[PackedWeight], count: int) -> PackedWeight:
        """Joins `count` weights of one shape into a stack. They are taken one at a time, so none is held twice."""
        stacks: dict[str, Any] = {}
        for index, packed in enumerate(weights):
            for name, value in vars(packed).items():
                if isinstance(value, Tensor):
                    if index == 0:
                        stacks[name] = self._allocate(value, (count, *value.shape))
                    stacks[name][index] = value
        return replace(packed, **stacks)

    @abstractmethod
    def select_experts(self, logits: Tensor, config: TopKConfig) -> Tensor:
        """Each token's *routes*, as a row of floats: its `top_k` expert ids in rising order, and then their weights."""

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first_expert: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The sum of weight * down(up(x)) over a token's experts, plus `residual`.

        The stacks hold the experts from `first_expert` on. Those that they do not hold add nothing.
        """

    @abstractmethod
    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """x * sigmoid(gate) + residual, with one gate for each row."""

    def _allocate(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Memory for a stack."""
        return like.new_empty(shape)
