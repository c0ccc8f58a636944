"""Llama 4 and Ministral 3, whose queries grow with their position."""

from tests.support.families.dense import HEADS, rope

LLAMA4 = HEADS | {
    "intermediate_size_mlp": 120,
    "num_local_experts": 4,
    "attention_chunk_size": 13,
    "no_rope_layer_interval": 2,
    "floor_scale": 7,
    "attn_scale": 0.3,
}
YARN = {"factor": 16.0, "original_max_position_embeddings": 32}
MINISTRAL = HEADS | rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **YARN)
LLAMA3_ROPE = rope("llama3", low_freq_factor=1.0, high_freq_factor=1.0, **YARN)

CASES: dict[str, tuple[str, dict]] = {
    "llama4_text": ("llama4_text", LLAMA4 | LLAMA3_ROPE),
    "llama4 like Maverick": ("llama4", LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "llama4 with yarn, biases and two experts a token": (
        "llama4_text",
        LLAMA4 | rope("yarn", **YARN) | {"attention_bias": True, "num_experts_per_tok": 2, "rms_norm_eps": 0.5},
    ),
    "ministral3": ("ministral3", MINISTRAL),
    "ministral3 in mistral3, with a window": (
        "mistral3",
        MINISTRAL | {"model_type": "ministral3", "sliding_window": 8, "tie_word_embeddings": True},
    ),
}
COMPONENTS = {"llama4_text": ["window", "attention"], "ministral3": ["attention"]}
REAL_SHAPES = {
    "Llama 4 Scout": ("llama4_text", {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "moe_layers": [1]}),
    "Ministral 3 8B": ("ministral3", {"num_hidden_layers": 1}),
}
