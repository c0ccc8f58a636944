"""The experts' kernels over the C++ library."""

from typing import TYPE_CHECKING

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.moe import MoEKernels, TopKConfig

if TYPE_CHECKING:
    from pdserve.kernels.cpu.kernels import CpuKernels


class CpuMoE(MoEKernels):
    def __init__(self, kernels: "CpuKernels") -> None:
        self._kernels, self._call, self._empty = kernels, kernels._call, kernels._empty

    def select_experts(self, logits: Tensor, routing: TopKConfig) -> Tensor:
        out = self._empty(len(logits), 2 * routing.top_k)
        shape = (logits.shape[1], routing.top_k, routing.num_groups, routing.topk_groups)
        scoring = (routing.sigmoid, routing.renormalize, float(routing.scale))
        self._call("route", len(logits), logits, routing.bias, out, *shape, *scoring)
        return out

    def fused_moe(
        self,
        x: Tensor,
        routes: Tensor,
        up: PackedWeight,
        down: PackedWeight,
        first: int,
        residual: Tensor | None = None,
    ) -> Tensor:
        rows, top_k = len(x), routes.shape[1] // 2
        work = [self._empty(rows, top_k * width) for width in (max(up.in_features, down.out_features), up.out_features)]
        out, stacks = self._empty(rows, down.out_features), (*self._kernels.stacked(up), *self._kernels.stacked(down))
        self._call("mix", rows, x, routes, residual, *work, out, top_k, first, len(up.weight), *stacks)
        return out

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = self._empty(*x.shape)
        self._call("add_rows", len(x), x, residual, gate, out, x.shape[1])
        return out

    def _allocate(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._kernels.allocate(shape, like.dtype)
