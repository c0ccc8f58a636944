"""A mixture of experts (MoE). A shared expert, which every token uses, is an `MLP` beside it in the same block."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.decoder import ForwardContext, Sublayer


@dataclass(frozen=True)
class MoE(Sublayer):
    """The router, and this rank's shard of the routed experts."""

    router: PackedWeight
    topk_config: TopKConfig
    first_expert: int  # `up` and `down` are stacks, which hold the experts from this one on
    up: PackedWeight
    down: PackedWeight
    latent_projs: tuple[PackedWeight, PackedWeight] | None = None
    """Nemotron-H's projections into and out of a narrower space, in which the experts then work."""

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        dp_group = ctx.parallel.dp_group

        # Under DP attention the replicas share the experts. So each takes the tokens of all, applies the experts that
        # it holds, and gets back the sum for its own tokens. Without DP attention, neither collective does anything.
        tokens = dp_group.all_gather(kernels, x)
        router_logits = kernels.linear(tokens, self.router)
        routes = kernels.moe.select_experts(router_logits, self.topk_config)
        if self.latent_projs is None and dp_group.size == 1:
            return kernels.moe.fused_moe(tokens, routes, self.up, self.down, self.first_expert, residual)

        if self.latent_projs is not None:
            tokens = kernels.linear(tokens, self.latent_projs[0])
        partial_sums = kernels.moe.fused_moe(tokens, routes, self.up, self.down, self.first_expert)
        out = dp_group.reduce_scatter(kernels, partial_sums, x)
        if self.latent_projs is not None:
            return kernels.linear(out, self.latent_projs[1], residual)
        return kernels.moe.gated_add(out, residual)


@dataclass(frozen=True)
class SigmoidGated(Sublayer):
    """A sublayer times the sigmoid of one logit for each token, as Qwen3-Next gates its shared expert."""

    sublayer: Sublayer
    gate: PackedWeight

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        out = self.sublayer(ctx, x, None)
        gate = ctx.kernels.linear(x, self.gate)
        return ctx.kernels.moe.gated_add(out, residual, gate)
