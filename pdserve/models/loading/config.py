"""A model's config.json, with the defaults and old spellings that transformers knows.

transformers passes over settings that a config's class does not know, and puts its defaults in their place.
Those that change a model's output are applied here, or refused by name.
"""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any

from pdserve.errors import StartupError, one_line
from pdserve.models.loading.deepseek_v4_files import with_omitted_fields
from pdserve.models.loading.folder import declared_config
from pdserve.models.registry import ALIASES, FLAT_WRAPPERS, ORIGINAL_LLAVA, WRAPPERS

log = logging.getLogger(__name__)

FIXED_FIELDS = {"is_causal": True, "use_bidirectional_attention": False, "per_layer_config": {}}
"""Fields that any family's config may carry, each with the only value that is supported."""

LEFT_TO_FAMILY = {
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), ("use_bidirectional_attention", "per_layer_config")),
    "mimo_v2_flash": ("attention_chunk_size",),
    "step3p5": ("per_layer_config",),
}
"""Those of the fields above and below that a family applies or refuses by itself."""

FAMILY_SPECIFIC_FIELDS = {
    **dict.fromkeys(("attention_bias", "qkv_bias", "mlp_bias", "bias", "use_qk_norm"), False),
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier"), 1),
    **dict.fromkeys(("attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv")),
    **dict.fromkeys(("attention_chunk_size", "interleaved_sliding_window", "llama_4_scaling", "index_topk")),
    "rope_is_neox_style": True,
    "shared_expert_intermediate_size": 0,
}
"""Fields that change the output, each with the value that asks for nothing. Only a family that has one applies it."""

WITH_QK_NORM = (
    *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma3_text", "gemma4_text", "gemma4_unified_text", "minimax_m2", "hunyuan_v1_dense", "hunyuan_v1_moe"),
)
BUILT_IN: dict[str, dict[str, object]] = {
    **{family: {"attention_bias": True, "qkv_bias": True} for family in ("qwen2", "qwen2_vl_text", "qwen2_5_vl_text")},
    **{family: {"use_qk_norm": True} for family in WITH_QK_NORM},
}
"""Values of those fields that describe what a family always does."""

TEXT_MODEL_FIELDS = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    *("rms_norm_eps", "sliding_window", "rope_theta", "rope_scaling", "rope_parameters"),
)
"""Fields that can only be the text model's, even at the top of a multimodal config."""

ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("finetuned", "mrope_section", "mrope_interleaved"),  # these change nothing for text
}
FAMILY_ROPE_KEYS = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe"), ("alpha",)),
    "ministral3": ("llama_4_scaling_beta", "max_position_embeddings"),
    "phimoe": ("short_mscale", "long_mscale"),
}
NEUTRAL_ROPE_VALUES = {"attn_factor": 1, "extrapolation_factor": 1, "llama_4_scaling_beta": 0}


def read_config(folder: Path, overrides: str | None = None, context_length: int | None = None) -> dict[str, Any]:
    """The text model's config, completed by transformers and checked.

    `overrides` is --json-model-override-args. `context_length` is --context-length, which chooses LongRoPE's factors.
    It is plain data, since the engine process does without transformers, which costs 85 MB and 2 s.
    """
    from transformers import CONFIG_MAPPING

    written = with_omitted_fields(declared_config(folder, overrides))
    written["model_type"] = ALIASES.get(written["model_type"], written["model_type"])
    if written["model_type"] in FLAT_WRAPPERS and not written.get("text_config"):
        written = _nested(written)
    if written["model_type"] in WRAPPERS:
        _check_outer_scaling(written)
    _respell_temperature_tuning(written.get("text_config") or written)
    try:
        parsed = CONFIG_MAPPING[written["model_type"]].from_dict(_parse_json(json.dumps(written)))
        config = _parse_json(parsed.to_json_string(use_diff=False))
    except Exception as error:  # each config class validates with errors of its own
        raise StartupError(f"{folder / 'config.json'} is not valid: {one_line(error)}") from error
    text_model = parsed.get_text_config()
    architectures = written.get("architectures") or []
    if written["model_type"] in WRAPPERS:
        config = config["text_config"] | {"tie_word_embeddings": _is_tied(written, config)}
        _check_wrapper(written, config)
        written = written["text_config"]
        architectures = []
    config.setdefault("num_hidden_layers", text_model.num_hidden_layers)  # some derive or rename it
    config.setdefault("tie_word_embeddings", False)  # some text models leave it to their wrapper

    _check_fields(config, {field.name for field in dataclasses.fields(text_model)})
    _check_architectures(architectures, config["model_type"], type(text_model).__name__)
    for parameters in _rope_sections(config.get("rope_parameters")):
        _apply_attn_factor(parameters)
        _check_rope(parameters, config["model_type"])
    _check_rope_scaling(written, config)
    _check_trained_length(written, config)
    _limit_to_one_chunk(config)
    return _with_longrope_factors(config, context_length)


def _parse_json(text: str) -> dict[str, Any]:
    """Parses a config, in which transformers writes an infinity as {"__float__": "Infinity"}."""
    return dict(json.loads(text, object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item))


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """A flat multimodal config with a text_config, so that every setting of the text model is checked."""
    outer = {name: flat[name] for name in ("model_type", "architectures", "vision_config") if name in flat}
    if "num_hidden_layers" not in flat:
        raise StartupError("config.json has no text_config, and no num_hidden_layers at its top level")
    text_config = {name: value for name, value in flat.items() if name not in (*outer, "text_config")}
    return outer | {"text_config": text_config}


def _respell_temperature_tuning(config: dict[str, Any]) -> None:
    """Llama 4's first configs have 4 for true, which SGLang and vLLM take and transformers refuses."""
    if isinstance(config.get("attn_temperature_tuning"), int):
        config["attn_temperature_tuning"] = bool(config["attn_temperature_tuning"])


def _is_tied(written: dict[str, Any], wrapper: dict[str, Any]) -> bool:
    """Whether a wrapper or its text model ties the LM head. The text model's default yields to the wrapper's word."""
    field = "tie_word_embeddings"
    is_overruled = field in written and field not in written["text_config"]
    return bool(wrapper.get(field) or (wrapper["text_config"].get(field) and not is_overruled))


def _check_wrapper(wrapper: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuses a setting of the text model that stands only outside text_config, where a default would replace it."""
    in_use = config | {"rope_theta": _rope_theta(config)}
    for field in TEXT_MODEL_FIELDS:
        outside = wrapper.get(field)
        if outside not in (None, in_use.get(field)) and field not in wrapper["text_config"]:
            raise StartupError(f"config.json has {field} outside its text_config, where it is not read. Move it there.")


def _check_outer_scaling(wrapper: dict[str, Any]) -> None:
    """Refuses RoPE scaling that stands outside text_config and is not repeated in it, as a model card may advise."""
    fields = ("rope_scaling", "rope_parameters")
    inside = [wrapper["text_config"][field] for field in fields if isinstance(wrapper["text_config"].get(field), dict)]
    factors = [section.get("factor") for parameters in inside for section in _rope_sections(parameters)]
    for field in fields:
        outside = wrapper.get(field)
        if isinstance(outside, dict) and outside.get("factor") not in (None, 1, *factors):
            raise StartupError(f"config.json has {field} outside its text_config, where it is not read. Move it there.")


def _check_fields(config: dict[str, Any], own_fields: set[str]) -> None:
    """Refuses a field that would change the output, unless it is one of the family's `own_fields`."""
    family = config["model_type"]
    left_to_family = LEFT_TO_FAMILY.get(family, ())
    for field, only in FIXED_FIELDS.items():
        if field not in left_to_family and config.get(field) not in (None, only):
            raise StartupError(f"{field} {json.dumps(config[field])} is not supported")
    for field, neutral in FAMILY_SPECIFIC_FIELDS.items():
        built_in = BUILT_IN.get(family, {}).get(field)
        if field not in {*own_fields, *left_to_family} and config.get(field) not in (None, neutral, built_in):
            raise StartupError(f"{field} {json.dumps(config[field])} is not supported for {family}")


def _check_architectures(architectures: list[str], family: str, config_class: str) -> None:
    """SGLang and vLLM choose a model's code by `architectures`, and we by `model_type`, so the two must agree."""
    name = config_class.removesuffix("Config").removesuffix("Text")
    alike = ("Llama", "Mistral", "Ministral") if family in ("llama", "mistral") else (name, f"{name}Text")
    endings = tuple(f"{each}{head}".lower() for each in alike for head in ("ForCausalLM", "LMHeadModel"))
    if architectures and not any(each.lower().endswith(endings) or each in ORIGINAL_LLAVA for each in architectures):
        raise StartupError(
            f"the architecture {architectures[0]} is not supported with the model_type {family}. "
            f"If the model is a plain {name}, remove `architectures` from its config.json."
        )


def _rope_sections(parameters: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The sets of RoPE parameters: Gemma 3 has one for each type of layer, and other families one in all."""
    if not parameters:
        return []
    return [section for section in parameters.values() if isinstance(section, dict)] or [parameters]


def _rope_theta(config: dict[str, Any]) -> Any:
    """The RoPE base of the layers with full attention."""
    parameters = config.get("rope_parameters") or {}
    return (parameters.get("full_attention") or parameters).get("rope_theta")


def _apply_attn_factor(parameters: dict[str, Any]) -> None:
    """Folds `attn_factor` into YaRN's usual `attention_factor`, as SGLang and vLLM do."""
    if parameters.get("rope_type") != "yarn" or parameters.get("attention_factor") or parameters.get("mscale_all_dim"):
        return
    factor = parameters.get("factor")
    attn_factor = parameters.get("attn_factor")
    if isinstance(factor, int | float) and isinstance(attn_factor, int | float):
        parameters["attention_factor"] = attn_factor * (1 + 0.1 * math.log(max(1, factor)))
        del parameters["attn_factor"]


def _check_rope(parameters: dict[str, Any], family: str) -> None:
    """Refuses a RoPE parameter that nothing would apply."""
    known = {*ROPE_KEYS, *FAMILY_ROPE_KEYS.get(family, ())}
    for key, value in parameters.items():
        if key not in known and value not in (None, NEUTRAL_ROPE_VALUES.get(key)):
            raise StartupError(f"the RoPE parameter {key} {json.dumps(value)} is not supported")
    if parameters.get("rope_type") == "default" and parameters.get("type") not in (None, "default", "mrope"):
        raise StartupError(f"RoPE has the type {parameters['type']!r}, but the rope_type 'default'. Remove one.")


def _check_rope_scaling(written: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuses a `rope_scaling` that would be ignored, or would drop other RoPE parameters.

    Model cards say to add it for a longer context. It replaces any `rope_parameters` as a whole.
    """
    scaling = written.get("rope_scaling")
    if not isinstance(scaling, dict) or not config.get("rope_parameters"):
        return
    if scaling.get("factor") not in (None, 1) and not scaling.keys() & {"rope_type", "type"}:
        raise StartupError("rope_scaling has a factor, but no rope_type that says how to apply it")
    replaced = written.get("rope_parameters") or {}
    for key in ("rope_theta", "partial_rotary_factor"):
        if key not in scaling and replaced.get(key) not in (None, config["rope_parameters"].get(key)):
            raise StartupError(
                f"config.json has both rope_scaling and rope_parameters, whose {key} would be lost. "
                "Move the keys of rope_scaling into rope_parameters."
            )


def _check_trained_length(written: dict[str, Any], config: dict[str, Any]) -> None:
    """Phi-3's config class has the trained length as a field, whose default replaces the one among RoPE's."""
    field = "original_max_position_embeddings"
    inside = (written.get("rope_scaling") or written.get("rope_parameters") or {}).get(field)
    if field not in written and field in config and inside not in (None, config[field]):
        raise StartupError(f"config.json has {field} only among its RoPE parameters. Add it at the top level too.")


def _limit_to_one_chunk(config: dict[str, Any]) -> None:
    """Dual chunk attention is ordinary attention within its first chunk, so the context ends there."""
    match config.get("dual_chunk_attention_config"):
        case None:
            pass
        case {"chunk_size": int(chunk_size), "local_size": int(local_size)}:
            config["max_position_embeddings"] = min(config["max_position_embeddings"], chunk_size - local_size)
        case _:
            raise StartupError("dual_chunk_attention_config must have a chunk_size and a local_size")


def _with_longrope_factors(config: dict[str, Any], context_length: int | None) -> dict[str, Any]:
    """The config, with LongRoPE's long factors in place of its short ones if the context passes the trained length.

    One set serves every position, as in vLLM, since the keys in the KV cache cannot be turned again.
    """
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") != "longrope" or rope.get("short_factor") == rope.get("long_factor"):
        return config
    trained_length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    if (context_length or 0) > trained_length:
        factors = f"long, for a --context-length above {trained_length}"
        config = config | {"rope_parameters": rope | {"short_factor": rope.get("long_factor")}}
        log.info("LongRoPE uses its long factors at every position, since --context-length is above %d", trained_length)
    else:
        factors = f"short, for a --context-length up to {trained_length}"
        log.info("LongRoPE uses its short factors. A --context-length above %d takes the long ones.", trained_length)
    return {"longrope_factors": factors} | config  # first, so that it is the difference that unequal workers report
