"""Configs with the sizes of published models, and a layer of each kind."""

from tests.support.families import REAL_SHAPES

TWO = {"num_hidden_layers": 2}
LATENT = TWO | {"first_k_dense_replace": 1}
REAL = {
    "Llama 3 8B": (
        "llama",
        {"num_hidden_layers": 1, "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
        | {"max_position_embeddings": 131072},
    ),
    "Qwen2.5 7B": (
        "qwen2",
        {"num_hidden_layers": 1, "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
        | {"intermediate_size": 18944},
    ),
    "GPT-2": ("gpt2", {"n_layer": 1}),
    "Gemma 3": ("gemma3_text", TWO | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gpt-oss 120B": ("gpt_oss", TWO),
    "Qwen3 30B-A3B": ("qwen3_moe", {"num_hidden_layers": 1, "head_dim": 128}),
    "DeepSeek-V3": ("deepseek_v3", LATENT),
    "DeepSeek-V3.2": ("deepseek_v32", LATENT),
    "Nemotron-H": ("nemotron_h", {"hybrid_override_pattern": "M*-"}),
    "Falcon-H1": ("falcon_h1", {"num_hidden_layers": 1}),
    "Qwen3-Next": ("qwen3_next", TWO | {"layer_types": ["linear_attention", "full_attention"]}),
    **REAL_SHAPES,
}
