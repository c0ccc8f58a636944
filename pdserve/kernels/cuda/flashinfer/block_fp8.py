"""Block FP8 on Blackwell, where cuBLAS has no such matmul."""

import torch
from flashinfer.gemm import gemm_fp8_nt_groupwise
from torch import Tensor

from pdserve.kernels.cuda.quantized.block_fp8 import BLOCK, BlockFp8Matmul
from pdserve.kernels.cuda.quantized.rounding import MatmulInputs
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.weights import PackedWeight


class FlashInferBlockFp8(BlockFp8Matmul):
    """FlashInfer's CUTLASS kernel. It reads all its tensors as contiguous, and checks neither strides nor scales."""

    @staticmethod
    def runs_on(target: GpuTarget) -> bool:
        return target.capability in (100, 103)

    def _lay_out(self, scales: Tensor) -> Tensor:
        return scales.T.contiguous()

    def _takes(self, packed: PackedWeight, out_dtype: torch.dtype) -> bool:
        """It has no float32 result, so it does not serve the residual stream."""
        return packed.block_scales is not None and out_dtype is torch.bfloat16

    def _multiply(self, inputs: MatmulInputs, packed: PackedWeight, out_dtype: torch.dtype) -> Tensor:
        assert inputs.scales is not None
        product: Tensor = gemm_fp8_nt_groupwise(
            inputs.values,
            packed.weight.view(torch.float8_e4m3fn),
            inputs.scales.T,
            packed.block_scales,
            scale_major_mode="MN",  # both have a row of scales for each group of columns
            scale_granularity_mnk=(1, BLOCK, BLOCK),
            out_dtype=out_dtype,
            backend="cutlass",
        )
        return product
