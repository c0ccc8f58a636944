"""Quantizes a 16-bit weight as it loads, for `--quantization int8`, `int4` and `fp8`."""

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType

GROUP_SIZE = 32
SCHEMES = {
    "int8": QuantScheme(ValueType.INT8, GROUP_SIZE),
    "int4": QuantScheme(ValueType.INT4, GROUP_SIZE),
    "fp8": QuantScheme(ValueType.FP8_E4M3),
}


def online_scheme(method: str, is_embedding: bool = False) -> QuantScheme:
    """The scheme that `quantize` gives a weight. An embedding or LM head keeps 8 bits under int4."""
    return SCHEMES["int8" if is_embedding and method == "int4" else method]


def bytes_per_weight(method: str, is_embedding: bool = False) -> float:
    """The bytes of one number, with its share of its group's scale. Row scales, of 4 bytes a row, are left out."""
    value_type, group_size = online_scheme(method, is_embedding)
    return 1 / value_type.per_byte + (2 / group_size if group_size else 0)


def quantize(weight: Tensor, method: str, *, is_embedding: bool = False) -> QuantizedWeight:
    """The matrix (out_features, in_features) in `online_scheme(method, is_embedding)`."""
    scheme, width = online_scheme(method, is_embedding), weight.shape[1]
    if scheme.group_size is None:
        scales = weight.float().abs().amax(1).clamp(min=1e-30) / 448
        values = (weight.float() / scales[:, None]).to(torch.float8_e4m3fn)
        return QuantizedWeight(scheme, width, values.view(torch.uint8), row_scales=scales)
    groups = functional.pad(weight.float(), (0, -width % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    limit = 127 if scheme.value_type is ValueType.INT8 else 7
    scales = (groups.abs().amax(2) / limit).clamp(min=2**-24).half()
    values = (groups / scales[..., None]).round().clamp(-limit, limit).to(torch.int8).flatten(1)
    if scheme.value_type is ValueType.INT8:
        return QuantizedWeight(scheme, width, values[:, :width].view(torch.uint8), scales)
    nibbles = (values[:, : width + width % 2] + 8).view(torch.uint8)
    return QuantizedWeight(scheme, width, nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales)
