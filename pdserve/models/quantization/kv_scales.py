"""The scales that a checkpoint's keys and values were calibrated with, for an FP8 KV cache."""

from pdserve.errors import StartupError
from pdserve.models.quantization.stored_tensor import FLOAT_TYPES, StoredTensor

SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale", "attn.kv_scale")
"""Where exporters put them in an attention module, with "k" or "v" in the braces."""


def read_kv_scales(tensors: dict[str, StoredTensor], attention: str) -> tuple[float, float] | None:
    """What multiplies the cached keys, and the cached values, of the module named `attention`."""
    key, value = (_find(tensors, attention, kind) for kind in "kv")
    if key and value:
        return _read(key), _read(value)
    if found := key or value:
        raise StartupError(f"the checkpoint has {found.key}, but no {'v' if key else 'k'}_scale beside it")
    return None


def _find(tensors: dict[str, StoredTensor], attention: str, kind: str) -> StoredTensor | None:
    names = (f"{attention}.{name.format(kind)}" for name in SCALE_NAMES)
    return next((tensors[name] for name in names if name in tensors), None)


def _read(tensor: StoredTensor) -> float:
    """The scale. Of one for each head it is the largest, whose range holds every head's numbers."""
    scales = tensor.read().float()
    if tensor.dtype not in FLOAT_TYPES or not scales.numel() or not (scales.isfinite() & (scales > 0)).all():
        raise StartupError(f"the checkpoint is damaged: {tensor.key} must be a positive, finite number")
    return float(scales.max())
