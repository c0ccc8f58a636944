"""The MoE kernels over the C++ library: csrc/moe.h."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.cpu.weight_memory import WeightMemory
from pdserve.kernels.moe import MoEKernels, TopKConfig
from pdserve.kernels.weights import PackedWeight


class CpuMoE(MoEKernels):
    def __init__(self, launcher: KernelLauncher, memory: WeightMemory) -> None:
        self._launcher = launcher
        self._memory = memory

    def stack_weights(self, weights: Iterable[PackedWeight], count: int) -> PackedWeight:
        # Compressed weights have unequal numbers of escapes, so those are padded once all are known.
        escapes: list[Tensor] = []

        def without_escapes(packed: PackedWeight) -> PackedWeight:
            if packed.escapes is not None:
                escapes.append(packed.escapes)
            return replace(packed, escapes=None)

        stack = super().stack_weights(map(without_escapes, weights), count)
        return replace(stack, escapes=pad_sequence(escapes, batch_first=True)) if escapes else stack

    def select_experts(self, logits: Tensor, config: TopKConfig, fixed_experts: Tensor | None = None) -> Tensor:
        rows, num_experts = logits.shape
        routes = self._launcher.empty(rows, 2 * config.top_k)
        shape = (num_experts, config.top_k, config.num_groups, config.topk_groups, config.group_score_terms)
        scoring = (config.scoring, config.chooses_by_logits, config.renormalize, float(config.scale))
        self._launcher.call("route", rows, logits, config.bias, fixed_experts, routes, *shape, *scoring)
        return routes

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
        rows = len(x)
        top_k = routes.shape[1] // 2
        # Scratch memory, with a row for each choice of an expert: for its input and then its output, and for between.
        outer = self._launcher.empty(rows, top_k * max(up.in_features, down.out_features))
        inner = self._launcher.empty(rows, top_k * up.out_features)
        out = self._launcher.empty(rows, down.out_features)
        stacks = (*self._launcher.weight_arguments(up), *self._launcher.weight_arguments(down))
        experts = (top_k, first_expert, len(up.weight), weight_on_input, *stacks)
        self._launcher.call("mix", rows, x, routes, residual, outer, inner, out, *experts)
        return out

    def gated_add(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        out = self._launcher.empty(*x.shape)
        self._launcher.call("add_rows", len(x), x, residual, gate, out, x.shape[1])
        return out

    def _allocate(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._memory.zeros(shape, like.dtype)
