"""The reference kernels of a mixture of experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.interface import Kernels
from pdserve.kernels.moe import MoEKernels, TopKConfig
from pdserve.kernels.weights import PackedWeight


class ReferenceMoE(MoEKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def select_experts(self, logits: Tensor, config: TopKConfig) -> Tensor:
        scores = logits.sigmoid() if config.sigmoid else logits.softmax(1)
        choice_scores = scores if config.bias is None else scores + config.bias
        if config.topk_groups < config.num_groups:
            groups = choice_scores.unflatten(1, (config.num_groups, -1))
            kept = stable_topk(groups.topk(2).values.sum(2), config.topk_groups)
            barred = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
            choice_scores = groups.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
        experts = stable_topk(choice_scores, config.top_k)
        weights = scores.gather(1, experts)
        if config.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return torch.cat([experts.float(), weights * config.scale], dim=1)

    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first_expert: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        experts, weights = routes.chunk(2, dim=1)
        linear = self._kernels.linear
        out = x.new_zeros(len(x), down.out_features)
        for index in (experts.unique().int() - first_expert).tolist():
            if 0 <= index < len(up.weight):
                rows, choices = torch.where(experts == first_expert + index)
                activated = linear(x[rows], unstack_weight(up, index))
                out[rows] += weights[rows, choices, None] * linear(activated, unstack_weight(down, index))
        return out if residual is None else out + residual

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = x if gate is None else x * gate.sigmoid()
        return out if residual is None else out + residual


def stable_topk(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores, in rising order. Of equal scores, the first wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values


def unstack_weight(stack: PackedWeight, index: int) -> PackedWeight:
    """One weight of a stack."""
    tensors: dict[str, Any] = {name: value[index] for name, value in vars(stack).items() if isinstance(value, Tensor)}
    return replace(stack, **tensors)
