"""MiniMax-M2: one norm over all query heads and one over all key heads, a partial RoPE, and experts in every layer."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.moe import MoE
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_rope
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader

FULL_ATTENTION = 1  # in attn_type_list, where 0 is MiniMax-M1's linear attention


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    _check_config(config)
    rope = build_rope(config, weights, partial=True)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        attention = build_attention(config, weights, f"{prefix}.self_attn", rope, qk_norm_over_heads=True)
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (_build_moe(config, weights, prefix),)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)


def _build_moe(config: SimpleNamespace, weights: WeightLoader, layer: str) -> MoE:
    """The module is `block_sparse_moe` in published checkpoints, and `mlp` in transformers' own state dict."""
    prefix = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in weights.checkpoint else f"{layer}.block_sparse_moe"
    num_experts = config.num_local_experts
    bias = weights.read_float32(f"{prefix}.e_score_correction_bias", (num_experts,))
    topk_config = TopKConfig(config.num_experts_per_tok, scoring=Scoring.SIGMOID, bias=bias)
    return build_moe(weights, prefix, config.hidden_size, config.intermediate_size, num_experts, topk_config)


def _check_config(config: SimpleNamespace) -> None:
    require(config, "hidden_act", "silu", "swish")
    require(config, "scoring_func", "sigmoid")
    require(config, "use_routing_bias", True)
    require(config, "use_qk_norm", True)
    require(config, "qk_norm_type", "per_layer")
    require(config, "shared_intermediate_size", 0, None)
    require(config, "sliding_window", None)
    for field in ("routed_scaling_factor", "layernorm_full_attention_beta", "layernorm_mlp_beta"):
        require(config, field, 1)
    if set(vars(config).get("attn_type_list") or ()) - {FULL_ATTENTION}:
        raise StartupError(f"attn_type_list is supported only with {FULL_ATTENTION}, full attention, in every layer")
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    if vars(config).get("rotary_dim") not in (None, rotated):
        raise StartupError(f"rotary_dim is {config.rotary_dim}, but partial_rotary_factor makes it {rotated}")
