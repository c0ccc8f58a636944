"""What a model's configs declare about its quantized weights. Nothing here needs torch."""

import json
from enum import StrEnum
from typing import Any, NamedTuple, NoReturn

from pdserve.errors import StartupError

Block = tuple[int | None, int | None]
"""How many rows and columns share a scale. None means all of them."""

BY_TENSOR: Block = (None, None)
BY_ROW: Block = (1, None)
NVFP4_BLOCK: Block = (1, 16)
MX_BLOCK: Block = (1, 32)


class StorageFormat(StrEnum):
    """How a weight's values lie in the files."""

    FP8 = "FP8"
    FP4 = "FP4"  # two in a byte
    INT8 = "INT8"
    PACKED_INT = "pack-quantized"  # compressed-tensors' integers, in 32-bit words
    AWQ = "AWQ"
    GPTQ = "GPTQ"  # stores each zero less 1
    GPTQ_V2 = "GPTQ v2"


class DeclaredScheme(NamedTuple):
    """One way in which a checkpoint's weights may be quantized."""

    storage: StorageFormat
    bits: int
    block: Block
    symmetric: bool = True


class QuantConfig(NamedTuple):
    """A checkpoint's quantized format.

    Each weight's tensors show whether it is quantized, and by which of the `schemes`.
    """

    name: str
    flag_names: tuple[str, ...]  # the values of SGLang's --quantization that agree with it
    schemes: tuple[DeclaredScheme, ...]  # the main one first


def refuse(format_name: str, field: str, value: Any, advice: str = "") -> NoReturn:
    """Refuses a variant of a format by the field that declares it."""
    shown = repr(value) if isinstance(value, str) else json.dumps(value)[:80]
    raise StartupError(f"{format_name} weights with {field} {shown} are not supported{advice and '; '}{advice}")


def choice(format_name: str, settings: dict[str, Any], field: str, known: tuple[Any, ...], default: Any = None) -> Any:
    """A field's value, which must be one of those `known`. Null means the default, and case is ignored."""
    value = settings.get(field)
    if value is None:
        value = default
    for each in known:
        if type(each) is type(value) and str(each).lower() == str(value).lower():
            return each
    listed = ", ".join(each if isinstance(each, str) else json.dumps(each) for each in known if each is not None)
    refuse(format_name, field, value, listed and f"it may be {listed}")


def section(settings: dict[str, Any], field: str) -> dict[str, Any]:
    """A field that holds an object, which is empty if the field is absent."""
    return as_object(field, settings.get(field) or {})


def as_object(field: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StartupError(f"{field} must be a JSON object, not {value!r}")
    return value


def parse_block(field: str, value: Any) -> Block:
    match value:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise StartupError(f"{field} must be two positive integers, not {value!r}")


def parse_group(value: Any) -> Block:
    """The block that a `group_size` means."""
    if type(value) is not int or (value < 1 and value != -1):
        raise StartupError(f"group_size must be a positive integer, or -1 for whole rows, not {value!r}")
    return BY_ROW if value == -1 else (1, value)
