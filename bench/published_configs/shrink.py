"""Makes a published config small. It changes sizes and counts, and no switch, scale or RoPE setting.

Heads keep their size, since RoPE's settings depend on it.
"""

from typing import Any

NUM_LAYERS = 8  # enough for every kind of layer in the published patterns
VOCAB_SIZE = 512
TEXT_TOKENS = 256  # prompts use the ids below this. Special tokens with large ids are moved above it.

UPPER_LIMITS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB_SIZE),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 64),
    **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads", "n_head", "n_heads"), 4),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size", "ffn_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "moe_latent_size", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size", "share_expert_dim"), 48),
    "moe_shared_expert_intermediate_size": 48,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 16),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_top_k"), 3),
    "n_group": 4,
    "topk_group": 2,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 32),
    **dict.fromkeys(("o_groups", "n_groups", "mamba_n_groups", "linear_num_key_heads", "num_kv_shared_layers"), 2),
    **dict.fromkeys(("mamba_num_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state"), 16),
    "mamba_d_ssm": 256,
    # The prompts must reach past these.
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size", "index_topk"), 24),
    "floor_scale": 64,  # the period of Llama 4's query scale
    "max_window_layers": NUM_LAYERS // 2,  # Qwen's layers after these have the window
}
KV_HEAD_FIELDS = ("num_key_value_heads", "num_global_key_value_heads", "swa_num_key_value_heads")
LAYER_COUNT_FIELDS = ("num_hidden_layers", "n_layer", "num_layers")
LAYER_INDEX_FIELDS = ("mlp_only_layers", "moe_layers", "attn_layer_indices")
SPECIAL_TOKEN_ENDINGS = ("_token_id", "_token_index")


def shrink(config: dict[str, Any]) -> dict[str, Any]:
    """A small config for unquantized float32 weights. A multimodal one has its text model shrunk."""
    small = {name: _shrink_field(name, value) for name, value in config.items() if name != "quantization_config"}
    if config.get("text_config"):
        small["text_config"] = shrink(config["text_config"])
    return small | _head_fields(config, small) | _layer_fields(config)


def _shrink_field(name: str, value: Any) -> Any:
    if name.endswith(SPECIAL_TOKEN_ENDINGS) and isinstance(value, list):
        return [_shrink_field(name, token) for token in value]
    if not isinstance(value, int):
        return value
    if name.endswith(SPECIAL_TOKEN_ENDINGS) and value >= TEXT_TOKENS:
        return TEXT_TOKENS + value % (VOCAB_SIZE - TEXT_TOKENS)
    return min(value, UPPER_LIMITS[name]) if name in UPPER_LIMITS else value


def _head_fields(config: dict[str, Any], small: dict[str, Any]) -> dict[str, Any]:
    """The sizes that must agree with the number of heads."""
    if not config.get("num_attention_heads") or not config.get("hidden_size"):
        return {}
    num_heads = small["num_attention_heads"]
    fields = {}
    for name in KV_HEAD_FIELDS:
        if config.get(name):
            is_grouped = config[name] < config["num_attention_heads"]
            fields[name] = min(config[name], 2) if is_grouped else num_heads
    if not any(config.get(name) for name in ("head_dim", "attention_head_dim", "qk_rope_head_dim")):
        fields["hidden_size"] = num_heads * (config["hidden_size"] // config["num_attention_heads"])
    if isinstance(config.get("mamba_d_head"), int):
        hidden_size = fields.get("hidden_size", small["hidden_size"])
        width = small.get("mamba_d_ssm") or config["mamba_expand"] * hidden_size
        fields["mamba_n_heads"] = width // config["mamba_d_head"]
    return fields


def _layer_fields(config: dict[str, Any]) -> dict[str, Any]:
    """The number of layers, and the lists and patterns that have an entry for each."""
    counts = {name: config[name] for name in LAYER_COUNT_FIELDS if config.get(name)}
    num_layers = max(counts.values(), default=len(config.get("layers_block_type") or ()))
    if num_layers <= NUM_LAYERS:
        return {}
    fields: dict[str, Any] = dict.fromkeys(counts, NUM_LAYERS)
    for name, value in config.items():
        is_sequence = isinstance(value, list) or (isinstance(value, str) and name.endswith("pattern"))
        if name in LAYER_INDEX_FIELDS and value:
            fields[name] = [index for index in value if index < NUM_LAYERS]
        elif is_sequence and len(value) - num_layers in (0, config.get("num_nextn_predict_layers")):
            fields[name] = value[:NUM_LAYERS] + value[num_layers:]  # entries for multi-token prediction may follow
    return fields
