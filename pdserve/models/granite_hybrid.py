"""Granite 4: Mamba-2 or attention, then an MLP with or without experts beside it, each scaled down."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.mlp import MLP
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense, ssm
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "hidden_act", "silu", "swish")
    dense.require(config, "normalization_function", "rmsnorm")
    dense.require(config, "position_embedding_type", "nope", "rope", None)
    hidden, eps, scale, rope = config.hidden_size, config.rms_norm_eps, config.residual_multiplier, None
    if config.position_embedding_type == "rope":
        rope = RotaryEmbedding(
            weights.kernels, config.rope_parameters, dense.head_dim(config), config.max_position_embeddings
        )

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, eps)

    def mixer(at: str, kind: str) -> Sublayer:
        if kind == "linear_attention":
            bias, conv_bias = config.mamba_proj_bias, config.mamba_conv_bias
            return ssm.build_mamba(
                config, weights, f"{at}.mamba", eps=eps, bias=bias, conv_bias=conv_bias, out_bias=bias, out_scale=scale
            )
        if kind != "full_attention":
            raise StartupError(f"{kind!r} in layer_types is not supported for {config.model_type}")
        bias, scoring = config.attention_bias, config.attention_multiplier
        return dense.build_attention(
            config, weights, f"{at}.self_attn", rope, scale=scoring, bias=bias, out_bias=bias, out_scale=scale
        )

    def mlp(at: str, inner: int) -> MLP:
        own = weights.parallel.local_range(inner)
        rows = [OutputShard(f"{at}.input_linear", 2 * inner, head_range(own, 1, first)) for first in (0, inner)]
        up = weights.column_parallel(rows, hidden, activation=Activation.SWIGLU)
        return MLP(up, weights.row_parallel(f"{at}.output_linear", hidden, inner, own, scale=scale))

    def layer(index: int) -> list[ResidualBlock]:
        at, count = f"layers.{index}", config.num_local_experts
        mlps: list[Sublayer] = []
        if count:
            routing = TopKConfig(config.num_experts_per_tok, scale=scale)
            mlps.append(build_moe(weights, f"{at}.block_sparse_moe", hidden, config.intermediate_size, count, routing))
        if config.shared_intermediate_size or not count:
            mlps.append(mlp(f"{at}.shared_mlp", config.shared_intermediate_size))
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (mixer(at, config.layer_types[index]),)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), tuple(mlps)),
        ]

    longest = rope.max_positions if rope else config.max_position_embeddings
    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}
    return dense.build_decoder(config, weights, layer, lambda: norm("norm"), longest, **scales)
