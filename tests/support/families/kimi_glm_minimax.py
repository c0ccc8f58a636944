"""The families that took over DeepSeek's experts or its latent attention, and DeepSeek-V2."""

from tests.support.families.experts import HEADS, LATENT, STRETCH, YARN

UNGROUPED = {"n_group": 1, "topk_group": 1}
KIMI_YARN = {"rope_parameters": STRETCH | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
KIMI = LATENT | UNGROUPED | KIMI_YARN
V2 = LATENT | YARN | {"topk_method": "group_limited_greedy", "n_shared_experts": 2}
EXPERTS = {"moe_intermediate_size": 20, "n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
GLM = HEADS | EXPERTS | {"attention_bias": True, "use_qk_norm": True}
MINIMAX = HEADS | {"head_dim": 16, "partial_rotary_factor": 0.5, "intermediate_size": 28, "num_local_experts": 6}

CASES = {
    "deepseek_v2": ("deepseek_v2", V2),
    "deepseek_v2 lite": ("deepseek_v2", V2 | {"topk_method": "greedy", "q_lora_rank": None}),
    "kimi_k2": ("kimi_k2", KIMI),
    "kimi_k25": ("kimi_k25", KIMI | {"rms_norm_eps": 0.01}),
    "glm4_moe": ("glm4_moe", GLM),
    "glm4_moe with groups and no qk norm": (
        "glm4_moe",
        GLM | {"use_qk_norm": False, "n_group": 3, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | UNGROUPED | {"rms_norm_eps": 0.01}),
    "minimax_m2": ("minimax_m2", MINIMAX | {"num_experts_per_tok": 3}),
}
COMPONENTS = {
    "deepseek_v2": ["latent"],
    "kimi_k2": ["latent"],
    "kimi_k25": ["latent"],
    "glm4_moe": ["attention"],
    "glm4_moe_lite": ["latent"],
    "minimax_m2": ["attention"],
}

DENSE_THEN_SPARSE = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
REAL_SHAPES = {
    "DeepSeek-V2": (
        "deepseek_v2",
        DENSE_THEN_SPARSE
        | {"hidden_size": 5120, "intermediate_size": 12288, "num_attention_heads": 128, "moe_intermediate_size": 1536}
        | {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
        | {"topk_method": "group_limited_greedy", "max_position_embeddings": 163840},
    ),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        DENSE_THEN_SPARSE
        | {"hidden_size": 2048, "intermediate_size": 10944, "num_attention_heads": 16, "q_lora_rank": None}
        | {"moe_intermediate_size": 1408, "num_experts_per_tok": 6, "max_position_embeddings": 163840},
    ),
    "Kimi K2": (
        "deepseek_v3",
        DENSE_THEN_SPARSE
        | UNGROUPED
        | {"num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384, "vocab_size": 163840},
    ),
    "GLM-4.5-Air": ("glm4_moe", DENSE_THEN_SPARSE | {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": ("glm4_moe_lite", DENSE_THEN_SPARSE),
    "MiniMax-M2": ("minimax_m2", {"num_hidden_layers": 1, "rotary_dim": 64}),
}
