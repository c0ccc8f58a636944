"""Falcon-H1: Mamba-2 and attention side by side in every layer, with a multiplier on most products."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, Residual
from pdserve.layers.rope import Rope
from pdserve.models import parts, recurrent
from pdserve.models.weights import Weights


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    parts.require(config, "attn_layer_indices", None)
    parts.require(config, "mamba_use_mlp", True)
    if (len(config.ssm_multipliers), len(config.mlp_multipliers)) != (5, 2):
        raise StartupError("ssm_multipliers must have 5 numbers, and mlp_multipliers 2")
    hidden, inner, (gate, down) = config.hidden_size, config.intermediate_size, config.mlp_multipliers
    rope = Rope(weights.kernels, config.rope_parameters, parts.head_dim(config), config.max_position_embeddings)

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, config.rms_norm_eps)

    def layer(index: int) -> list[Residual]:
        at = f"layers.{index}"
        mamba = recurrent.mamba(
            config,
            weights,
            f"{at}.mamba",
            eps=config.rms_norm_eps if config.mamba_rms_norm else None,
            bias=config.mamba_proj_bias,
            conv_bias=config.mamba_conv_bias,
            out_bias=config.projectors_bias,
            norm_before_gate=bool(config.mamba_norm_before_gate),
            input_scale=config.ssm_in_multiplier,
            scales=config.ssm_multipliers,
            out_scale=config.ssm_out_multiplier,
        )
        attention = parts.attention(
            config,
            weights,
            f"{at}.self_attn",
            rope,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            input_scale=config.attention_in_multiplier,
            key_scale=config.key_multiplier,
            out_scale=config.attention_out_multiplier,
        )
        mlp = parts.mlp(weights, f"{at}.feed_forward", hidden, inner, bias=config.mlp_bias, gate_scale=gate, scale=down)
        return [
            Residual(norm(f"{at}.input_layernorm"), (mamba, attention)),
            Residual(norm(f"{at}.pre_ff_layernorm"), (mlp,)),
        ]

    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": config.lm_head_multiplier}
    return parts.decoder(config, weights, layer, lambda: norm("final_layernorm"), rope.max_positions, **scales)
