"""The torch twins of the experts' kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.interface import Kernels, PackedWeight
from pdserve.kernels.moe import MoEKernels, TopKConfig


class ReferenceMoE(MoEKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def select_experts(self, logits: Tensor, routing: TopKConfig) -> Tensor:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        merits = scores if routing.bias is None else scores + routing.bias
        if routing.topk_groups < routing.num_groups:
            groups = merits.unflatten(1, (routing.num_groups, -1))
            kept = topk_indices(groups.topk(2).values.sum(2), routing.topk_groups)
            barred = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
            merits = groups.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
        experts = topk_indices(merits, routing.top_k)
        weights = scores.gather(1, experts)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return torch.cat([experts.float(), weights * routing.scale], dim=1)

    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        (experts, weights), linear = routes.chunk(2, dim=1), self._kernels.linear
        out = x.new_zeros(len(x), down.out_features)
        for index in (experts.unique().int() - first).tolist():
            if 0 <= index < len(up.weight):
                rows, turns = torch.where(experts == first + index)
                out[rows] += weights[rows, turns, None] * linear(
                    linear(x[rows], unstack_weight(up, index)), unstack_weight(down, index)
                )
        return out if residual is None else out + residual

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = x if gate is None else x * gate.sigmoid()
        return out if residual is None else out + residual


def topk_indices(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores, in rising order. Of equal scores, the first wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values


def unstack_weight(stack: PackedWeight, index: int) -> PackedWeight:
    tensors: dict[str, Any] = {name: value[index] for name, value in vars(stack).items() if isinstance(value, Tensor)}
    return replace(stack, **tensors)
