"""Applies --json-model-override-args to a config.json, before transformers completes it.

As in SGLang, a field is replaced, but `text_config` and the RoPE parameters are merged, so that YaRN can be added
without restating `rope_theta`. Beyond SGLang, a field reaches the text model however its config is nested.
"""

import json
from typing import Any

from pdserve.errors import StartupError

FLAG = "--json-model-override-args"
ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # the name in transformers 5, and the older one
ROPE_SHAPE_FIELDS = ("rope_theta", "partial_rotary_factor")  # in `rope_parameters`, or in older configs beside it
ROPE_TYPE_KEYS = ("rope_type", "type")
WRAPPER_FIELDS = ("model_type", "architectures", "vision_config", "audio_config")
FORMAT_FIELDS = ("quantization_config", "compression_config", "expert_dtype")
PER_LAYER_ENDINGS = ("_types", "layers_block_type", "hybrid_override_pattern")


def apply_overrides(config: dict[str, Any], overrides: str | None) -> dict[str, Any]:
    """A copy of the config with these changes, which are the flag's JSON text."""
    if overrides is None:
        return config
    changes = json.loads(overrides)
    text_changes = changes.pop("text_config", {})
    if not isinstance(text_changes, dict):
        raise StartupError(f"text_config in {FLAG} must be a JSON object")
    for field in FORMAT_FIELDS:
        if field in changes or field in text_changes:
            raise StartupError(f"{FLAG} cannot set {field}, which says how the weights are stored. See --quantization.")

    text_config = config.get("text_config")
    if not text_config or not isinstance(text_config, dict):
        return _changed(config, changes | text_changes)
    shared = {field: value for field, value in changes.items() if field not in WRAPPER_FIELDS}
    rope_fields = (*ROPE_SECTIONS, *ROPE_SHAPE_FIELDS)
    outer = {field: value for field, value in changes.items() if field in config or field not in rope_fields}
    return _changed(config, outer) | {"text_config": _changed(text_config, shared | text_changes)}


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """One level of a config, with its changes."""
    changed = _with_fewer_layers(config, changes.get("num_hidden_layers"))
    changed |= {field: value for field, value in changes.items() if field not in ROPE_SECTIONS}
    for field in ROPE_SHAPE_FIELDS:
        if field in changes and _rope_parameters(changed):
            changed = _with_rope(changed, "rope_scaling", {field: changes[field]})
    for field in ROPE_SECTIONS:
        if field in changes:
            changed = _with_rope(changed, field, changes[field])
    return changed


def _with_fewer_layers(config: dict[str, Any], num_layers: object) -> dict[str, Any]:
    """Cuts the lists that have an entry for each layer, whose length transformers checks."""
    if not isinstance(num_layers, int):
        return dict(config)
    per_layer = [field for field in config if field.endswith(PER_LAYER_ENDINGS)]
    return config | {field: config[field][:num_layers] for field in per_layer if isinstance(config[field], list | str)}


def _rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE parameters that a config has under either name."""
    sections = (config.get(field) for field in ROPE_SECTIONS)
    return {key: value for section in sections if isinstance(section, dict) for key, value in section.items()}


def _with_rope(config: dict[str, Any], field: str, change: object) -> dict[str, Any]:
    """The config with one section of RoPE parameters. transformers would let `rope_scaling` replace the other."""
    name = "rope_parameters" if config.get("rope_parameters") else field
    others = {key: value for key, value in config.items() if key not in ROPE_SECTIONS}
    return others | {name: _merged_rope(_rope_parameters(config), field, change) or None}


def _merged_rope(current: dict[str, Any], field: str, change: object) -> dict[str, Any]:
    """Merges a change into RoPE parameters, which may have a section for each type of layer. Null ends any scaling."""
    sections = {name: section for name, section in current.items() if isinstance(section, dict)}
    if change is None and sections:
        return {name: _merged_rope(section, field, None) for name, section in sections.items()}
    if change is None:
        unscaled = {key: current[key] for key in ROPE_SHAPE_FIELDS if key in current}
        return unscaled and unscaled | {"rope_type": "default"}
    if not isinstance(change, dict):
        raise StartupError(f"{field} in {FLAG} must be a JSON object or null")
    if sections:
        if not change.keys() <= sections.keys():
            raise StartupError(
                f"this model has RoPE parameters for each of {', '.join(sections)}, so {FLAG} must name one, "
                f'as in {{"rope_parameters": {{"{next(iter(sections))}": {{...}}}}}}'
            )
        return current | {name: _merged_rope(sections[name], name, change[name]) for name in change}
    if change.keys() & ROPE_TYPE_KEYS:
        return {key: value for key, value in current.items() if key not in ROPE_TYPE_KEYS} | change
    if "factor" in change and all(current.get(key) in (None, "default", "mrope") for key in ROPE_TYPE_KEYS):
        raise StartupError(f"{field} in {FLAG} has a factor, but no rope_type that says how to apply it")
    return current | change
