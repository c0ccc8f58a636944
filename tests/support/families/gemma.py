from tests.support.families.dense import GEMMA, HEADS

WINDOW, FULL = "sliding_attention", "full_attention"


def layers(*layer_types):
    return {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}


GEMMA4 = HEADS | {"sliding_window": 8, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
LIKE_31B = GEMMA4 | layers(WINDOW, FULL, WINDOW, FULL)
LIKE_31B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
LIKE_26B = LIKE_31B | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
LIKE_E2B = GEMMA4 | layers(WINDOW, FULL, WINDOW, FULL, WINDOW, FULL)
LIKE_E2B |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259}
LIKE_E2B |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}

CASES: dict[str, tuple[str, dict]] = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma4_text": ("gemma4_text", LIKE_26B),
    "gemma4 without experts, with biases": (
        "gemma4",
        LIKE_31B | {"attention_bias": True, "use_bidirectional_attention": "vision", "tie_word_embeddings": True},
    ),
    "gemma4 with shared KV and per-layer inputs": ("gemma4_text", LIKE_E2B),
    "gemma4_unified_text": ("gemma4_unified_text", LIKE_31B),
}
COMPONENTS = {
    "gemma2": ["attention", "window"],
    "gemma4_text": ["attention", "window"],
    "gemma4 with shared KV and per-layer inputs": ["attention", "window"],
}

LARGE = layers(WINDOW, FULL) | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
LARGE |= {"final_logit_softcapping": 30.0}
REAL_SHAPES = {
    "Gemma 2 27B": (
        "gemma2",
        layers(WINDOW, FULL)
        | {"hidden_size": 4608, "intermediate_size": 36864, "head_dim": 128}
        | {"num_attention_heads": 32, "num_key_value_heads": 16},
    ),
    "Gemma 4 31B": (
        "gemma4_text",
        LARGE
        | {"hidden_size": 5376, "intermediate_size": 21504}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
    ),
    "Gemma 4 26B-A4B": (
        "gemma4_text",
        LARGE
        | {"hidden_size": 2816, "intermediate_size": 2112}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "Gemma 4 E2B": (
        "gemma4_text",
        layers(WINDOW, FULL, WINDOW, FULL)
        | {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    ),
}
