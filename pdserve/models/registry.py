"""Which models are supported. A new family is added to `FAMILIES`.

The HTTP process reads this too, and loads no torch, so families are named here and not imported.
"""

FAMILIES = {
    "deepseek_ref": "deepseek_v4",
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek",
    "deepseek_v4": "deepseek_v4",
    "falcon_h1": "falcon_h1",
    "gemma2": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "glm4_moe": "glm4_moe",
    "glm4_moe_lite": "deepseek",
    "glm_moe_dsa": "deepseek",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "granitemoehybrid": "granite_hybrid",
    "kimi_k2": "deepseek",
    "llama": "llama",
    "llama4_text": "llama4",
    "minimax_m2": "minimax_m2",
    "ministral3": "ministral3",
    "mistral": "llama",
    "mixtral": "qwen3_moe",
    "nemotron_h": "nemotron_h",
    "phi3": "phi3",
    "qwen2": "llama",
    "qwen2_5_vl_text": "llama",
    "qwen2_vl_text": "llama",
    "qwen3": "llama",
    "qwen3_5_moe_text": "qwen3_next",
    "qwen3_5_text": "qwen3_next",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
    "qwen3_vl_moe_text": "qwen3_moe",
    "qwen3_vl_text": "llama",
}
"""For each `model_type` of a config.json, the module in this package whose `build(config, weights)` makes it."""

MTP_FAMILIES = (
    *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)
"""Those whose multi-token prediction layer can draft for NEXTN. Their modules have a `build_mtp_layer`."""

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
    "step3p7": "step3p5",
    "vipllava": "llama",
}
"""Multimodal models that pass text through their text model unchanged, each with that model's default type."""

FLAT_WRAPPERS = ("qwen2_5_vl", "qwen2_vl")
"""The wrappers whose text model's settings may stand at the top of the config, where transformers finds them."""

ALIASES = {"deepseek_ref": "deepseek_v4", "kimi_k2": "deepseek_v3"}
"""Values of `model_type` that transformers lacks, each with the family that it is another name for."""

ORIGINAL_LLAVA = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
}
"""Architectures of LLaVA's own code, each with its text model, whose settings are at the top of the config."""
