"""Falcon-H1: Mamba-2 and attention side by side in every layer, with a multiplier on most products."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense, ssm
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "hidden_act", "silu", "swish")
    dense.require(config, "attn_layer_indices", None)
    dense.require(config, "mamba_use_mlp", True)
    if (len(config.ssm_multipliers), len(config.mlp_multipliers)) != (5, 2):
        raise StartupError("ssm_multipliers must have 5 numbers, and mlp_multipliers 2")
    hidden, inner, (gate, down) = config.hidden_size, config.intermediate_size, config.mlp_multipliers
    rope = RotaryEmbedding(
        weights.kernels, config.rope_parameters, dense.head_dim(config), config.max_position_embeddings
    )

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, config.rms_norm_eps)

    def layer(index: int) -> list[ResidualBlock]:
        at = f"layers.{index}"
        mamba = ssm.build_mamba(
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
        attention = dense.build_attention(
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
        mlp = dense.build_mlp(
            weights, f"{at}.feed_forward", hidden, inner, bias=config.mlp_bias, gate_scale=gate, scale=down
        )
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (mamba, attention)),
            ResidualBlock(norm(f"{at}.pre_ff_layernorm"), (mlp,)),
        ]

    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": config.lm_head_multiplier}
    return dense.build_decoder(config, weights, layer, lambda: norm("final_layernorm"), rope.max_positions, **scales)
