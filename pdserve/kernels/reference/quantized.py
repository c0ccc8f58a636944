"""Quantized weights in the reference kernels, which keep a `QuantizedWeight`'s own layout."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.quantized import QuantizedWeight
from pdserve.kernels.weights import Activation, InputRounding, PackedWeight


def pack_quantized(
    weight: QuantizedWeight, bias: Tensor | None, activation: Activation, device: torch.device
) -> PackedWeight:
    """Contiguous copies of the weight's tensors on `device`, to be multiplied in float32."""
    copies = {
        name: tensor.to(device, memory_format=torch.contiguous_format, copy=True)
        for name, tensor in weight.tensors.items()
    }
    return PackedWeight(
        copies["values"],
        bias,
        weight.in_features,
        len(weight) // 2 if activation.gated else len(weight),
        activation,
        scale=copies.get("row_scales"),
        scheme=weight.scheme,
        group_scales=copies.get("group_scales"),
        zeros=copies.get("zeros"),
    )


def unpack_quantized(packed: PackedWeight) -> QuantizedWeight:
    """The inverse of `pack_quantized`, without a copy."""
    assert packed.scheme is not None
    return QuantizedWeight(
        packed.scheme, packed.in_features, packed.weight, packed.group_scales, packed.zeros, packed.scale
    )


def dequantized_pieces(packed: PackedWeight, rows_at_once: int) -> Iterator[Tensor]:
    """The weight as its matmul sees it, some rows at a time: in float32, and before its row scales."""
    weight = replace(unpack_quantized(packed), row_scales=None)
    dtype = packed.input_rounding.dtype
    for start in range(0, len(weight), rows_at_once):
        piece = weight[start : start + rows_at_once].dequantize()
        yield piece.to(dtype).float() if dtype.itemsize == 2 else piece


def round_inputs(x: Tensor, rounding: InputRounding) -> Tensor:
    """The float32 numbers that a matmul with this rounding takes `x` for."""
    if rounding.dtype.itemsize > 1:
        return x.to(rounding.dtype).float()
    width = x.shape[1]
    group_size = rounding.group_size or width
    groups: Tensor = functional.pad(x.float(), (0, -width % group_size)).unflatten(1, (-1, group_size))
    limit = 127.0 if rounding.dtype is torch.int8 else torch.finfo(rounding.dtype).max
    scales = groups.abs().amax(2, keepdim=True).clamp(min=limit * torch.finfo(torch.float32).tiny) / limit
    scaled = groups * scales.reciprocal()
    rounded = scaled.round() if rounding.dtype is torch.int8 else scaled.clamp(-limit, limit).to(rounding.dtype).float()
    return (rounded * scales).flatten(1)[:, :width]
