"""DeepSeek-V4: compressed attention, hyper-connections, and experts that the first layers choose by token id.

Tensors have the names of transformers' modules here. `loading/deepseek_v4_files.py` translates DeepSeek's own.
"""

from dataclasses import replace
from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.weights import Norm, limit_swiglu
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.hyper_connections import HyperBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.compressed_attention import SLIDING, build_compressed_attention
from pdserve.models.builders.dense import assemble_decoder, build_mlp
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.hyper_connections import build_block_connection, with_streams
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.weights import WeightLoader

SCORINGS = {"sqrtsoftplus": Scoring.SQRT_SOFTPLUS, "sigmoid": Scoring.SIGMOID}
POSITIVE_FIELDS = (
    *("sliding_window", "q_lora_rank", "o_groups", "o_lora_rank", "index_n_heads", "index_topk"),
    *("hc_mult", "hc_sinkhorn_iters", "swiglu_limit"),
)


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    _check(config)
    window_rope, compressed_rope = (
        RotaryEmbedding(
            weights.kernels, config.rope_parameters[kind], config.head_dim, config.max_position_embeddings, partial=True
        )
        for kind in ("main", "compress")
    )
    ropes = [window_rope if layer_type == SLIDING else compressed_rope for layer_type in config.layer_types]

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def block(norm_name: str, connection_name: str, *sublayers: Sublayer) -> HyperBlock:
        connection = build_block_connection(config, weights, connection_name)
        return HyperBlock(norm(norm_name), sublayers, connection=connection)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        layer_type = config.layer_types[index]
        attention = build_compressed_attention(config, weights, f"{prefix}.self_attn", layer_type, ropes[index])
        experts = _build_experts(config, weights, f"{prefix}.mlp", config.mlp_layer_types[index] == "hash_moe")
        return [
            block(f"{prefix}.input_layernorm", f"{prefix}.attn_hc", attention),
            block(f"{prefix}.post_attention_layernorm", f"{prefix}.ffn_hc", *experts),
        ]

    max_positions = min(rope.max_positions for rope in ropes)
    decoder = assemble_decoder(config, weights, build_layer, lambda: norm("norm"), max_positions)
    return with_streams(decoder, config, weights, "hc_head")


def _build_experts(config: SimpleNamespace, weights: WeightLoader, prefix: str, by_hash: bool) -> tuple[Sublayer, ...]:
    """The routed experts and the shared one. `by_hash` says that a table lists each token id's experts."""
    num_experts = config.n_routed_experts
    size = config.moe_intermediate_size
    top_k = config.num_experts_per_tok
    hash_table = None
    bias = None
    if by_hash:
        hash_table = weights.checkpoint.read_indices(f"{prefix}.gate.tid2eid", (config.vocab_size, top_k), num_experts)
    else:
        bias = weights.read_float32(f"{prefix}.gate.e_score_correction_bias", (num_experts,))
    scoring = SCORINGS[config.scoring_func]
    topk_config = TopKConfig(top_k, renormalize=True, scale=config.routed_scaling_factor, scoring=scoring, bias=bias)
    routed = build_moe(weights, prefix, config.hidden_size, size, num_experts, topk_config, hash_table=hash_table)
    shared = build_mlp(weights, f"{prefix}.shared_experts", config.hidden_size, size)
    return (
        replace(routed, up=limit_swiglu(routed.up, config.swiglu_limit)),
        replace(shared, up_proj=limit_swiglu(shared.up_proj, config.swiglu_limit)),
    )


def _check(config: SimpleNamespace) -> None:
    require(config, "hidden_act", "silu", "swish")
    require(config, "scoring_func", *SCORINGS)
    require(config, "attention_bias", False)
    require(config, "mlp_bias", False)
    for field in POSITIVE_FIELDS:
        if vars(config)[field] <= 0:
            raise StartupError(f"{field} must be above 0 for {config.model_type}, not {vars(config)[field]}")

    # transformers ignores these fields, and SGLang or vLLM does not.
    require(config, "num_key_value_heads", 1)
    require(config, "n_shared_experts", 1)
    require(config, "norm_topk_prob", True)
    require(config, "topk_method", "noaux_tc")
    require(config, "first_k_dense_replace", 0)
    require(config, "moe_layer_freq", 1)
    require(config, "window_size", config.sliding_window)
    require(config, "n_hash_layers", config.mlp_layer_types.count("hash_moe"))
    require(config, "index_topk_freq", 1)
    require(config, "index_topk_pattern", None)
    require(config, "vision_n_layers", 0)
