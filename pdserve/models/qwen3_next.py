"""Qwen3-Next: gated delta nets beside gated attention, and routed experts beside a gated shared one.

Qwen3.5 is the same but for how its delta nets' projections are stored, and has experts in every layer or in none.
"""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.moe import SigmoidGated
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.ssm import build_gated_delta_net
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    _check_supported(config)
    rope = build_rope(config, weights, partial=True)

    def build_layer(index: int) -> list[ResidualBlock]:
        layer_type = config.layer_types[index]
        return _build_layer(config, weights, f"layers.{index}", rope, layer_type, _has_experts(config, index))

    def build_final_norm() -> Norm:
        return _norm(config, weights, "norm", config.hidden_size)

    return assemble_decoder(config, weights, build_layer, build_final_norm, rope.max_positions)


def build_mtp_layer(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> list[ResidualBlock]:
    """The layer for multi-token prediction, which has full attention, and so no recurrent state."""
    rope = build_rope(config, weights, partial=True)
    return _build_layer(config, weights, prefix, rope, "full_attention", _has_experts(config, 0))


def _build_layer(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    rope: RotaryEmbedding,
    layer_type: str,
    has_experts: bool,
) -> list[ResidualBlock]:
    is_next = config.model_type == "qwen3_next"
    hidden_size = config.hidden_size

    def norm(name: str, size: int = hidden_size) -> Norm:
        return _norm(config, weights, name, size)

    def mixer() -> Sublayer:
        if layer_type == "linear_attention":
            return build_gated_delta_net(config, weights, f"{prefix}.linear_attn", by_group=is_next)
        if layer_type != "full_attention":
            raise StartupError(f"{layer_type!r} in layer_types is not supported for {config.model_type}")
        module = f"{prefix}.self_attn"
        qk_norms = (norm(f"{module}.q_norm", config.head_dim), norm(f"{module}.k_norm", config.head_dim))
        bias = config.attention_bias
        return build_attention(config, weights, module, rope, bias=bias, out_bias=bias, qk_norms=qk_norms, gated=True)

    def feed_forward(module: str) -> tuple[Sublayer, ...]:
        if not has_experts:
            return (build_mlp(weights, module, hidden_size, config.intermediate_size),)
        topk_config = TopKConfig(config.num_experts_per_tok, renormalize=not is_next or config.norm_topk_prob)
        shared = build_mlp(weights, f"{module}.shared_expert", hidden_size, config.shared_expert_intermediate_size)
        routed = build_moe(weights, module, hidden_size, config.moe_intermediate_size, config.num_experts, topk_config)
        gate = weights.read(f"{module}.shared_expert_gate.weight", (1, hidden_size))  # unquantized, as a router is
        return routed, SigmoidGated(shared, weights.pack(gate))

    return [
        ResidualBlock(norm(f"{prefix}.input_layernorm"), (mixer(),)),
        ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.mlp")),
    ]


def _norm(config: SimpleNamespace, weights: WeightLoader, name: str, size: int) -> Norm:
    return weights.norm(name, size, config.rms_norm_eps, weight_offset=1.0)


def _has_experts(config: SimpleNamespace, layer: int) -> bool:
    if config.model_type != "qwen3_next":
        return bool(config.model_type == "qwen3_5_moe_text")
    is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
    return bool(config.num_experts) and not is_dense


def _check_supported(config: SimpleNamespace) -> None:
    require(config, "hidden_act", "silu", "swish")
    require(config, "output_gate_type", "silu", "swish")
    require(config, "attn_output_gate", True)
    require(config, "layer_scale", False)
    require(config, "use_sliding_window", False)
    if config.model_type == "qwen3_5_moe_text":
        require(config, "norm_topk_prob", True)
        require(config, "mlp_only_layers", [], None)
        require(config, "decoder_sparse_step", 1)
    if config.model_type == "qwen3_next" and config.decoder_sparse_step < 1:
        raise StartupError(f"decoder_sparse_step must be at least 1, not {config.decoder_sparse_step}")
