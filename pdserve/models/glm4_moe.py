"""GLM-4.5 to 4.7: grouped-query attention with a partial RoPE, and DeepSeek-V3's experts."""

from types import SimpleNamespace

from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import head_dim, require
from pdserve.models.builders.moe import build_routed_and_shared, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "moe_layer_freq", 1)
    require(config, "sliding_window", None)
    rope = build_rope(config, weights, partial=True)

    def build_layer(index: int) -> list[ResidualBlock]:
        return _build_layer(config, weights, f"layers.{index}", rope, is_dense=index < config.first_k_dense_replace)

    def build_final_norm() -> Norm:
        return weights.norm("norm", config.hidden_size, config.rms_norm_eps)

    return assemble_decoder(config, weights, build_layer, build_final_norm, rope.max_positions)


def build_mtp_layer(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> list[ResidualBlock]:
    """The layer for multi-token prediction, which always has experts."""
    return _build_layer(config, weights, prefix, build_rope(config, weights, partial=True), is_dense=False)


def _build_layer(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, rope: RotaryEmbedding, *, is_dense: bool
) -> list[ResidualBlock]:
    hidden_size = config.hidden_size

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps)

    def feed_forward(module: str) -> tuple[Sublayer, ...]:
        if is_dense:
            return (build_mlp(weights, module, hidden_size, config.intermediate_size),)
        return build_routed_and_shared(config, weights, module, sigmoid_topk_config(config, weights, module))

    module = f"{prefix}.self_attn"
    qk_norms = None
    if config.use_qk_norm:
        qk_norms = (norm(f"{module}.q_norm", head_dim(config)), norm(f"{module}.k_norm", head_dim(config)))
    attention = build_attention(config, weights, module, rope, bias=config.attention_bias, qk_norms=qk_norms)
    return [
        ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
        ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.mlp")),
    ]
