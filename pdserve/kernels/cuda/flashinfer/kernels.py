"""The Triton kernel set, with FlashInfer's and sgl-kernel's kernels wherever they have one."""

import os
import shutil
import sysconfig

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.kernels.cuda.flashinfer.activations import FusedActivations
from pdserve.kernels.cuda.flashinfer.attention import PagedShape, PagedWrappers
from pdserve.kernels.cuda.flashinfer.block_fp8 import FlashInferBlockFp8
from pdserve.kernels.cuda.flashinfer.mla import FlashInferMLA
from pdserve.kernels.cuda.flashinfer.planning import WrapperPlanner
from pdserve.kernels.cuda.flashinfer.sampling import apply_top_k_top_p
from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import apply_token_bitmask
from pdserve.kernels.weights import PackedWeight

FUSED_ROWS = 256  # below it, our kernel's early start is worth more


class FlashInferKernels(TritonKernels):
    """Where FlashInfer has no kernel for a shape or a type, the Triton kernel runs, and the log says so once."""

    name = "flashinfer"

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        super().__init__(target, dtype)
        self._planner = WrapperPlanner(target)
        self._fused = FusedActivations(target, dtype)
        self.mla = FlashInferMLA(target, dtype, self._planner)
        if FlashInferBlockFp8.runs_on(target):
            self._block_fp8 = FlashInferBlockFp8(target)
        self._build_filters()

    def plan(self, batch: ForwardBatch, max_seq_len: int, graph: bool, *, is_drafter: bool = False) -> None:
        super().plan(batch, max_seq_len, graph)
        self._planner.begin(batch, graph, is_drafter)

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
        _, kv_heads, _, page_size, dim = kv_cache.shape
        shape = PagedShape(q.shape[1] // dim, kv_heads, page_size, dim, kv_cache.dtype, scale, window, softcap, chunked)
        if unsupported := shape.unsupported:
            self._planner.log_fallback(unsupported)
        # FlashInfer's prefill kernel for Hopper does not split the keys, so short queries would leave the GPU idle.
        if unsupported or self._has_short_queries or not len(q):
            return super().attention(q, kv_cache, batch, scale, window, sinks, softcap, gate, chunked)
        return self._planner.wrappers_for(PagedWrappers, shape, batch).attend(q, kv_cache, sinks, gate)

    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> Tensor:
        return super().sample(*apply_top_k_top_p(apply_token_bitmask(logits, bitmasks), params))

    def _epilogue(
        self, product: Tensor, packed: PackedWeight, residual: Tensor | None, out_dtype: torch.dtype
    ) -> Tensor:
        fused = self._fused.find(product, packed, residual, out_dtype) if len(product) >= FUSED_ROWS else None
        return super()._epilogue(product, packed, residual, out_dtype) if fused is None else fused(product)

    def _build_filters(self) -> None:
        """FlashInfer compiles a kernel at its first use, which must not be a request's."""
        if shutil.which("ninja") is None:  # pip put it in an environment that need not be activated
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        logits = torch.arange(4096.0, device=self.device)[None]
        try:
            apply_top_k_top_p(logits, torch.tensor([[1, 5, 0.5, 0, 0]], dtype=torch.float64))
        except (RuntimeError, OSError) as error:
            raise StartupError(
                f"FlashInfer cannot build its kernels ({one_line(error)}). Install the CUDA toolkit "
                "and set CUDA_HOME, or start with --attention-backend triton."
            ) from error
