"""The Triton kernel set, which needs nothing but torch.

Activations have the weights' type, so that tensor cores can take them. The residual stream and the logits are float32.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import upload
from pdserve.kernels.cuda import elementwise, linear
from pdserve.kernels.cuda.attention import kv_write
from pdserve.kernels.cuda.attention.paged import MAX_SHORT_QUERY, paged_attention
from pdserve.kernels.cuda.compressed.ops import TritonCompressed
from pdserve.kernels.cuda.hyper import TritonHyper
from pdserve.kernels.cuda.mla.ops import TritonMLA
from pdserve.kernels.cuda.moe.ops import TritonMoE
from pdserve.kernels.cuda.quantized.block_fp8 import BlockFp8Matmul, CublasBlockFp8
from pdserve.kernels.cuda.quantized.embedding import quantized_look_up
from pdserve.kernels.cuda.quantized.matmul import quantized_linear
from pdserve.kernels.cuda.quantized.rounding import choose_rounding
from pdserve.kernels.cuda.quantized.scaled_mm import scaled_mm, suits_scaled_mm
from pdserve.kernels.cuda.sampling import sample_tokens
from pdserve.kernels.cuda.ssm.ops import TritonSSM
from pdserve.kernels.cuda.target import GpuTarget, operand_type
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, QueryScale, apply_token_bitmask
from pdserve.kernels.quantized import Weight
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Activation, InputRounding, Norm, PackedWeight


class TritonKernels(Kernels):
    """The kernel set for NVIDIA GPUs: Triton, but for the large unquantized and FP8 matmuls, which torch has."""

    name = "triton"
    supports_cuda_graphs = True
    mla: TritonMLA
    ssm: TritonSSM
    compressed: TritonCompressed

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self.target = target
        self.dtype = dtype
        self.device = target.device
        self.rounds_inputs = dtype is torch.bfloat16
        self.moe = TritonMoE(target, dtype)
        self.mla = TritonMLA(target, dtype)
        self.ssm = TritonSSM(target, dtype)
        self.compressed = TritonCompressed(target, dtype)
        self.hyper = TritonHyper(target)
        self._block_fp8: BlockFp8Matmul | None = CublasBlockFp8(target) if CublasBlockFp8.runs_on(target) else None
        self._has_short_queries = False  # in the coming step: some sequences have several new tokens, and none has many

    def plan(self, batch: ForwardBatch, max_seq_len: int, graph: bool, *, is_drafter: bool = False) -> None:
        self.mla.max_seq_len = max_seq_len
        self.compressed.max_seq_len = max_seq_len
        self.ssm.may_have_prompts = not graph
        query_lens = np.diff(batch.query_start_loc.numpy())
        self._has_short_queries = len(batch.input_ids) > len(query_lens) and (
            graph or int(query_lens.max()) <= MAX_SHORT_QUERY
        )

    def pack(
        self, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        packed = ReferenceKernels(device=self.device).pack(weight, dtype, bias, activation)
        if packed.scheme is None:
            return packed
        packed = replace(packed, input_rounding=choose_rounding(self.target, packed.scheme, dtype))
        return packed if self._block_fp8 is None else self._block_fp8.prepare(packed)

    def as_lm_head(self, packed: PackedWeight) -> PackedWeight:
        """Its inputs keep 16 bits. Their error would go straight into the logits, and few rows leave little to gain."""
        if packed.input_rounding.dtype.itemsize == 1:
            packed = replace(packed, input_rounding=InputRounding(self.dtype))
        return super().as_lm_head(packed)

    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        if packed.scheme is not None:
            return self._quantized_linear(x, packed, residual)
        weight = packed.weight
        dtype = torch.float32 if packed.float32_output or residual is not None else weight.dtype
        if len(x) == 1:
            return linear.gemv(self.target, x, packed, residual, dtype)
        x = x.to(weight.dtype)
        if not _has_epilogue(packed):
            return linear.gemm(x, weight, dtype, None if residual is None else residual.float())
        sums = linear.gemm(x, weight, dtype if packed.scale is None else torch.float32)  # unscaled, they may be huge
        return self._epilogue(sums, packed, residual, dtype)

    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first_id: int = 0, scale: float = 1.0
    ) -> Tensor:
        if packed.scheme is not None:
            return quantized_look_up(self.target, ids, packed, residual, first_id, scale)
        return elementwise.look_up(self.target, ids, packed.weight, residual, first_id, scale)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        dtype = self.dtype if residual is None else torch.float32
        return elementwise.normalize(self.target, x, norm, residual, dtype, scale)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return elementwise.multiply(self.target, x, y, self.dtype)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return elementwise.look_up(self.target, rows, x, None, 0, 1.0)

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        return elementwise.rope_cos_sin(self.target, positions, inv_freq, scale)

    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
        return kv_write.qk_mean_squares(self.target, qkv, q_width, k_width, scale)

    def write_kv(
        self,
        qkv: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        value_norm: Norm | None = None,
        query_scale: QueryScale | None = None,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        return kv_write.write_kv(
            self.target, qkv, kv_cache, batch, cos_sin, qk_norms, value_norm, query_scale, mean_squares
        )

    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
        chunked: bool = False,
    ) -> Tensor:
        q = q.to(operand_type(kv_cache))
        return paged_attention(
            self.target,
            q,
            kv_cache,
            batch,
            scale,
            window,
            sinks,
            softcap,
            gate,
            chunked,
            self.dtype,
            self._has_short_queries,
        )

    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> Tensor:
        return sample_tokens(apply_token_bitmask(logits, bitmasks), upload(params, self.device))

    def _quantized_linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None) -> Tensor:
        is_exact = packed.input_rounding.dtype is torch.float32
        dtype = torch.float32 if is_exact or packed.float32_output or residual is not None else self.dtype
        if suits_scaled_mm(self.target, len(x), packed, dtype):
            product = scaled_mm(self.target, x, packed)
            packed = replace(packed, scale=None)  # which the product includes
        elif self._block_fp8 is not None and self._block_fp8.suits(len(x), packed, dtype):
            product = self._block_fp8.multiply(x, packed, dtype)
        else:
            return quantized_linear(self.target, x, packed, residual, dtype)
        if residual is None and not _has_epilogue(packed):
            return product
        return self._epilogue(product, packed, residual, dtype)

    def _epilogue(
        self, product: Tensor, packed: PackedWeight, residual: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        """Applies a linear layer's scale, bias, activation and residual to the result of its matmul."""
        return linear.epilogue(self.target, product, packed, residual, out_dtype)


def _has_epilogue(packed: PackedWeight) -> bool:
    return packed.scale is not None or packed.bias is not None or packed.activation != Activation.NONE
