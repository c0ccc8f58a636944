"""Checks the fields of a published config that its makers' own code reads, and that transformers passes over."""

import json
from typing import Any

from pdserve.models.generic.refusal import UnsupportedModelError


def check_unread_fields(config: Any, fields: dict[str, Any]) -> None:
    """Refuses such a field unless transformers' `config` does what it says. Wrong sizes show in the tensors' shapes."""
    in_effect = _mimo_v2_flash(config) if config.model_type == "mimo_v2_flash" else {}
    for name, value in in_effect.items():
        written = fields.get(name, value)
        if (written[: len(value)] if isinstance(written, list) else written) != value:
            raise UnsupportedModelError(f"transformers ignores its {name}, and takes {json.dumps(value)}")


def _mimo_v2_flash(config: Any) -> dict[str, Any]:
    full = config.rope_parameters["full_attention"]
    return {
        "rope_theta": full["rope_theta"],
        "swa_rope_theta": config.rope_parameters["sliding_attention"]["rope_theta"],
        "partial_rotary_factor": full.get("partial_rotary_factor"),
        "attention_chunk_size": config.to_dict().get("sliding_window_size"),  # which it only repeats
        "layernorm_epsilon": config.rms_norm_eps,
        "hybrid_layer_pattern": [int(each == "sliding_attention") for each in config.layer_types],
        "moe_layer_freq": [int(each == "sparse") for each in config.mlp_layer_types],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_shared_experts": None,
    }
