"""torch's matmul for FP8 with row scales. For long prefills it has kernels that are built around TMA, unlike ours."""

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.cuda.quantized.matmul import MAX_MEDIUM_ROWS
from pdserve.kernels.cuda.quantized.rounding import round_for_matmul
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.weights import InputRounding, PackedWeight

CAPABILITIES = (90, 100)
SIZE_MULTIPLE = 16  # of both sides of the weight


def suits_scaled_mm(target: GpuTarget, rows: int, packed: PackedWeight, out_dtype: torch.dtype) -> bool:
    """Its result is bfloat16, so it does not serve the residual stream or the logits, which must not be rounded."""
    is_fp8_by_row = packed.input_rounding == InputRounding(torch.float8_e4m3fn) and packed.scale is not None
    is_aligned = all(size % SIZE_MULTIPLE == 0 for size in packed.weight.shape)
    is_faster = target.capability in CAPABILITIES and rows > MAX_MEDIUM_ROWS
    return is_fp8_by_row and is_aligned and is_faster and out_dtype is torch.bfloat16


def scaled_mm(target: GpuTarget, x: Tensor, packed: PackedWeight) -> Tensor:
    """x @ weight.T * scale, in bfloat16."""
    values, scales = round_for_matmul(target, x, packed)
    assert scales is not None and packed.scale is not None
    return functional.scaled_mm(
        values,
        packed.weight.view(torch.float8_e4m3fn).T,
        scale_a=scales,
        scale_recipe_a=functional.ScalingType.RowWise,
        scale_b=packed.scale[None, :],
        scale_recipe_b=functional.ScalingType.RowWise,
        output_dtype=torch.bfloat16,
        use_fast_accum=False,
    )
