"""Reads the `quantization_config` of compressed-tensors, which llm-compressor writes."""

from typing import Any

from pdserve.errors import StartupError
from pdserve.models.quantization.schemes import (
    BY_ROW,
    BY_TENSOR,
    MX_BLOCK,
    NVFP4_BLOCK,
    Block,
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

NAME = "compressed-tensors"
FORMATS = {
    "float-quantized": {("float", 8): StorageFormat.FP8},
    "int-quantized": {("int", 8): StorageFormat.INT8},
    "naive-quantized": {("float", 8): StorageFormat.FP8, ("int", 8): StorageFormat.INT8},
    "pack-quantized": {("int", 4): StorageFormat.PACKED_INT, ("int", 8): StorageFormat.PACKED_INT},
    "nvfp4-pack-quantized": {("float", 4): StorageFormat.FP4},
    "mxfp4-pack-quantized": {("float", 4): StorageFormat.FP4},
    "mxfp8-quantized": {("float", 8): StorageFormat.FP8},
}
"""Each `format`, with the storage format of each `type` and `num_bits` that is supported in it."""
FIXED_BLOCKS = {"nvfp4-pack-quantized": NVFP4_BLOCK, "mxfp4-pack-quantized": MX_BLOCK, "mxfp8-quantized": MX_BLOCK}
FLAG_NAMES = {
    StorageFormat.FP8: "w8a8_fp8",
    StorageFormat.INT8: "w8a8_int8",
}  # SGLang's other readers of these checkpoints


def parse_compressed_tensors(settings: dict[str, Any]) -> QuantConfig | None:
    """The schemes of its `config_groups`. None means that no weight is quantized."""
    if not any(settings.get(field) for field in ("config_groups", "kv_cache_scheme", "sparsity_config")):
        raise StartupError(f"config.json has the quant_method {NAME!r}, but no config_groups")
    sparsity = section(settings, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":  # dense weights just hold their zeros
        refuse(NAME, "the sparsity format", sparsity["format"])
    for field in ("transform_config", "moe_sparsity_config"):
        if settings.get(field):
            refuse(NAME, field, settings[field])

    groups = [as_object(name, group) for name, group in section(settings, "config_groups").items()]
    schemes = dict.fromkeys(_scheme(group, settings.get("format")) for group in groups if group.get("weights"))
    if not schemes:
        return None
    other_names = {FLAG_NAMES.get(scheme.storage) for scheme in schemes}
    flag_names = [NAME, *filter(None, other_names)] if len(other_names) == 1 else [NAME]
    return QuantConfig(NAME, tuple(flag_names), tuple(schemes))


def _scheme(group: dict[str, Any], model_format: Any) -> DeclaredScheme:
    stored_format = choice(NAME, group, "format", tuple(FORMATS), default=model_format)
    weights = section(group, "weights")
    number_type = choice(NAME, weights, "type", ("int", "float"), default="int")
    bits = choice(NAME, weights, "num_bits", (4, 8))
    storage = FORMATS[stored_format].get((number_type, bits))
    if storage is None:
        refuse(NAME, f"{number_type}{bits} values in the format", stored_format)
    choice(NAME, weights, "actorder", (None, False, "weight", "static"))  # the others scatter groups over a row
    choice(NAME, weights, "dynamic", (None, False))
    symmetric = choice(NAME, weights, "symmetric", (True, False) if number_type == "int" else (True,), default=True)
    block = _block(weights)
    if block != FIXED_BLOCKS.get(stored_format, block):
        refuse(f"{NAME} {stored_format}", "group_size", weights.get("group_size"))
    return DeclaredScheme(storage, bits, block, symmetric)


def _block(weights: dict[str, Any]) -> Block:
    implied = "tensor" if weights.get("group_size") is None else "group"
    match choice(NAME, weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"), default=implied):
        case "tensor":
            return BY_TENSOR
        case "channel":
            return BY_ROW
        case "block":
            return parse_block("block_structure", weights.get("block_structure"))
        case _:
            return parse_group(weights.get("group_size"))
