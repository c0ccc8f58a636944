"""Qwen3's attention with experts, and Mixtral, which differs from it by a few switches."""

from types import SimpleNamespace

from pdserve.kernels.interface import Norm
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "hidden_act", "silu", "swish")
    qwen, hidden, dim = config.model_type == "qwen3_moe", config.hidden_size, dense.head_dim(config)
    bias, count = qwen and config.attention_bias, config.num_local_experts
    routing = TopKConfig(config.num_experts_per_tok, renormalize=not qwen or config.norm_topk_prob)
    rope = RotaryEmbedding(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings)

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, config.rms_norm_eps)

    def mlp(at: str, index: int) -> Sublayer:
        if not qwen:
            name = "mlp" if f"{at}.mlp.gate.weight" in weights.checkpoint else "block_sparse_moe"
            return build_moe(weights, f"{at}.{name}", hidden, config.intermediate_size, count, routing)
        if index in config.mlp_only_layers or not count or (index + 1) % config.decoder_sparse_step:
            return dense.build_mlp(weights, f"{at}.mlp", hidden, config.intermediate_size)
        return build_moe(weights, f"{at}.mlp", hidden, config.moe_intermediate_size, count, routing)

    def layer(index: int) -> list[ResidualBlock]:
        at, window = f"layers.{index}", config.sliding_window
        norms = (norm(f"{at}.self_attn.q_norm", dim), norm(f"{at}.self_attn.k_norm", dim)) if qwen else None
        attention = dense.build_attention(
            config, weights, f"{at}.self_attn", rope, window=window, bias=bias, out_bias=bias, head_norms=norms
        )
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), (mlp(at, index),)),
        ]

    return dense.build_decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
