"""Falcon-H1: Mamba-2 and attention side by side in every layer, with a multiplier on most projections."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.ssm import build_mamba
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "attn_layer_indices", None)
    require(config, "mamba_use_mlp", True)
    if len(config.ssm_multipliers) != 5 or len(config.mlp_multipliers) != 2:
        raise StartupError("ssm_multipliers must have 5 numbers, and mlp_multipliers 2")
    gate_scale, down_scale = config.mlp_multipliers
    rope = build_rope(config, weights)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mamba = build_mamba(
            config,
            weights,
            f"{prefix}.mamba",
            eps=config.rms_norm_eps if config.mamba_rms_norm else None,
            bias=config.mamba_proj_bias,
            conv_bias=config.mamba_conv_bias,
            out_bias=config.projectors_bias,
            norm_before_gate=bool(config.mamba_norm_before_gate),
            input_scale=config.ssm_in_multiplier,
            in_proj_scales=config.ssm_multipliers,
            out_scale=config.ssm_out_multiplier,
        )
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            input_scale=config.attention_in_multiplier,
            key_scale=config.key_multiplier,
            out_scale=config.attention_out_multiplier,
        )
        mlp = build_mlp(
            weights,
            f"{prefix}.feed_forward",
            config.hidden_size,
            config.intermediate_size,
            bias=config.mlp_bias,
            gate_scale=gate_scale,
            out_scale=down_scale,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (mamba, attention)),
            ResidualBlock(norm(f"{prefix}.pre_ff_layernorm"), (mlp,)),
        ]

    return assemble_decoder(
        config,
        weights,
        build_layer,
        lambda: norm("final_layernorm"),
        rope.max_positions,
        embedding_scale=config.embedding_multiplier,
        logit_scale=config.lm_head_multiplier,
    )
