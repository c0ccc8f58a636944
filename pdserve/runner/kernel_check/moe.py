"""The checks of routing and of the experts' matmuls."""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.moe import MoEKernels, TopKConfig
from pdserve.kernels.weights import PackedWeight
from pdserve.runner.kernel_check.checker import CheckGroup, checks, first_rows, typical_size, upcast

TIE_TRIALS = 24
TIE_NOISE = 1e-3
MIN_SORTED_ROWS = 17  # from here on, the kernels sort the rows by expert


class MoEChecks(CheckGroup, MoEKernels):
    @checks("experts.route")
    def select_experts(self, logits: Tensor, config: TopKConfig, fixed_experts: Tensor | None = None) -> Tensor:
        checker = self.checker
        top_k = config.top_k
        logits = checker.like(logits, max(16, checker.sizes.rows[-1]))
        if config.bias is not None:
            config = replace(config, bias=checker.like(config.bias, scale=0.1))
        if fixed_experts is not None:
            fixed_experts = checker.integers(0, logits.shape[1], len(logits), top_k, dtype=torch.float32)
        expected = checker.reference.moe.select_experts(logits.float(), config, fixed_experts)
        actual = checker.kernels.moe.select_experts(logits, config, fixed_experts)

        # Two right kernels may break a near tie differently, so only rows that withstand some noise are compared.
        is_clear = torch.ones(len(logits), dtype=torch.bool, device=checker.device)
        for _ in range(TIE_TRIALS):
            nearby = checker.reference.moe.select_experts(
                logits + checker.random(*logits.shape, scale=TIE_NOISE), config, fixed_experts
            )
            is_clear &= (nearby[:, :top_k] == expected[:, :top_k]).all(1)
        case = f"{top_k} of {logits.shape[1]} experts"
        checker.compare_exactly(actual[is_clear, :top_k], expected[is_clear, :top_k], f"the choice of {case}")
        checker.compare(actual[is_clear, top_k:], expected[is_clear, top_k:], f"the weights of {case}")
        return actual

    @checks("experts.mix")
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
        checker = self.checker
        sizes = self.checker.sizes
        top_k = routes.shape[1] // 2
        num_local_experts = len(up.weight)
        sorted_counts = (
            max(MIN_SORTED_ROWS, rows_per_expert * num_local_experts // min(top_k, num_local_experts))
            for rows_per_expert in sizes.rows_per_expert
        )
        counts = sorted({1, sizes.rows[1], *(min(count, sizes.max_rows) for count in sorted_counts)})
        rows = counts[-1]

        candidates = range(
            max(0, first_expert - 1), first_expert + max(num_local_experts + 1, top_k)
        )  # with some that another rank holds
        experts = checker.random(rows, len(candidates)).topk(top_k).indices.sort().values + candidates.start
        routes = torch.cat([experts.float(), checker.random(rows, top_k).sigmoid()], dim=1)
        x = checker.inputs_like(x, rows, up)
        expected = checker.reference.moe.fused_moe(x.float(), routes, up, down, first_expert, None, weight_on_input)
        if residual is not None:
            residual = checker.like(residual, rows) * typical_size(expected)
            expected = expected + residual

        def kernel(count: int) -> Tensor:
            return checker.kernels.moe.fused_moe(
                x[:count], routes[:count], up, down, first_expert, first_rows(residual, count), weight_on_input
            )

        # The two sides' activations differ slightly, and so `down` rounds some of them to different neighbours.
        return checker.compare_by_rows(kernel, expected, counts, stored_as=down.input_rounding.dtype)

    @checks("experts.add")
    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        checker = self.checker
        rows = self.checker.sizes.rows[-1]
        x = checker.like(x, rows)
        residual = checker.like_or_none(residual, rows)
        gate = checker.like_or_none(gate, rows)
        expected = checker.reference.moe.gated_add(x.float(), upcast(residual), upcast(gate))
        actual = checker.kernels.moe.gated_add(x, residual, gate)
        checker.compare(actual, expected, f"rows of width {x.shape[1]}")
        return actual
