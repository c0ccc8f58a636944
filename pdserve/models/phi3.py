"""Phi-3 and Phi-4: Llama with its projections stored fused, and RoPE that may turn only part of a head."""

from types import SimpleNamespace

from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import require, require_full_attention
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "lm_head_bias", False)
    require(config, "full_attn_mod", 1)
    require(config, "interpolate_factor", 1)
    require_full_attention(config)
    hidden_size = config.hidden_size
    rope = build_rope(config, weights, partial=True)
    window = config.sliding_window
    if window is not None and window >= rope.max_positions:
        window = None  # it hides nothing, and the KV cache of full attention is the cheaper to keep

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mlp = build_mlp(weights, f"{prefix}.mlp", hidden_size, config.intermediate_size, fused=True)
        attention = build_attention(config, weights, f"{prefix}.self_attn", rope, window=window, fused=True)
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (mlp,)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)
