"""Ministral 3: Mistral, with queries that grow once the context passes the length that the model was trained on."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import QueryScale
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.rope import TRAINED_LENGTH
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    _check_layer_types(config)
    rope = build_rope(config, weights)
    query_scale = _query_scale(config)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mlp = build_mlp(weights, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        attention = build_attention(
            config, weights, f"{prefix}.self_attn", rope, query_scale=query_scale, window=config.sliding_window
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (mlp,)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)


def _query_scale(config: SimpleNamespace) -> QueryScale | None:
    beta = config.rope_parameters.get("llama_4_scaling_beta")
    period = config.rope_parameters.get(TRAINED_LENGTH)
    if not beta:
        return None
    if not isinstance(beta, int | float) or not isinstance(period, int) or period < 1:
        raise StartupError(
            f"the RoPE parameter llama_4_scaling_beta must be a number, beside a positive {TRAINED_LENGTH}"
        )
    return QueryScale(beta, period)


def _check_layer_types(config: SimpleNamespace) -> None:
    """transformers gives every layer the window, and SGLang and vLLM follow `layer_types`. So the two must agree."""
    every_layer = "full_attention" if config.sliding_window is None else "sliding_attention"
    if others := set(vars(config).get("layer_types") or ()) - {every_layer}:
        raise StartupError(f"the layer type {min(others)!r} does not go with sliding_window {config.sliding_window}")
