"""Random quantized weights of every kind that a checkpoint can give."""

import math

import torch

from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType

# The type of value, the group size, the type of the group scales, and whether there are zeros and row scales.
KINDS = {
    "int8": (ValueType.INT8, 32, torch.float16, False, False),
    "int8 by row": (ValueType.INT8, None, None, False, True),
    "int8 with zeros": (ValueType.INT8, 64, torch.float16, True, False),
    "int4": (ValueType.INT4, 32, torch.bfloat16, False, False),
    "int4 with zeros": (ValueType.INT4, 128, torch.float16, True, False),
    "int4 in groups of 48": (ValueType.INT4, 48, torch.float32, True, False),
    "fp8 by row": (ValueType.FP8_E4M3, None, None, False, True),
    "fp8 by block": (ValueType.FP8_E4M3, 128, torch.float32, False, False),
    "mxfp8": (ValueType.FP8_E4M3, 32, torch.float8_e8m0fnu, False, False),
    "e5m2": (ValueType.FP8_E5M2, None, None, False, True),
    "mxfp4": (ValueType.FP4_E2M1, 32, torch.float8_e8m0fnu, False, False),
    "nvfp4": (ValueType.FP4_E2M1, 16, torch.float8_e4m3fn, False, True),
}


def random_quantized(kind, rows, columns, seed=0):
    """Every finite value occurs, and a product with unit inputs has a size of about 1."""
    value_type, group_size, scale_dtype, has_zeros, has_row_scales = KINDS[kind]
    generator = torch.Generator().manual_seed(seed)
    shape = (rows, math.ceil(columns / value_type.per_byte))
    values = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    if value_type in (ValueType.FP8_E4M3, ValueType.FP8_E5M2):
        dtype = torch.float8_e4m3fn if value_type is ValueType.FP8_E4M3 else torch.float8_e5m2
        values = values.where(values.view(dtype).float().isfinite(), 0)

    size = 3 / (value_type.largest * math.sqrt(columns))
    group_scales = zeros = row_scales = None
    if has_row_scales:
        row_scales = (torch.rand(rows, generator=generator) + 0.5) * size
    if group_size:
        shape = (rows, math.ceil(columns / group_size))
        group_scales = ((torch.rand(shape, generator=generator) + 0.5) * (1 if has_row_scales else size)).to(
            scale_dtype
        )
    if has_zeros:
        low, high = (0, 17) if value_type is ValueType.INT4 else (-128, 128)
        zeros = torch.randint(low, high, shape, dtype=torch.int8, generator=generator)
    return QuantizedWeight(QuantScheme(value_type, group_size), columns, values, group_scales, zeros, row_scales)
