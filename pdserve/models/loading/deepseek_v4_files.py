"""Translates DeepSeek-V4's files, as they are published, into the terms of transformers. Nothing here needs torch."""

import re
from typing import Any, TypeVar

from pdserve.errors import StartupError

Stored = TypeVar("Stored")

RENAMES = {
    r"^embed\.": "embed_tokens.",
    r"^head\.": "lm_head.",
    r"^hc_head(_|\.hc_)": "hc_head.",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
    r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.norm\.": ".kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"\.shared_experts\.w1\.": ".shared_experts.gate_proj.",
    r"\.shared_experts\.w2\.": ".shared_experts.down_proj.",
    r"\.shared_experts\.w3\.": ".shared_experts.up_proj.",
    r"(_proj|\.w[123])\.scale$": r"\1.weight_scale",
}
"""Applied in order. They leave the names of transformers' modules as they are, but for `hc_head.hc_scale` and its two
neighbours, which lose their `hc_`: a name that ends in `_scale` would be taken for the scales of a quantized weight."""

PRO_SIZES = {"num_hidden_layers": 61, "hidden_size": 7168, "n_routed_experts": 384}
PRO_ROUTED_SCALING_FACTOR = 2.5


def with_transformers_names(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The tensors under the names of transformers' modules, from DeepSeek's names or any mixture of the two."""
    renames = [(re.compile(pattern), replacement) for pattern, replacement in RENAMES.items()]
    stored_names: dict[str, str] = {}
    for stored_name in tensors:
        name = stored_name
        for pattern, replacement in renames:
            name = pattern.sub(replacement, name)
        if stored_names.setdefault(name, stored_name) != stored_name:
            raise StartupError(f"the checkpoint has both {stored_names[name]} and {stored_name}")
    return {name: tensors[stored_name] for name, stored_name in stored_names.items()}


def with_omitted_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Completes SGLang's config of V4-Pro, which leaves out a field in which Pro differs from the default, Flash."""
    if config.get("model_type") == "deepseek_ref" and all(config.get(name) == size for name, size in PRO_SIZES.items()):
        return {"routed_scaling_factor": PRO_ROUTED_SCALING_FACTOR} | config
    return config
