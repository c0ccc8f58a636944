import torch

SMALL = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 4}
MAMBA = SMALL | {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 20, "mamba_chunk_size": 16}
GRANITE = MAMBA | {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 4,
    "shared_intermediate_size": 56,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
NEMOTRON = SMALL | {
    "hybrid_override_pattern": "M*-ME",
    "num_hidden_layers": 5,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 10,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "time_step_min": 0.3,  # these three only draw the weights
    "time_step_max": 1.0,
    "rescale_prenorm_residual": False,
    "n_routed_experts": 8,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 36,
}
FALCON = MAMBA | {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "mamba_d_ssm": 64,
    "mamba_d_head": 8,
    "mamba_d_state": 12,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 2.5,
    "lm_head_multiplier": 0.8,
    "attention_in_multiplier": 0.9,
    "key_multiplier": 0.7,
    "attention_out_multiplier": 0.6,
    "ssm_in_multiplier": 1.2,
    "ssm_multipliers": [0.8, 1.1, 0.7, 1.3, 0.5],
    "ssm_out_multiplier": 0.75,
    "mlp_multipliers": [0.85, 0.55],
}
FALCON_BIASES = dict.fromkeys(("mamba_proj_bias", "projectors_bias", "attention_bias", "mlp_bias"), True)
QWEN = SMALL | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 36,
    "mlp_only_layers": [1],
}
CASES: dict[str, tuple[str, dict]] = {
    "granitemoehybrid": ("granitemoehybrid", GRANITE),
    "granite without experts, with rope, groups, biases and limits": (
        "granitemoehybrid",
        GRANITE
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 4}
        | {"attention_bias": True, "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": [0.5, 1.5]},
    ),
    "granite without attention": (  # transformers cannot cache for such a model
        "granitemoehybrid",
        GRANITE | {"layer_types": ["mamba"] * 3, "mamba_d_conv": 2, "use_cache": False},
    ),
    "granite without mamba": ("granitemoehybrid", GRANITE | {"layer_types": ["attention"] * 3}),
    "granite in bfloat16": ("granitemoehybrid", GRANITE | {"dtype": torch.bfloat16}),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "nemotron with biases, latent experts and a stateless half": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4, "use_bias": True, "mlp_bias": True}
        | {"moe_latent_size": 20, "n_group": 2, "topk_group": 1, "conv_kernel": 5},
    ),
    "falcon_h1": ("falcon_h1", FALCON),
    "falcon with biases and the norm before the gate": (
        "falcon_h1",
        FALCON | FALCON_BIASES | {"mamba_norm_before_gate": True, "mamba_n_groups": 2},
    ),
    "falcon without a norm": ("falcon_h1", FALCON | {"mamba_rms_norm": False, "tie_word_embeddings": True}),
    "qwen3_next": ("qwen3_next", QWEN),
    "qwen3_next with biases and a key head for each value head": (
        "qwen3_next",
        QWEN
        | {"linear_num_key_heads": 8, "linear_conv_kernel_dim": 3, "attention_bias": True, "norm_topk_prob": False}
        | {"mlp_only_layers": [], "decoder_sparse_step": 2},
    ),
}
MAMBA_COMPONENTS = ["attention", "mamba", "mamba tail", "mamba group tail"]
COMPONENTS = {
    "granitemoehybrid": MAMBA_COMPONENTS,
    "nemotron_h": MAMBA_COMPONENTS,
    "falcon_h1": MAMBA_COMPONENTS,
    "qwen3_next": ["attention", "delta", "delta tail", "delta key tail"],
}
