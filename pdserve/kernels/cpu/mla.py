"""The MLA kernels over the C++ library: csrc/mla.h and csrc/indexer.h."""

from torch import Tensor

from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.cpu.library import DTYPES, Argument
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import MLAKernels, RopeSlice
from pdserve.kernels.weights import Norm, PackedWeight


class CpuMLA(MLAKernels):
    def __init__(self, launcher: KernelLauncher) -> None:
        self._launcher = launcher

    def write(self, x: Tensor, kv_cache: Tensor, batch: ForwardBatch, norm: Norm, rope: RopeSlice) -> None:
        target = (batch.slot_mapping, kv_cache, x.shape[1], DTYPES[kv_cache.dtype])
        norm_arguments = (norm.weight, norm.bias, len(norm.weight), norm.center, float(norm.eps))
        self._launcher.call("write_latent", len(x), x, *target, *norm_arguments, *rope_arguments(rope))

    def select_tokens(
        self, q: Tensor, weights: Tensor, kv_cache: Tensor, batch: ForwardBatch, rope: RopeSlice, top_k: int
    ) -> Tensor:
        num_heads = weights.shape[1]
        out = self._launcher.empty(len(q), top_k)
        keys = (*cache_arguments(kv_cache, batch), *rope_arguments(rope))
        self._launcher.call("select_tokens", len(batch.seq_lens), q, weights, out, num_heads, top_k, *keys)
        return out

    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        rope: RopeSlice,
        w_uk: PackedWeight,
        w_uv: PackedWeight,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        num_heads = len(w_uk.weight)
        top_k = 0 if topk_indices is None else topk_indices.shape[1]
        # Scratch memory for each head's vectors, outside the latent space and in it.
        narrow = self._launcher.empty(len(q), num_heads * max(w_uk.in_features, w_uv.out_features))
        wide = self._launcher.empty(len(q), num_heads * w_uk.out_features)
        out = self._launcher.empty(len(q), num_heads * w_uv.out_features)

        tensors = (q, topk_indices, narrow, wide, out)
        options = (num_heads, top_k, float(scale), *cache_arguments(kv_cache, batch), *rope_arguments(rope))
        stacks = (*self._launcher.weight_arguments(w_uk), *self._launcher.weight_arguments(w_uv))
        self._launcher.call("latent_attention", len(batch.seq_lens), *tensors, *options, *stacks)
        return out


def rope_arguments(rope: RopeSlice) -> tuple[Argument, ...]:
    return rope.cos_sin, rope.start, rope.cos_sin.shape[1] // 2, rope.interleaved


def cache_arguments(kv_cache: Tensor, batch: ForwardBatch) -> tuple[Argument, ...]:
    tables = (batch.query_start_loc, batch.seq_lens, batch.page_table_starts, batch.page_table)
    page_size, dim = kv_cache.shape[3:]
    return kv_cache, *tables, page_size, dim, DTYPES[kv_cache.dtype]
