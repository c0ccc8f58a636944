"""Which scheme each module's weight has in a quantized checkpoint, from its configs alone.

A real checkpoint's tensors say this themselves. Random weights and the planner have only the configs.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from pdserve.errors import StartupError
from pdserve.models.quantization.config import parse_quant_config
from pdserve.models.quantization.schemes import DeclaredScheme, section

Settings = dict[str, Any]
"""One `quantization_config`."""

EXCLUSION_FIELDS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "embeddings", "wte", "wpe")
LM_HEAD = "lm_head"
PREFIXES = ("model.", "backbone.", "transformer.", "model.language_model.", "language_model.model.")
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def declared_scheme(declarations: list[Settings], module: str) -> DeclaredScheme | None:
    """The scheme of a module such as "layers.0.mlp.up_proj", or None if it is not quantized.

    `declarations` come from `quant_settings`. What the last quantizer left alone keeps the scheme of an earlier one.
    """
    last_of_each_method = {each["quant_method"]: each for each in declarations}
    for method, declaration in reversed(last_of_each_method.items()):
        settings = declaration | section(declaration, "quantization")  # hf_quant_config.json nests them
        if any(_matches(_names_in(settings, field), module) for field in EXCLUSION_FIELDS):
            continue
        own_settings = SETTINGS_OF_MODULE.get(method, _layers_only)(settings | {"quantization": None}, module)
        if own_settings and (quant_config := parse_quant_config([own_settings])):
            return quant_config.schemes[0]
    return None


def _layers_only(settings: Settings, module: str) -> Settings | None:
    return None if module in (*EMBEDDINGS, LM_HEAD) else settings


def _experts_only(settings: Settings, module: str) -> Settings | None:
    return settings if ".experts." in module else None


def _fp8(settings: Settings, module: str) -> Settings | None:
    """DeepSeek-V4's routed experts are MXFP4."""
    if ".experts." in module and str(settings.get("expert_dtype")).lower() == "fp4":
        return {"quant_method": "mxfp4"}
    return _layers_only(settings, module)


def _modelopt(settings: Settings, module: str) -> Settings | None:
    """Mixed precision lists each quantized module with its algorithm. A layer's experts may be listed as one."""
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        return _layers_only(settings, module)
    listed = section(settings, "quantized_layers")
    all_experts = re.sub(r"(?<=\.experts)\..*", "", module)
    names = (*_spellings(module), *_spellings(all_experts))
    return next(({"quant_method": "modelopt", **listed[name]} for name in names if name in listed), None)


def _compressed_tensors(settings: Settings, module: str) -> Settings | None:
    """Each group has targets, which are modules' names or their classes. A name goes before a class."""
    module_class = "Embedding" if module in EMBEDDINGS else "Linear"
    groups = section(settings, "config_groups").values()
    by_name = [group for group in groups if _matches(_names_in(group, "targets"), module)]
    by_class = [group for group in groups if module_class in _names_in(group, "targets")]
    return next((settings | {"config_groups": {module: group}} for group in by_name + by_class), None)


def _gptq(settings: Settings, module: str) -> Settings | None:
    """In `dynamic`, a regular expression after `-:` excludes modules, and any other gives them other settings."""
    if module in EMBEDDINGS or (module == LM_HEAD and not settings.get("lm_head")):
        return None
    for key, changes in section(settings, "dynamic").items():
        expression = key.removeprefix("+:").removeprefix("-:")
        if _matches((f"re:{expression}",), module):
            return None if key.startswith("-:") else settings | changes
    return settings


SETTINGS_OF_MODULE: dict[str, Callable[[Settings, str], Settings | None]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _experts_only,
}
"""For each `quant_method` that does not treat all layers alike: its settings, narrowed to those of one module."""


def _names_in(settings: Settings, field: str) -> tuple[str, ...]:
    names = settings.get(field) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise StartupError(f"{field} in the quantization config must be a list of module names")
    return tuple(names)


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    return any(expression.match(name) for expression in _compile(patterns) for name in _spellings(module))


@cache
def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Expressions for the names that these patterns mean.

    After `re:` comes a regular expression for the start of a name. Any other pattern is one or more whole parts of a
    dotted name, with `*` for any text: `mlp.gate` names a router, and not `mlp.gate_proj`.
    """
    expressions = [each.removeprefix("re:") for each in patterns if each.startswith("re:")]
    if parts := [re.escape(each).replace(r"\*", ".*") for each in patterns if not each.startswith("re:")]:
        expressions.append(rf"(.*\.)?({'|'.join(parts)})(\.|$)")
    try:
        return [re.compile(each) for each in expressions]
    except re.error as error:
        raise StartupError(f"{error.pattern!r} in the quantization config is no regular expression: {error}") from error


def _spellings(module: str) -> Iterable[str]:
    """The names that a config may have for a module. Builders know it without the prefix that checkpoints give it."""
    if module == LM_HEAD:
        return module, f"language_model.{module}"
    parent, _, last = module.rpartition(".")
    if ".block_sparse_moe." in module and last in MIXTRAL_NAMES:
        module = f"{parent}.{MIXTRAL_NAMES[last]}"
    deepseek_v4_name = module.replace(".self_attn.", ".attn.").replace(".mlp.", ".ffn.")
    return [*(prefix + module for prefix in PREFIXES), deepseek_v4_name]
