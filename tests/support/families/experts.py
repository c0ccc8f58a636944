"""Families with experts, latent attention or both."""

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
QWEN = HEADS | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
MIXTRAL = HEADS | {"num_local_experts": 4, "intermediate_size": 44}
OSS = HEADS | {"num_local_experts": 6, "intermediate_size": 28, "sliding_window": 8, "swiglu_limit": 2.0}
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
SPARSE = LATENT | {"index_topk": 8, "index_n_heads": 36, "index_head_dim": 12}
STRETCH = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"rope_parameters": STRETCH | {"mscale": 0.7, "mscale_all_dim": 1.2}}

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
    "deepseek_v3": ("deepseek_v3", LATENT),
    "deepseek_v3 with yarn and biases": ("deepseek_v3", LATENT | YARN | {"attention_bias": True, "rms_norm_eps": 0.01}),
    "deepseek_v3 with whole queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "deepseek_v32": ("deepseek_v32", SPARSE),
    "deepseek_v32 with yarn": ("deepseek_v32", SPARSE | YARN | {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    # With 2, 3 or 4 stages, some stage starts with a layer that shares a selection.
    "glm_moe_dsa": (
        "glm_moe_dsa",
        SPARSE | {"num_hidden_layers": 4, "index_topk_pattern": "FSSF", "n_group": 1, "topk_group": 1},
    ),
}
COMPONENTS = {
    "gpt_oss": ["attention", "window"],
    "deepseek_v3": ["latent"],
    "deepseek_v32": ["latent", "index"],
    "glm_moe_dsa": ["latent", "index"],
    "qwen3_moe": ["attention"],
    "mixtral": ["attention"],
}
