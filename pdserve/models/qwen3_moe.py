"""Qwen3's attention with experts, and Mixtral, which differs from it by a few switches."""

from types import SimpleNamespace

from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, Part, Residual
from pdserve.layers.rope import Rope
from pdserve.models import parts
from pdserve.models.experts import experts
from pdserve.models.weights import Weights


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    qwen, hidden, dim = config.model_type == "qwen3_moe", config.hidden_size, parts.head_dim(config)
    bias, count = qwen and config.attention_bias, config.num_local_experts
    routing = Routing(config.num_experts_per_tok, normalize=not qwen or config.norm_topk_prob)
    rope = Rope(weights.kernels, config.rope_parameters, dim, config.max_position_embeddings)

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, config.rms_norm_eps)

    def mlp(at: str, index: int) -> Part:
        if not qwen:
            name = "mlp" if f"{at}.mlp.gate.weight" in weights.checkpoint else "block_sparse_moe"
            return experts(weights, f"{at}.{name}", hidden, config.intermediate_size, count, routing)
        if index in config.mlp_only_layers or not count or (index + 1) % config.decoder_sparse_step:
            return parts.mlp(weights, f"{at}.mlp", hidden, config.intermediate_size)
        return experts(weights, f"{at}.mlp", hidden, config.moe_intermediate_size, count, routing)

    def layer(index: int) -> list[Residual]:
        at, window = f"layers.{index}", config.sliding_window
        norms = (norm(f"{at}.self_attn.q_norm", dim), norm(f"{at}.self_attn.k_norm", dim)) if qwen else None
        attention = parts.attention(
            config, weights, f"{at}.self_attn", rope, window=window, bias=bias, out_bias=bias, head_norms=norms
        )
        return [
            Residual(norm(f"{at}.input_layernorm"), (attention,)),
            Residual(norm(f"{at}.post_attention_layernorm"), (mlp(at, index),)),
        ]

    return parts.decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
