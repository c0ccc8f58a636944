"""GLM-4.5 to 4.7: grouped-query attention with a partial RoPE, and DeepSeek-V3's experts."""

from types import SimpleNamespace

from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import head_dim, require
from pdserve.models.builders.moe import build_routed_and_shared, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "moe_layer_freq", 1)
    require(config, "sliding_window", None)
    hidden_size = config.hidden_size
    rope = build_rope(config, weights, partial=True)

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps)

    def feed_forward(prefix: str, index: int) -> tuple[Sublayer, ...]:
        if index < config.first_k_dense_replace:
            return (build_mlp(weights, prefix, hidden_size, config.intermediate_size),)
        return build_routed_and_shared(config, weights, prefix, sigmoid_topk_config(config, weights, prefix))

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        module = f"{prefix}.self_attn"
        qk_norms = None
        if config.use_qk_norm:
            qk_norms = (norm(f"{module}.q_norm", head_dim(config)), norm(f"{module}.k_norm", head_dim(config)))
        attention = build_attention(config, weights, module, rope, bias=config.attention_bias, qk_norms=qk_norms)
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.mlp", index)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)
