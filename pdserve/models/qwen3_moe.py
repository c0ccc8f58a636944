"""Qwen3's attention with a mixture of experts, and what differs from it by a few switches: Qwen3-VL and Mixtral."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import head_dim, require, require_full_attention
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    is_qwen = config.model_type != "mixtral"
    is_vl = config.model_type == "qwen3_vl_moe_text"
    if is_vl:
        require(config, "norm_topk_prob", True)
        require(config, "use_sliding_window", False)
        require_full_attention(config)
    if is_qwen and config.decoder_sparse_step < 1:
        raise StartupError(f"decoder_sparse_step must be at least 1, not {config.decoder_sparse_step}")
    hidden_size = config.hidden_size
    num_experts = config.num_local_experts
    bias = is_qwen and config.attention_bias
    topk_config = TopKConfig(config.num_experts_per_tok, renormalize=not is_qwen or is_vl or config.norm_topk_prob)
    rope = build_rope(config, weights)

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps)

    def feed_forward(prefix: str, index: int) -> Sublayer:
        module = f"{prefix}.mlp"
        if not is_qwen:
            if f"{module}.gate.weight" not in weights.checkpoint:
                module = f"{prefix}.block_sparse_moe"
            return build_moe(weights, module, hidden_size, config.intermediate_size, num_experts, topk_config)
        if index in config.mlp_only_layers or not num_experts or (index + 1) % config.decoder_sparse_step:
            return build_mlp(weights, module, hidden_size, config.intermediate_size)
        return build_moe(weights, module, hidden_size, config.moe_intermediate_size, num_experts, topk_config)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        qk_norms = None
        if is_qwen:
            dim = head_dim(config)
            qk_norms = (norm(f"{prefix}.self_attn.q_norm", dim), norm(f"{prefix}.self_attn.k_norm", dim))
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            window=None if is_vl else config.sliding_window,
            bias=bias,
            out_bias=bias,
            qk_norms=qk_norms,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (feed_forward(prefix, index),)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)
