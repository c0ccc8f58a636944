"""Block FP8 in a library's matmul, for long prefills. Hopper's is here, and Blackwell's in `flashinfer/block_fp8.py`.

The weight's values are used as they are. Its scales are kept a second time, one for each block, which adds 0.03%.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.cuda.quantized.matmul import MAX_MEDIUM_ROWS
from pdserve.kernels.cuda.quantized.rounding import MatmulInputs, round_for_matmul
from pdserve.kernels.cuda.quantized.scaled_mm import SIZE_MULTIPLE
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.weights import InputRounding, PackedWeight

BLOCK = 128
MIN_FLOAT32_DEPTH = 4096  # below it, a float32 result's trip through memory to the epilogue outweighs the faster matmul


class BlockFp8Matmul(ABC):
    """A library's matmul of FP8 inputs and weights that both have a scale for each 128 columns."""

    def __init__(self, target: GpuTarget) -> None:
        self._target = target

    def prepare(self, packed: PackedWeight) -> PackedWeight:
        """The weight with its `block_scales`, if it is made of whole blocks."""
        scales = _scales_by_block(packed)
        return packed if scales is None else replace(packed, block_scales=self._lay_out(scales))

    def suits(self, rows: int, packed: PackedWeight, out_dtype: torch.dtype) -> bool:
        return rows > MAX_MEDIUM_ROWS and _has_groups_of_a_block(packed) and self._takes(packed, out_dtype)

    def multiply(self, x: Tensor, packed: PackedWeight, out_dtype: torch.dtype) -> Tensor:
        """x @ weight.T, before the weight's row scales."""
        inputs = round_for_matmul(self._target, x, packed, column_major_scales=True)
        return self._multiply(inputs, packed, out_dtype)[: len(x)]

    @abstractmethod
    def _lay_out(self, scales: Tensor) -> Tensor:
        """Scales of shape (blocks of rows, blocks of columns), as the library takes them."""

    @abstractmethod
    def _takes(self, packed: PackedWeight, out_dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def _multiply(self, inputs: MatmulInputs, packed: PackedWeight, out_dtype: torch.dtype) -> Tensor: ...


class CublasBlockFp8(BlockFp8Matmul):
    """cuBLAS, through torch's `scaled_mm`.

    It also takes a scale for each row of the weight. That serves one that is fused or cut inside a block.
    """

    @staticmethod
    def runs_on(target: GpuTarget) -> bool:
        return target.capability == 90 and target.cuda_version >= (12, 9)

    def _lay_out(self, scales: Tensor) -> Tensor:
        padding = -scales.shape[1] % 4  # each row of scales starts on a multiple of 16 bytes
        return functional.pad(scales, (0, padding))

    def _takes(self, packed: PackedWeight, out_dtype: torch.dtype) -> bool:
        is_deep = packed.in_features >= MIN_FLOAT32_DEPTH
        suits_result = out_dtype is torch.bfloat16 or (out_dtype is torch.float32 and is_deep)
        return suits_result and len(packed.weight) % SIZE_MULTIPLE == 0

    def _multiply(self, inputs: MatmulInputs, packed: PackedWeight, out_dtype: torch.dtype) -> Tensor:
        assert inputs.scales is not None and packed.group_scales is not None
        if packed.block_scales is not None:
            recipe = functional.ScalingType.BlockWise128x128
            scales = packed.block_scales.T
        else:
            recipe = functional.ScalingType.BlockWise1x128
            scales = packed.group_scales.float().T.contiguous().T
        return functional.scaled_mm(
            inputs.values,
            packed.weight.view(torch.float8_e4m3fn).T,
            scale_a=inputs.scales,
            scale_recipe_a=functional.ScalingType.BlockWise1x128,
            scale_b=scales,
            scale_recipe_b=recipe,
            output_dtype=out_dtype,
            use_fast_accum=False,
        )


def _has_groups_of_a_block(packed: PackedWeight) -> bool:
    """Whether the weight is multiplied in FP8, in two or more whole groups of 128 columns."""
    is_fp8 = packed.input_rounding == InputRounding(torch.float8_e4m3fn, BLOCK)
    is_whole = packed.in_features % BLOCK == 0 and packed.in_features > BLOCK
    return is_fp8 and is_whole and packed.scheme is not None and packed.scheme.group_size == BLOCK


def _scales_by_block(packed: PackedWeight) -> Tensor | None:
    """One float32 for each block. None unless each 128 rows have the same scales, as in the checkpoint."""
    if packed.group_scales is None or not _has_groups_of_a_block(packed) or len(packed.weight) % BLOCK:
        return None
    scales = packed.group_scales.float().unflatten(0, (-1, BLOCK))
    is_shared = scales.is_meta or bool((scales == scales[:, :1]).all())
    return scales[:, 0].clone(memory_format=torch.contiguous_format) if is_shared else None
