"""Reads which quantized format a model's configs declare, and refuses the variants that are not supported."""

from collections.abc import Callable
from typing import Any

from pdserve.errors import StartupError
from pdserve.models.quantization.compressed_tensors_config import parse_compressed_tensors
from pdserve.models.quantization.schemes import (
    BY_ROW,
    BY_TENSOR,
    MX_BLOCK,
    NVFP4_BLOCK,
    DeclaredScheme,
    QuantConfig,
    StorageFormat,
    as_object,
    choice,
    parse_block,
    parse_group,
    refuse,
    section,
)

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""The files that quantizers write beside config.json, each with the `quant_method` that it implies."""

FP8_BY_TENSOR = DeclaredScheme(StorageFormat.FP8, 8, BY_TENSOR)
FP8_BY_ROW = DeclaredScheme(StorageFormat.FP8, 8, BY_ROW)
FP8_BY_BLOCK = DeclaredScheme(StorageFormat.FP8, 8, (128, 128))
MXFP8 = DeclaredScheme(StorageFormat.FP8, 8, MX_BLOCK)
MXFP4 = DeclaredScheme(StorageFormat.FP4, 4, MX_BLOCK)
NVFP4 = DeclaredScheme(StorageFormat.FP4, 4, NVFP4_BLOCK)

FP8_OPTIONS = {
    "activation_scheme": ("dynamic", "static"),
    "expert_dtype": ("fp8", "fp4"),
    "fmt": ("e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"),
    "scale_fmt": ("float", "ue8m0"),
}
MODELOPT_ALGORITHMS = {
    "FP8": (FP8_BY_TENSOR, "modelopt_fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": (FP8_BY_ROW, "modelopt_fp8"),
    "FP8_PB_WO": (FP8_BY_BLOCK, "modelopt_fp8"),
    "MXFP8": (MXFP8, "mxfp8"),
    "NVFP4": (NVFP4, "modelopt_fp4"),
    "W4A16_NVFP4": (NVFP4, "modelopt_fp4"),
}
"""Each `quant_algo`, with its scheme and SGLang's name for it."""


def find_declarations(config: dict[str, Any], side_files: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Each `quantization_config` in config.json and in the `SIDE_FILES`, by name, with its `quant_method` filled in."""
    holders = (config, config.get("text_config") or {})
    fields = ("quantization_config", "compression_config")
    declarations = [section(holder, field) for holder in holders for field in fields if holder.get(field)]
    declarations = [part for each in declarations for part in _by_quantizer(each, config.get("expert_dtype"))]
    for name, settings in side_files.items():
        declarations = _with_side_file(declarations, {"quant_method": SIDE_FILES[name]} | settings)
    return [each | {"quant_method": _method(each)} for each in declarations]


def parse_quant_config(declarations: list[dict[str, Any]]) -> QuantConfig | None:
    """The format that these declare together. None means unquantized weights."""
    formats = [found for found in map(_parse, declarations) if found]
    if not formats:
        return None
    # A model that was quantized twice has two, such as ModelOpt's NVFP4 for the experts of an FP8 model.
    formats.reverse()
    flag_names = dict.fromkeys(name for each in formats for name in each.flag_names)
    schemes = dict.fromkeys(scheme for each in formats for scheme in each.schemes)
    return QuantConfig(formats[0].name, tuple(flag_names), tuple(schemes))


def _by_quantizer(declaration: dict[str, Any], expert_dtype: Any) -> list[dict[str, Any]]:
    """Untangles DeepSeek-V4's FP8 declaration. Its `expert_dtype` stands outside it, and ModelOpt's fields inside."""
    if _method(declaration) != "fp8":
        return [declaration]
    if expert_dtype is not None:
        declaration = {"expert_dtype": expert_dtype} | declaration
    if choice("FP8", declaration, "moe_quant_algo", (None, "NVFP4")) is None:
        return [declaration]
    fp8 = {field: value for field, value in declaration.items() if field != "ignore"}
    return [fp8, declaration | {"quant_method": "modelopt"}]


def _with_side_file(declarations: list[dict[str, Any]], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """ModelOpt's file is a declaration of its own. The others only complete config.json's, if that has one."""
    method = _method(settings)
    if method == "modelopt" or not declarations:
        return [*declarations, settings]
    return [_completed(each, settings) if _method(each) == method else each for each in declarations]


def _completed(declaration: dict[str, Any], side_file: dict[str, Any]) -> dict[str, Any]:
    """The tensors show whether any other field is wrong, but not which version of GPTQ's zeros they hold."""
    for field in ("checkpoint_format", "format"):
        if declaration.get(field) and side_file.get(field) not in (None, declaration[field]):
            raise StartupError(
                f"{field} is {declaration[field]!r} in config.json, but {side_file[field]!r} in the quantizer's file"
            )
    return side_file | {field: value for field, value in declaration.items() if value is not None}


def _method(settings: dict[str, Any]) -> str | None:
    if method := settings.get("quant_method"):
        return str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else None


def _parse(settings: dict[str, Any]) -> QuantConfig | None:
    """Parses one `quantization_config`."""
    method = settings["quant_method"]
    if method not in PARSERS:
        raise StartupError(
            f"weights quantized with quant_method {method!r} are not supported; it may be {', '.join(PARSERS)}"
        )
    return PARSERS[method](settings)


def _parse_fp8(settings: dict[str, Any]) -> QuantConfig:
    for option, known in FP8_OPTIONS.items():
        choice("FP8", settings, option, (None, *known))
    schemes = [FP8_BY_TENSOR, FP8_BY_ROW]
    if "weight_block_size" not in settings:
        schemes.append(FP8_BY_BLOCK)  # transformers' default
    elif settings["weight_block_size"] is not None:
        block = parse_block("weight_block_size", settings["weight_block_size"])
        schemes.insert(0, DeclaredScheme(StorageFormat.FP8, 8, block))
    # DeepSeek-V4's first configs have no `expert_dtype`, so with its kind of scales the tensors decide.
    expert_dtype = choice("FP8", settings, "expert_dtype", (None, *FP8_OPTIONS["expert_dtype"]))
    if expert_dtype == "fp4" or (expert_dtype is None and settings.get("scale_fmt") == "ue8m0"):
        schemes.append(MXFP4)
    return QuantConfig("FP8", ("fp8",), tuple(schemes))


def _parse_modelopt(declaration: dict[str, Any]) -> QuantConfig | None:
    settings = section(declaration, "quantization") or declaration
    for option in ("pre_quant_scale", "has_zero_point"):
        choice("ModelOpt", settings, option, (None, False))
    algorithm = choice("ModelOpt", settings, "quant_algo", (None, *MODELOPT_ALGORITHMS, "MIXED_PRECISION"))
    if algorithm is None:  # only the KV cache is quantized, or another config names the algorithm
        return None
    if algorithm != "MIXED_PRECISION":
        _, flag_name = MODELOPT_ALGORITHMS[algorithm]
        others = (FP8_BY_ROW, FP8_BY_BLOCK) if algorithm == "FP8" else ()  # this name does not say what shares a scale
        return QuantConfig(f"ModelOpt {algorithm}", (flag_name, "modelopt"), (_modelopt_scheme(settings), *others))

    layers = section(settings, "quantized_layers")
    if not layers:
        raise StartupError("ModelOpt's MIXED_PRECISION needs quantized_layers, which its config lacks")
    schemes = dict.fromkeys(_modelopt_scheme(as_object(name, layer)) for name, layer in layers.items())
    return QuantConfig(f"ModelOpt {algorithm}", ("modelopt_mixed", "modelopt"), tuple(schemes))


def _modelopt_scheme(settings: dict[str, Any]) -> DeclaredScheme:
    """The scheme of a whole model, or of one of its `quantized_layers`."""
    scheme, _ = MODELOPT_ALGORITHMS[choice("ModelOpt", settings, "quant_algo", tuple(MODELOPT_ALGORITHMS))]
    if scheme in (NVFP4, MXFP8):
        choice("ModelOpt", settings, "group_size", (None, scheme.block[1]))
    return scheme


def _parse_awq(settings: dict[str, Any]) -> QuantConfig:
    old_names = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)}
    settings = old_names | settings
    bits = choice("AWQ", settings, "bits", (4,))
    for field in ("version", "format", "checkpoint_format"):
        choice("AWQ", settings, field, (None, "gemm"))
    if "llm" in str(settings.get("backend")).lower():  # llm-awq packs in another order
        refuse("AWQ", "backend", settings["backend"])
    choice("AWQ", settings, "zero_point", (None, True, False))
    scheme = DeclaredScheme(StorageFormat.AWQ, bits, parse_group(settings["group_size"]), symmetric=False)
    return QuantConfig("AWQ", ("awq", "awq_marlin", "moe_wna16"), (scheme,))


def _parse_gptq(settings: dict[str, Any]) -> QuantConfig:
    choice("GPTQ", settings, "is_marlin_format", (None, False))
    choice("GPTQ", settings, "pack_dtype", (None, "int32"))
    for field in ("adapter", "rotation"):
        if value := settings.get(field) or section(settings, "meta").get(field):
            refuse("GPTQ", field, value)

    # GPTQModel's `dynamic` changes the settings of the modules that match a pattern, or with "-:" skips them.
    changes = [as_object(key, each) for key, each in section(settings, "dynamic").items() if not key.startswith("-:")]
    schemes = dict.fromkeys(_gptq_scheme(settings | each) for each in ({}, *changes))
    return QuantConfig("GPTQ", ("gptq", "gptq_marlin", "moe_wna16"), tuple(schemes))


def _gptq_scheme(settings: dict[str, Any]) -> DeclaredScheme:
    versions = {choice("GPTQ", settings, field, (None, "gptq", "gptq_v2")) for field in ("checkpoint_format", "format")}
    if {"gptq", "gptq_v2"} <= versions:
        raise StartupError("GPTQ's checkpoint_format and format disagree, so the meaning of its zeros is unknown")
    bits = choice("GPTQ", settings, "bits", (4, 8))
    block = parse_group(settings.get("group_size", 128))
    desc_act = choice("GPTQ", settings, "desc_act", (False, True), default=False)
    if desc_act and block != BY_ROW and settings.get("static_groups") is not True:
        refuse("GPTQ", "desc_act", desc_act, "their groups are scattered over each row")
    symmetric = choice("GPTQ", settings, "sym", (False, True), default=False)  # reading the zeros is always right
    return DeclaredScheme(
        StorageFormat.GPTQ_V2 if "gptq_v2" in versions else StorageFormat.GPTQ, bits, block, symmetric
    )


PARSERS: dict[str, Callable[[dict[str, Any]], QuantConfig | None]] = {
    "fp8": _parse_fp8,
    "fbgemm_fp8": lambda _: QuantConfig("FBGEMM FP8", ("fbgemm_fp8", "fp8", "w8a8_fp8"), (FP8_BY_ROW,)),
    "mxfp4": lambda _: QuantConfig("MXFP4", ("mxfp4",), (MXFP4,)),
    "modelopt": _parse_modelopt,
    "compressed-tensors": parse_compressed_tensors,
    "awq": _parse_awq,
    "gptq": _parse_gptq,
}
"""The parser of each `quant_method`."""
