"""Which models are supported. A new family is added to `FAMILIES`.

The HTTP process reads this too, and loads no torch, so families are named here and not imported.
"""

FAMILIES = {
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek",
    "falcon_h1": "falcon_h1",
    "gemma3_text": "gemma3",
    "glm_moe_dsa": "deepseek",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "granitemoehybrid": "granite_hybrid",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "qwen3_moe",
    "nemotron_h": "nemotron_h",
    "qwen2": "llama",
    "qwen3": "llama",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
}
"""For each `model_type` of a config.json, the module in this package whose `build(config, weights)` makes it."""

WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "smolvlm": "llama",
    "vipllava": "llama",
}
"""Multimodal models that pass text through their text model unchanged, each with that model's default type."""

ORIGINAL_LLAVA = {
    "LlavaLlamaForCausalLM": "llama",
    "LlavaMistralForCausalLM": "mistral",
    "LlavaQwenForCausalLM": "qwen2",
}
"""Architectures of LLaVA's own code, each with its text model, whose settings are at the top of the config."""
