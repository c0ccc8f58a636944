"""A kernel set to build a model with on the meta device, which gives its shapes and sizes and holds no numbers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.reference.moe import ReferenceMoE
from pdserve.kernels.weights import PackedWeight

META = torch.device("meta")


class MetaKernels(ReferenceKernels):
    """Packs as the reference kernels do, but loads only one expert of each layer: DeepSeek-V3 has 15,000 in all."""

    def __init__(self) -> None:
        super().__init__(device=META)
        self.moe = _MetaMoE(self)


class _MetaMoE(ReferenceMoE):
    def stack_weights(self, weights: Iterable[PackedWeight], count: int) -> PackedWeight:
        first = next(iter(weights))
        tensors = {name: value for name, value in vars(first).items() if isinstance(value, Tensor)}
        stacks: dict[str, Any] = {name: tensor.expand(count, *tensor.shape) for name, tensor in tensors.items()}
        return replace(first, **stacks)
