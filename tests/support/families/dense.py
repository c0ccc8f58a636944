import torch

HEADS = {"num_attention_heads": 4, "head_dim": 16}
ORIGINAL = {"original_max_position_embeddings": 256}
GEMMA = HEADS | {
    "sliding_window": 8,
    "query_pre_attn_scalar": 10,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
CASES: dict[str, tuple[str, dict]] = {
    "llama": ("llama", HEADS),
    "llama, sharded and tied": ("llama", {"shard": "100KB", "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama in bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "llama3 rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "longrope": ("llama", rope("longrope", factor=2.0, short_factor=[1.5] * 6, long_factor=[4.0] * 6, **ORIGINAL)),
    "mistral": ("mistral", HEADS | {"sliding_window": 8}),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "mistral with some windows": (
        "mistral",
        {name: GEMMA[name] for name in ("head_dim", "sliding_window", "layer_types")},
    ),
    "qwen2": ("qwen2", {"num_attention_heads": 4}),
    "qwen2 with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", HEADS | {"head_dim": 32}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, **rope("yarn", factor=2.0, **ORIGINAL)}),
    "gpt2": ("gpt2", {"num_attention_heads": 4}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
    "gemma3_text": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES}),
    "gemma3_text with caps": (
        "gemma3_text",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "attention_bias": True},
    ),
}
COMPONENTS = {"mistral": ["window"], "gemma3_text": ["attention", "window"]}
