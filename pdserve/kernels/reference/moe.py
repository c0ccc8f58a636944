"""The reference kernels of a mixture of experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.interface import Kernels
from pdserve.kernels.moe import NO_EXPERT, MoEKernels, Scoring, TopKConfig
from pdserve.kernels.weights import PackedWeight


class ReferenceMoE(MoEKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def select_experts(self, logits: Tensor, config: TopKConfig, fixed_experts: Tensor | None = None) -> Tensor:
        scores = _scores(logits, config.scoring)
        if fixed_experts is None:
            experts = stable_topk(logits if config.chooses_by_logits else _merits(scores, config), config.top_k)
            weights = scores.gather(1, experts)
        else:
            counts = torch.zeros_like(scores).scatter_add(1, fixed_experts.long(), torch.ones_like(fixed_experts))
            experts = (counts == 0).int().argsort(dim=1, stable=True)[:, : config.top_k]
            weights = (scores * counts).gather(1, experts)
            experts = experts.masked_fill(counts.gather(1, experts) == 0, NO_EXPERT)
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
        weight_on_input: bool = False,
    ) -> Tensor:
        experts, weights = routes.chunk(2, dim=1)
        linear = self._kernels.linear
        out = x.new_zeros(len(x), down.out_features)
        for index in (experts.unique().int() - first_expert).tolist():
            if 0 <= index < len(up.weight):
                rows, choices = torch.where(experts == first_expert + index)
                weight = weights[rows, choices, None]
                activated = linear(weight * x[rows] if weight_on_input else x[rows], unstack_weight(up, index))
                result = linear(activated, unstack_weight(down, index))
                out[rows] += result if weight_on_input else weight * result
        return out if residual is None else out + residual

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = x if gate is None else x * gate.sigmoid()
        return out if residual is None else out + residual


def _scores(logits: Tensor, scoring: Scoring) -> Tensor:
    match scoring:
        case Scoring.SOFTMAX:
            return logits.softmax(1)
        case Scoring.SIGMOID:
            return logits.sigmoid()
        case Scoring.SQRT_SOFTPLUS:
            return torch.sqrt(functional.softplus(logits))


def _merits(scores: Tensor, config: TopKConfig) -> Tensor:
    """What the experts are chosen by: their scores with the bias, or -inf outside the best groups."""
    merits = scores if config.bias is None else scores + config.bias
    if config.topk_groups == config.num_groups:
        return merits
    groups = merits.unflatten(1, (config.num_groups, -1))
    kept = stable_topk(groups.topk(config.group_score_terms).values.sum(2), config.topk_groups)
    barred = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
    allowed: Tensor = groups.masked_fill(barred[:, :, None], -torch.inf)
    return allowed.flatten(1)


def stable_topk(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores, in rising order. Of equal scores, the first wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values


def unstack_weight(stack: PackedWeight, index: int) -> PackedWeight:
    """One weight of a stack."""
    tensors: dict[str, Any] = {name: value[index] for name, value in vars(stack).items() if isinstance(value, Tensor)}
    return replace(stack, **tensors)
