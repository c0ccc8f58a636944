"""Families with experts, latent attention or both."""

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
QWEN = HEADS | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
MIXTRAL = HEADS | {"num_local_experts": 4, "intermediate_size": 44}
OSS = HEADS | {"num_local_experts": 6, "intermediate_size": 28, "sliding_window": 8, "swiglu_limit": 2.0}

CASES = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3_moe with dense layers and biases": (
        "qwen3_moe",
        QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True},
    ),
    "qwen3_moe with a window": ("qwen3_moe", QWEN | {"use_sliding_window": True, "sliding_window": 8}),
    "mixtral": ("mixtral", MIXTRAL),
    "mixtral with a window": ("mixtral", MIXTRAL | {"sliding_window": 9}),
    "gpt_oss": ("gpt_oss", OSS | {"max_position_embeddings": 32 * 4096}),
}
