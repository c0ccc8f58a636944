"""A mixture of experts. An expert that every token uses is an MLP beside it, in the same block."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.decoder import ForwardContext, Sublayer


@dataclass(frozen=True)
class MoE(Sublayer):
    router: PackedWeight
    topk_config: TopKConfig
    first_expert: int  # of the experts in this rank's stacks
    up: PackedWeight
    down: PackedWeight
    latent_projs: tuple[PackedWeight, PackedWeight] | None = (
        None  # into and out of a narrower space, in which the experts work
    )

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, replicas = step.kernels, step.parallel.dp_group
        rows = replicas.all_gather(kernels, x)
        routes = kernels.moe.select_experts(kernels.linear(rows, self.router), self.topk_config)
        if self.latent_projs is None and replicas.size == 1:
            return kernels.moe.fused_moe(rows, routes, self.up, self.down, self.first_expert, onto)
        if self.latent_projs is not None:
            rows = kernels.linear(rows, self.latent_projs[0])
        own = replicas.reduce_scatter(
            kernels, kernels.moe.fused_moe(rows, routes, self.up, self.down, self.first_expert), x
        )
        return (
            kernels.moe.gated_add(own, onto)
            if self.latent_projs is None
            else kernels.linear(own, self.latent_projs[1], onto)
        )


@dataclass(frozen=True)
class SigmoidGated(Sublayer):
    """A part times the sigmoid of one logit a token."""

    sublayer: Sublayer
    gate: PackedWeight

    def __call__(self, step: ForwardContext, x: Tensor, onto: Tensor | None) -> Tensor:
        return step.kernels.moe.gated_add(self.sublayer(step, x, None), onto, step.kernels.linear(x, self.gate))
