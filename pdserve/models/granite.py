"""Granite 3 and the dense Granite 4: Llama with four multipliers."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import require, require_full_attention
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require_full_attention(config)
    if not config.logits_scaling:
        raise StartupError("logits_scaling divides the logits, so it cannot be 0")
    hidden_size = config.hidden_size
    out_scale = config.residual_multiplier
    rope = build_rope(config, weights)

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mlp = build_mlp(
            weights, f"{prefix}.mlp", hidden_size, config.intermediate_size, bias=config.mlp_bias, out_scale=out_scale
        )
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            scale=config.attention_multiplier,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            out_scale=out_scale,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (mlp,)),
        ]

    return assemble_decoder(
        config,
        weights,
        build_layer,
        lambda: norm("norm"),
        rope.max_positions,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
