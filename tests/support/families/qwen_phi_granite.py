from tests.support.families.dense import HEADS, ORIGINAL, rope
from tests.support.families.recurrent import QWEN

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
INTERLEAVED = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN2_VL = {"hidden_size": 64, "num_attention_heads": 4} | rope("default", mrope_section=[2, 3, 3])
QWEN3_VL = HEADS | rope("default", **INTERLEAVED)
QWEN3_5 = {name: value for name, value in QWEN.items() if "expert" not in name and not name.startswith(("moe", "mlp"))}
QWEN3_5 |= rope("default", partial_rotary_factor=0.5, **INTERLEAVED)
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 36}
PHI = {"hidden_size": 64, "num_attention_heads": 4}
LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
GRANITE = {
    "num_attention_heads": 4,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
CASES: dict[str, tuple[str, dict]] = {
    "qwen2_vl_text": ("qwen2_vl_text", QWEN2_VL),
    "qwen2_5_vl_text": ("qwen2_5_vl_text", QWEN2_VL | {"tie_word_embeddings": True}),
    "qwen3_vl_text": ("qwen3_vl_text", QWEN3_VL),
    "qwen3_vl_moe_text": ("qwen3_vl_moe_text", QWEN3_VL | EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3_5 in its wrapper, tied, with yarn, biases and three value heads to a key head": (
        "qwen3_5",
        QWEN3_5
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 12, "attention_bias": True, "tie_word_embeddings": True}
        | rope("yarn", factor=2.0, partial_rotary_factor=0.5, **ORIGINAL, **INTERLEAVED),
    ),
    "phi3": ("phi3", PHI | {"sliding_window": 20}),
    "phi3 with longrope on part of a head": (
        "phi3",
        PHI | ORIGINAL | rope("longrope", **LONGROPE) | {"sliding_window": 1000, "tie_word_embeddings": True},
    ),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "granite with biases": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
}

DELTA_COMPONENTS = ["attention", "delta", "delta tail", "delta key tail"]
COMPONENTS = {
    **{case: ["attention"] for case in ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")},
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), DELTA_COMPONENTS),
    "phi3": ["window"],
    "granite": ["attention"],
}


def layer(hidden_size, heads, kv_heads, **others):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"num_hidden_layers": 1} | sizes | others


BOTH_MIXERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
REAL_SHAPES = {
    "Qwen2.5-VL 3B": ("qwen2_5_vl_text", layer(2048, 16, 2, intermediate_size=11008)),
    "Qwen2-VL 2B": ("qwen2_vl_text", layer(1536, 12, 2, intermediate_size=8960)),
    "Qwen3-VL 8B": ("qwen3_vl_text", layer(4096, 32, 8, intermediate_size=12288)),
    "Qwen3-VL 30B-A3B": (
        "qwen3_vl_moe_text",
        layer(2048, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    ),
    "Qwen3.5 27B": (
        "qwen3_5_text",
        layer(5120, 24, 4, intermediate_size=17408, linear_num_value_heads=48) | BOTH_MIXERS,
    ),
    "Qwen3.5 35B-A3B": ("qwen3_5_moe_text", BOTH_MIXERS),
    "Phi-3 mini": ("phi3", layer(3072, 32, 32, sliding_window=2047)),
    "Phi-4-mini": ("phi3", layer(3072, 24, 8, vocab_size=200064, partial_rotary_factor=0.75)),
    "Granite 3.3 8B": ("granite", layer(4096, 32, 8, intermediate_size=12800, vocab_size=49159)),
}
