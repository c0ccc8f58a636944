"""The torch twins of the experts' kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.experts import ExpertKernels, Routing
from pdserve.kernels.interface import Kernels, Packed


class ReferenceExperts(ExpertKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        merits = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.groups:
            groups = merits.unflatten(1, (routing.groups, -1))
            kept = best(groups.topk(2).values.sum(2), routing.top_groups)
            barred = torch.ones_like(groups[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
            merits = groups.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
        experts = best(merits, routing.top_k)
        weights = scores.gather(1, experts)
        if routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return torch.cat([experts.float(), weights * routing.scale], dim=1)

    def mix(
        self, x: Tensor, routes: Tensor, up: Packed, down: Packed, first: int, residual: Tensor | None = None
    ) -> Tensor:
        (experts, weights), linear = routes.chunk(2, dim=1), self._kernels.linear
        out = x.new_zeros(len(x), down.width)
        for index in (experts.unique().int() - first).tolist():
            if 0 <= index < len(up.weight):
                rows, turns = torch.where(experts == first + index)
                out[rows] += weights[rows, turns, None] * linear(linear(x[rows], one(up, index)), one(down, index))
        return out if residual is None else out + residual

    def add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = x if gate is None else x * gate.sigmoid()
        return out if residual is None else out + residual


def best(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores, in rising order. Of equal scores, the first wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(dim=1).values


def one(stack: Packed, index: int) -> Packed:
    tensors: dict[str, Any] = {name: value[index] for name, value in vars(stack).items() if isinstance(value, Tensor)}
    return replace(stack, **tensors)
