"""DeepSeek-V4, with compressed attention and hyper-connections."""

SLIDING, CSA, HCA = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
V4 = {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 28,
    "o_groups": 2,  # so four ranks cut each group in two
    "o_lora_rank": 32,
    "index_n_heads": 36,
    "index_head_dim": 12,
    "index_topk": 3,
    "sliding_window": 8,
    "layer_types": [HCA, CSA, SLIDING],
    "compress_rates": {CSA: 4, HCA: 6},
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 20),  # one field with two names
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 2.0,
    "rope_theta": 500.0,
    "compress_rope_theta": 2000.0,
    "rope_parameters": YARN,
}
PUBLISHED_RATES = {"compress_rates": {CSA: 4, HCA: 128}, "sliding_window": 128, "layer_types": [SLIDING, HCA, CSA]}
OTHER_SETTINGS = {
    "mlp_layer_types": ["moe", "hash_moe", "hash_moe"],
    "scoring_func": "sigmoid",
    "hc_mult": 3,
    "hc_sinkhorn_iters": 2,
    "hc_eps": 0.01,
    "rms_norm_eps": 0.01,
    "o_groups": 4,
    "tie_word_embeddings": True,
}

CASES = {
    "deepseek_v4": ("deepseek_v4", V4),
    "deepseek_v4 with the published rates and other settings": ("deepseek_v4", V4 | PUBLISHED_RATES | OTHER_SETTINGS),
}
COMPONENTS = {
    "deepseek_v4": ["window", *(f"{name}_{part}" for name in ("hca", "csa", "index") for part in ("inputs", "entries"))]
}

EACH_KIND = {"num_hidden_layers": 3, "layer_types": [SLIDING, CSA, HCA], "num_hash_layers": 1}
PRO = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024}
REAL_SHAPES = {
    "DeepSeek-V4-Flash": ("deepseek_v4", EACH_KIND),
    "DeepSeek-V4-Pro": ("deepseek_v4", EACH_KIND | PRO | {"n_routed_experts": 384, "moe_intermediate_size": 3072}),
}
