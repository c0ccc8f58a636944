"""Llama 4's text model: layers with RoPE attend within a chunk, and those without it to the whole context."""

from dataclasses import replace
from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import QueryScale
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.weights import Norm
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope, weightless_norm
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    _check_supported(config)
    hidden_size = config.hidden_size
    rope = build_rope(config, weights)
    temperature = QueryScale(config.attn_scale, config.floor_scale, 1) if config.attn_temperature_tuning else None

    # The model norms queries and keys after RoPE, and the kernels before it. RoPE changes a length only by its scale.
    qk_norm = weightless_norm(weights, config.head_dim, config.rms_norm_eps / rope.scale**2, gain=1 / rope.scale)

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def attention(prefix: str, index: int) -> Attention:
        has_rope = bool(config.no_rope_layers[index])  # despite its name
        chunked = config.layer_types[index] == "chunked_attention"
        return build_attention(
            config,
            weights,
            prefix,
            rope if has_rope else None,
            query_scale=None if has_rope else temperature,
            window=config.attention_chunk_size if chunked else None,
            chunked=chunked,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norms=(qk_norm, qk_norm) if has_rope and config.use_qk_norm else None,
            interleaved_rope=has_rope,
        )

    def feed_forward(prefix: str, index: int) -> tuple[Sublayer, ...]:
        if index not in config.moe_layers:
            return (build_mlp(weights, prefix, hidden_size, config.intermediate_size_mlp),)
        topk = TopKConfig(config.num_experts_per_tok, renormalize=False, scoring=Scoring.SIGMOID)
        moe = build_moe(weights, prefix, hidden_size, config.intermediate_size, config.num_local_experts, topk)
        shared_expert = build_mlp(weights, f"{prefix}.shared_expert", hidden_size, config.intermediate_size)
        return replace(moe, weight_on_input=True), shared_expert

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention(f"{prefix}.self_attn", index),)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.feed_forward", index)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)


def _check_supported(config: SimpleNamespace) -> None:
    require(config, "hidden_act", "silu", "swish")
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise StartupError(f"no_rope_layers must have an entry for each of the {config.num_hidden_layers} layers")
    if others := set(config.layer_types) - {"full_attention", "chunked_attention"}:
        raise StartupError(f"the layer type {min(others)!r} is not supported for {config.model_type}")
    if "chunked_attention" in config.layer_types and (config.attention_chunk_size or 0) < 1:
        raise StartupError(f"attention_chunk_size must be at least 1, not {config.attention_chunk_size}")
    if config.attn_temperature_tuning and config.floor_scale < 1:
        raise StartupError(f"floor_scale must be at least 1, not {config.floor_scale}")
