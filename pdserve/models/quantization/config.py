"""Reads which quantized format a model's configs declare, and refuses those that are not supported."""

from typing import Any, NamedTuple

from pdserve.errors import StartupError

SUPPORTED = "FP8, ModelOpt FP8 and MXFP4 are"
MODELOPT_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")  # None quantizes only the KV cache
DEFAULT_BLOCK = (128, 128)
FP8_OPTIONS = {
    "activation_scheme": ("dynamic", "static"),
    "expert_dtype": ("fp8",),
    "fmt": ("e4m3", "e5m2"),
    "scale_fmt": ("float", "ue8m0"),
}


class QuantConfig(NamedTuple):
    """A checkpoint's quantized format.

    Which modules are quantized is read from the tensors, so the configs' lists of exceptions are not needed.
    """

    name: str  # FP8 or MXFP4
    block: tuple[int, ...] | None = None  # the rows and columns that share an FP8 scale


def parse_quant_config(config: dict[str, Any], modelopt: dict[str, Any] | None) -> QuantConfig | None:
    """The format that config.json or ModelOpt's hf_quant_config.json declares, or None for unquantized weights."""
    holders = (config, config.get("text_config") or {})
    given = [holder.get(field) for holder in holders for field in ("quantization_config", "compression_config")]
    if modelopt is not None:
        given.append({"quant_method": "modelopt", **modelopt})
    formats = [_parse(settings) for settings in given if settings]
    return next(filter(None, formats), None)


def _parse(settings: Any) -> QuantConfig | None:
    """Parses one `quantization_config`."""
    if not isinstance(settings, dict):
        raise StartupError(f"quantization_config must be a JSON object, not {settings!r}")
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if method == "mxfp4":
        return QuantConfig("MXFP4")
    if method == "modelopt":
        nested = settings.get("quantization")
        algorithm = (nested if isinstance(nested, dict) else settings).get("quant_algo")
        if algorithm not in MODELOPT_ALGORITHMS:
            raise StartupError(f"weights quantized with ModelOpt's {algorithm!r} are not supported; {SUPPORTED}")
        return QuantConfig("FP8", DEFAULT_BLOCK) if algorithm else None
    if method != "fp8":
        raise StartupError(f"weights quantized with quant_method {method!r} are not supported; {SUPPORTED}")
    for option, known in FP8_OPTIONS.items():
        if settings.get(option) not in (None, *known):
            raise StartupError(f"FP8 weights with {option} {settings[option]!r} are not supported")
    match settings.get("weight_block_size", DEFAULT_BLOCK):
        case None:
            return QuantConfig("FP8")
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return QuantConfig("FP8", (rows, columns))
        case other:
            raise StartupError(f"weight_block_size must be two positive integers, not {other!r}")
