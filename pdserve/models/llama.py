"""Llama, and the families that differ from it by a switch: Mistral, Qwen2 and Qwen3."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported for {config.model_type}; silu is")
    family, options = config.model_type, vars(config)
    if family == "llama" and (kinds := set(options.get("layer_types") or ()) - {"full_attention"}):
        raise StartupError(f"the layer type {min(kinds)!r} is not supported for llama")
    if options.get("rope_interleaved"):
        raise StartupError("rope_interleaved is not supported")
    hidden, eps, dim = config.hidden_size, config.rms_norm_eps, dense.head_dim(config)
    bias = family in ("llama", "qwen3") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    rope = RotaryEmbedding(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings)

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, eps)

    def window(index: int) -> int | None:
        if options.get("layer_types"):
            return dense.sliding_window(config, index)
        return config.sliding_window if family == "mistral" else None

    def layer(index: int) -> list[ResidualBlock]:
        at = f"layers.{index}"
        mlp = dense.build_mlp(weights, f"{at}.mlp", hidden, config.intermediate_size, bias=mlp_bias)
        head_norms = None
        if family == "qwen3":
            head_norms = (norm(f"{at}.self_attn.q_norm", dim), norm(f"{at}.self_attn.k_norm", dim))
        attention = dense.build_attention(
            config,
            weights,
            f"{at}.self_attn",
            rope,
            window=window(index),
            bias=bias or family == "qwen2",
            out_bias=bias,
            head_norms=head_norms,
        )
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), (mlp,)),
        ]

    return dense.build_decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
