"""Granite 4: Mamba-2 or attention, then an MLP with or without experts beside it, each scaled down."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.mlp import MLP
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_rope
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.ssm import build_mamba
from pdserve.models.builders.weights import OutputShard, WeightLoader, shifted


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "normalization_function", "rmsnorm")
    require(config, "position_embedding_type", "nope", "rope", None)
    hidden_size = config.hidden_size
    out_scale = config.residual_multiplier
    rope = build_rope(config, weights) if config.position_embedding_type == "rope" else None

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def mixer(prefix: str, layer_type: str) -> Sublayer:
        if layer_type == "linear_attention":
            return build_mamba(
                config,
                weights,
                f"{prefix}.mamba",
                eps=config.rms_norm_eps,
                bias=config.mamba_proj_bias,
                conv_bias=config.mamba_conv_bias,
                out_bias=config.mamba_proj_bias,
                out_scale=out_scale,
            )
        if layer_type != "full_attention":
            raise StartupError(f"{layer_type!r} in layer_types is not supported for {config.model_type}")
        return build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            scale=config.attention_multiplier,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            out_scale=out_scale,
        )

    def shared_mlp(prefix: str) -> MLP:
        """Its `input_linear` holds the gate and then the up projection."""
        size = config.shared_intermediate_size
        shard = weights.mlp_shard(f"{prefix}.output_linear", size)
        gate_and_up = [OutputShard(f"{prefix}.input_linear", 2 * size, shifted(shard, offset)) for offset in (0, size)]
        return MLP(
            up_proj=weights.column_parallel(gate_and_up, hidden_size, activation=Activation.SWIGLU),
            down_proj=weights.row_parallel(f"{prefix}.output_linear", hidden_size, size, shard, scale=out_scale),
        )

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        num_experts = config.num_local_experts
        feed_forward: list[Sublayer] = []
        if num_experts:
            topk_config = TopKConfig(config.num_experts_per_tok, scale=out_scale)
            module = f"{prefix}.block_sparse_moe"
            moe = build_moe(weights, module, hidden_size, config.intermediate_size, num_experts, topk_config)
            feed_forward.append(moe)
        if config.shared_intermediate_size or not num_experts:
            feed_forward.append(shared_mlp(f"{prefix}.shared_mlp"))
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (mixer(prefix, config.layer_types[index]),)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), tuple(feed_forward)),
        ]

    return assemble_decoder(
        config,
        weights,
        build_layer,
        lambda: norm("norm"),
        rope.max_positions if rope else config.max_position_embeddings,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
