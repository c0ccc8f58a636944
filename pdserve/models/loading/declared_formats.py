"""Which format each module's weight has in a quantized checkpoint, from its configs alone.

A real checkpoint's tensors say this themselves. Random weights and the planner have only the configs.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantScheme, ValueType

Settings = dict[str, Any]
"""One `quantization_config`."""


class WeightFormat(NamedTuple):
    """A `QuantizedWeight` without its shape and its numbers."""

    scheme: QuantScheme
    group_scale_dtype: torch.dtype | None = None
    has_zeros: bool = False
    has_row_scales: bool = False


FormatRule = Callable[[str], WeightFormat | None]
"""Gives a module's format from its name as builders spell it, or None if it is not quantized."""

MXFP4 = WeightFormat(QuantScheme(ValueType.FP4_E2M1, 32), torch.float8_e8m0fnu)
MXFP8 = WeightFormat(QuantScheme(ValueType.FP8_E4M3, 32), torch.float8_e8m0fnu)
NVFP4 = WeightFormat(QuantScheme(ValueType.FP4_E2M1, 16), torch.float8_e4m3fn, has_row_scales=True)
FP8_BY_ROW = WeightFormat(QuantScheme(ValueType.FP8_E4M3), has_row_scales=True)
FP8_BY_BLOCK = WeightFormat(QuantScheme(ValueType.FP8_E4M3, 128), torch.float32)
MODELOPT_FORMATS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), FP8_BY_ROW),
    **dict.fromkeys(("FP8_PB", "FP8_PB_WO"), FP8_BY_BLOCK),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4),
    "MXFP8": MXFP8,
}

EXCLUSION_FIELDS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
EMBEDDINGS = ("embed_tokens", "embeddings", "wte", "wpe")
LM_HEAD = "lm_head"
PREFIXES = ("", "model.", "backbone.", "transformer.", "model.language_model.", "language_model.model.")
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def declared_formats(settings: Settings) -> FormatRule:
    """The rule of a `quantization_config` that `read_quant_config` has accepted."""
    if isinstance(nested := settings.get("quantization"), dict):  # in hf_quant_config.json
        settings = settings | nested
    excluded = _matcher(pattern for field in EXCLUSION_FIELDS for pattern in settings.get(field) or ())
    rule = RULES[settings["quant_method"]](settings)
    return lambda module: None if excluded(module) else rule(module)


def _fp8(settings: Settings) -> FormatRule:
    value_type = ValueType.FP8_E5M2 if settings.get("fmt") == "e5m2" else ValueType.FP8_E4M3
    if block := settings.get("weight_block_size"):
        return _in_layers(WeightFormat(QuantScheme(value_type, block[1]), torch.float32))
    return _in_layers(WeightFormat(QuantScheme(value_type), has_row_scales=True))


def _mxfp4(settings: Settings) -> FormatRule:
    return lambda module: MXFP4 if ".experts." in module else None


def _modelopt(settings: Settings) -> FormatRule:
    """One algorithm for all layers or, in mixed precision, one for each module that is listed."""
    if settings["quant_algo"] != "MIXED_PRECISION":
        return _in_layers(_modelopt_format(settings["quant_algo"]))
    listed = {name: _modelopt_format(each["quant_algo"]) for name, each in settings["quantized_layers"].items()}

    def rule(module: str) -> WeightFormat | None:
        all_experts = re.sub(r"(?<=\.experts)\..*", "", module)  # which may be listed as one module
        return next((listed[name] for name in (*_spellings(module), *_spellings(all_experts)) if name in listed), None)

    return rule


def _modelopt_format(algorithm: str) -> WeightFormat:
    if algorithm not in MODELOPT_FORMATS:
        raise StartupError(f"weights quantized with ModelOpt's {algorithm!r} are not supported")
    return MODELOPT_FORMATS[algorithm]


def _compressed_tensors(settings: Settings) -> FormatRule:
    """Each group has targets, which are modules' names or their classes. A name goes before a class."""
    groups = [
        (group["targets"], _compressed_tensors_format(group["weights"]) if group.get("weights") else None)
        for group in (settings.get("config_groups") or {}).values()
    ]
    by_name = [(_matcher(targets), weight_format) for targets, weight_format in groups]
    by_class = {target: weight_format for targets, weight_format in groups for target in targets}

    def rule(module: str) -> WeightFormat | None:
        of_class = by_class.get("Embedding" if module in EMBEDDINGS else "Linear")
        return next((weight_format for is_target, weight_format in by_name if is_target(module)), of_class)

    return rule


def _compressed_tensors_format(weights: Settings) -> WeightFormat:
    bits = weights.get("num_bits", 8)
    block = weights.get("block_structure")
    group_size = block[1] if block else weights.get("group_size")
    if weights.get("type", "int") == "int":
        return _integer_format(bits, group_size, has_zeros=not weights.get("symmetric", True))
    if bits == 4:
        return NVFP4 if group_size == NVFP4.scheme.group_size else MXFP4
    if block:
        return WeightFormat(QuantScheme(ValueType.FP8_E4M3, group_size), torch.float32)
    return MXFP8 if group_size == MXFP8.scheme.group_size else FP8_BY_ROW


def _awq(settings: Settings) -> FormatRule:
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    return _in_layers(_integer_format(4, group_size, has_zeros=True))


def _gptq(settings: Settings) -> FormatRule:
    """In `dynamic`, a regular expression after `-:` excludes modules, and any other gives them settings of their own."""
    overrides = [
        (_matcher([f"re:{key.removeprefix('+:').removeprefix('-:')}"]), None if key.startswith("-:") else changes)
        for key, changes in (settings.get("dynamic") or {}).items()
    ]
    listed = [name for names in settings.get("modules_in_block_to_quantize") or () for name in names]
    is_listed = _matcher(listed or ["*"])

    def rule(module: str) -> WeightFormat | None:
        is_quantized = settings.get("lm_head") if module == LM_HEAD else module not in EMBEDDINGS and is_listed(module)
        changes = next((changes for matches, changes in overrides if matches(module)), {})
        if not is_quantized or changes is None:
            return None
        own = settings | changes
        return _integer_format(own["bits"], own.get("group_size", 128), has_zeros=True)

    return rule


def _integer_format(bits: int, group_size: int | None, *, has_zeros: bool) -> WeightFormat:
    """A `group_size` of -1 or None is a whole row."""
    value_type = ValueType.INT4 if bits == 4 else ValueType.INT8
    if group_size in (None, -1):
        return WeightFormat(QuantScheme(value_type), has_row_scales=True)
    return WeightFormat(QuantScheme(value_type, group_size), torch.float16, has_zeros)


def _in_layers(weight_format: WeightFormat) -> FormatRule:
    """The rule that gives this format to everything but the embeddings and the LM head."""
    return lambda module: None if module in (*EMBEDDINGS, LM_HEAD) else weight_format


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether any of the patterns names a module.

    After `re:` comes a regular expression for the start of a name. Any other pattern is one or more whole parts of a
    dotted name, with `*` for any text: `mlp.gate` names a router, and not `mlp.gate_proj`.
    """
    expressions = []
    parts = []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(re.compile(pattern.removeprefix("re:")))
        else:
            parts.append(re.escape(pattern).replace(r"\*", ".*"))
    if parts:
        expressions.append(re.compile(rf"(.*\.)?({'|'.join(parts)})(\.|$)"))
    return lambda module: any(each.match(name) for each in expressions for name in _spellings(module))


def _spellings(module: str) -> list[str]:
    """The names that a config may have for a module. Builders know it without the prefix that checkpoints give it."""
    parent, _, last = module.rpartition(".")
    if ".block_sparse_moe." in module and last in MIXTRAL_NAMES:
        module = f"{parent}.{MIXTRAL_NAMES[last]}"
    if module == LM_HEAD:
        return [module, f"language_model.{module}"]
    return [prefix + module for prefix in PREFIXES]


RULES: dict[str, Callable[[Settings], FormatRule]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
