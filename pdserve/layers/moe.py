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
    weight_on_input: bool = False  # a token's routing weight scales an expert's input, and not its output
    hash_table: Tensor | None = None
    """DeepSeek-V4's fixed experts for each token id, as floats. The router then only weighs them."""

    def __call__(
        self, ctx: ForwardContext, x: Tensor, residual: Tensor | None, router_input: Tensor | None = None
    ) -> Tensor:
        """The router reads `x` too, unless it is given a `router_input`."""
        kernels = ctx.kernels
        dp_group = ctx.parallel.dp_group

        # Under DP attention the replicas share the experts. So each takes the tokens of all, applies the experts that
        # it holds, and gets back the sum for its own tokens. Without DP attention, neither collective does anything.
        tokens = dp_group.all_gather(kernels, x)
        if router_input is None and self.hash_table is None:
            routes = self._route(ctx, tokens)
        else:  # only a token's own replica has what its routes depend on
            routes = dp_group.all_gather(kernels, self._route(ctx, x if router_input is None else router_input))
        experts = (self.up, self.down, self.first_expert)
        if self.latent_projs is None and dp_group.size == 1:
            return kernels.moe.fused_moe(tokens, routes, *experts, residual, self.weight_on_input)

        if self.latent_projs is not None:
            tokens = kernels.linear(tokens, self.latent_projs[0])
        partial_sums = kernels.moe.fused_moe(tokens, routes, *experts, None, self.weight_on_input)
        out = dp_group.reduce_scatter(kernels, partial_sums, x)
        if self.latent_projs is not None:
            return kernels.linear(out, self.latent_projs[1], residual)
        return kernels.moe.gated_add(out, residual)

    def _route(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        kernels = ctx.kernels
        fixed_experts = None
        if self.hash_table is not None:
            fixed_experts = kernels.select_rows(self.hash_table, ctx.batch.input_ids)
            if len(x) != len(fixed_experts):  # at the end of the model, only the rows whose logits are wanted go on
                fixed_experts = kernels.select_rows(fixed_experts, ctx.batch.logits_indices)
        return kernels.moe.select_experts(kernels.linear(x, self.router), self.topk_config, fixed_experts)


@dataclass(frozen=True)
class SigmoidGated(Sublayer):
    """A sublayer times the sigmoid of one logit for each token, as Qwen3-Next gates its shared expert."""

    sublayer: Sublayer
    gate: PackedWeight

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        out = self.sublayer(ctx, x, None)
        gate = ctx.kernels.linear(x, self.gate)
        return ctx.kernels.moe.gated_add(out, residual, gate)
