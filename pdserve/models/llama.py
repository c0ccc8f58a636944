"""Llama, and the families that differ from it by a switch: Mistral, Qwen2, Qwen3 and the text models of Qwen-VL."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import head_dim, require, require_full_attention, sliding_window
from pdserve.models.builders.weights import WeightLoader

VARIANT_OF = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
"""Qwen-VL's RoPE has three axes. Text has the same position on all of them, which makes it the usual RoPE."""


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    """This rank's shard of the model. `config` is config.json, with the defaults that transformers fills in."""
    _check_supported(config)
    family = VARIANT_OF.get(config.model_type, config.model_type)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    rope = build_rope(config, weights)

    def norm(name: str, size: int = config.hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mlp = build_mlp(weights, f"{prefix}.mlp", config.hidden_size, config.intermediate_size, bias=mlp_bias)
        qk_norms = None
        if family == "qwen3":
            dim = head_dim(config)
            qk_norms = (norm(f"{prefix}.self_attn.q_norm", dim), norm(f"{prefix}.self_attn.k_norm", dim))
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            window=_window(config, index),
            bias=attention_bias or family == "qwen2",
            out_bias=attention_bias,
            qk_norms=qk_norms,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (mlp,)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)


def _window(config: SimpleNamespace, layer: int) -> int | None:
    """The layer's sliding window. Without `layer_types`, only Mistral has one, and then in every layer."""
    if vars(config).get("layer_types"):
        return sliding_window(config, layer)
    return config.sliding_window if config.model_type == "mistral" else None


def _check_supported(config: SimpleNamespace) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported for {config.model_type}; silu is")
    if config.model_type in ("llama", "qwen3_vl_text"):
        require_full_attention(config)
    if config.model_type == "qwen3_vl_text":
        require(config, "use_sliding_window", False)
    if vars(config).get("rope_interleaved"):
        raise StartupError("rope_interleaved is not supported")
