"""The scales that a checkpoint's keys and values were calibrated with, for an FP8 KV cache."""

import json
from typing import Any

from pdserve.errors import StartupError
from pdserve.models.quantization.schemes import section
from pdserve.models.quantization.stored_tensor import FLOAT_TYPES, StoredTensor

SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale", "attn.kv_scale")
"""Where exporters put them in an attention module, with "k" or "v" in the braces."""


def read_kv_scales(
    tensors: dict[str, StoredTensor], declarations: list[dict[str, Any]], attention: str
) -> tuple[float, float] | None:
    """What multiplies the cached keys, and the cached values, of the module named `attention`.

    `declarations` come from `quant_settings`. Scales that an FP8 cache cannot use are refused.
    """
    key, value = (_find(tensors, attention, kind) for kind in "kv")
    if key and value:
        for declaration in declarations:
            _check_calibration(section(declaration, "quantization") or declaration)
        return _read(key), _read(value)
    if found := key or value:
        raise StartupError(f"the checkpoint has {found.key}, but no {'v' if key else 'k'}_scale beside it")
    return None


def _check_calibration(settings: dict[str, Any]) -> None:
    """Refuses scales that were calibrated for anything but symmetric FP8."""
    for field in ("kv_cache_quant_algo", "kv_cache_scheme"):
        match settings.get(field):
            case None | "FP8" | "fp8" | "none":
                pass
            case {"type": "float", **others} if others.get("num_bits", 8) == 8 and others.get("symmetric", True):
                pass
            case other:
                raise StartupError(f"the KV scales were calibrated for the {field} {json.dumps(other)}")


def _find(tensors: dict[str, StoredTensor], attention: str, kind: str) -> StoredTensor | None:
    names = (f"{attention}.{name.format(kind)}" for name in SCALE_NAMES)
    return next((tensors[name] for name in names if name in tensors), None)


def _read(tensor: StoredTensor) -> float:
    """The scale. Of one for each head it is the largest, whose range holds every head's numbers."""
    scales = tensor.read().float()
    if tensor.dtype not in FLOAT_TYPES or not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise StartupError(f"the checkpoint is damaged: {tensor.key} must be a positive, finite number")
    return float(scales.max())
