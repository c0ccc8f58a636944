"""Gemma 4's own blocks: a scale on a layer's output, experts beside an MLP, and per-layer input embeddings."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import ForwardContext, ResidualBlock, Sublayer
from pdserve.layers.embedding import VocabShard
from pdserve.layers.moe import MoE


@dataclass(frozen=True, kw_only=True)
class ScaledBlock(ResidualBlock):
    """A block with a `post_norm`, whose whole output is multiplied by `scale`, the residual included."""

    scale: float = 1.0

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        assert self.post_norm is not None
        return ctx.kernels.norm(self.branch(ctx, x), self.post_norm, x, self.scale)


@dataclass(frozen=True, kw_only=True)
class MLPAndMoEBlock(ScaledBlock):
    """A block whose `sublayers` are an MLP and a mixture of experts, each with a norm before it and after it.

    `norm` is the one before the MLP.
    """

    mlp_post_norm: Norm
    router_norm: Norm
    moe_norm: Norm
    moe_post_norm: Norm

    def branch(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels = ctx.kernels
        tp_group = ctx.parallel.tp_group
        mlp, moe = self.sublayers
        assert self.norm is not None and isinstance(moe, MoE)

        # A norm needs whole sums, so each of the two has an all-reduce of its own.
        dense = mlp(ctx, kernels.norm(x, self.norm), None)
        total = kernels.norm(tp_group.all_reduce(kernels, dense), self.mlp_post_norm, residual)
        routed = moe(ctx, kernels.norm(x, self.moe_norm), None, router_input=kernels.norm(x, self.router_norm))
        return kernels.norm(tp_group.all_reduce(kernels, routed), self.moe_post_norm, total)


@dataclass(frozen=True)
class PerLayerInput(Sublayer):
    """Per-layer embeddings: out_proj(gelu(gate_proj(x)) * input), with a small input for each token and layer.

    That input is the token's row of this layer's table, plus a normed projection of the token's embedding. The result
    is linear in it. So each rank takes only its own terms, and the block's all-reduce adds them up.
    """

    table: VocabShard
    table_scale: float
    embedding_proj: PackedWeight | None  # only on the first rank
    embedding_norm: Norm
    gate_proj: PackedWeight
    out_proj: PackedWeight

    @property
    def needs_all_rows(self) -> bool:
        return True

    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        kernels = ctx.kernels
        inputs = kernels.embed(ctx.batch.input_ids, self.table.weight, None, self.table.first_id, self.table_scale)
        if self.embedding_proj is not None:
            assert ctx.embeddings is not None
            projected = kernels.linear(ctx.embeddings, self.embedding_proj)
            inputs = kernels.norm(projected, self.embedding_norm, residual=inputs)
        gate = kernels.linear(x, self.gate_proj)
        return kernels.linear(kernels.multiply(gate, inputs), self.out_proj, residual=residual)
