"""The kernels of a mixture of experts, which a kernel set offers as `moe`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from torch import Tensor

from pdserve.kernels.weights import PackedWeight

NO_EXPERT = -1  # in a token's routes. No rank holds it.


class Scoring(IntEnum):
    """How router logits become scores. The C++ and Triton kernels rely on these numbers."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True)
class TopKConfig:
    """How a token's router logits choose its experts. Of equal scores, the first wins."""

    top_k: int
    renormalize: bool = True  # the chosen scores, so that they add up to 1
    scale: float = 1.0  # of the weights
    scoring: Scoring = Scoring.SOFTMAX
    bias: Tensor | None = None  # counts in the choice, but not in the weights
    num_groups: int = 1
    topk_groups: int = 1  # experts come from the best groups alone
    group_score_terms: int = 2  # a group's score is the sum of its best so many, which is 1 or 2

    @property
    def chooses_by_logits(self) -> bool:
        """Whether the logits rank the experts as the scores do. They then choose, since large scores round to ties."""
        return self.bias is None and self.topk_groups == self.num_groups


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
    def select_experts(self, logits: Tensor, config: TopKConfig, fixed_experts: Tensor | None = None) -> Tensor:
        """Each token's *routes*, as a row of floats: its `top_k` expert ids in rising order, and then their weights.

        `fixed_experts` has each token's ids, as floats, in place of a choice. An expert that is named several times
        counts as often but is listed once, and the row ends in `NO_EXPERT`s with a weight of 0.
        """

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first_expert: int,
        residual: Tensor | None = None,
        weight_on_input: bool = False,
    ) -> Tensor:
        """The sum of weight * down(up(x)) over a token's experts, plus `residual`.

        With `weight_on_input` the terms are down(up(weight * x)), as in Llama 4.
        The stacks hold the experts from `first_expert` on. Those that they do not hold add nothing.
        """

    @abstractmethod
    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """x * sigmoid(gate) + residual, with one gate for each row."""

    def _allocate(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Memory for a stack."""
        return like.new_empty(shape)
