"""The kernels of compressed attention in Triton."""

import torch
from torch import Tensor

from pdserve.kernels.compressed import CompressedKernels, Entries, WindowAttention
from pdserve.kernels.cuda.compressed.attention import attend
from pdserve.kernels.cuda.compressed.compressor import compress
from pdserve.kernels.cuda.compressed.indexer import select_entries
from pdserve.kernels.cuda.compressed.rope import norm_and_rotate, rotate_back
from pdserve.kernels.cuda.mla.ops import multiply_each_head
from pdserve.kernels.cuda.mla.rope import rope_heads
from pdserve.kernels.cuda.target import GpuTarget, operand_type
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import PackedWeight


class TritonCompressed(CompressedKernels):
    max_seq_len: int | None = None
    """No sequence of the coming step is longer. It sizes the indexer's scratch memory and the split of the keys."""

    def __init__(self, target: GpuTarget, dtype: torch.dtype) -> None:
        self._target = target
        self._dtype = dtype

    def compress(self, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
        if len(x):
            compress(self._target, x, entries, batch)

    def select_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, batch: ForwardBatch, cos_sin: Tensor, top_k: int
    ) -> Tensor:
        if not len(q):
            return q.new_empty(0, top_k, dtype=torch.float32)
        dim = entries.compressor.dim
        queries = q.new_empty(*weights.shape, dim, dtype=operand_type(entries.slices))
        rope_heads(self._target, q, RopeSlice(cos_sin, dim - cos_sin.shape[1], interleaved=True), queries)
        return select_entries(self._target, queries, weights, entries, batch, top_k, self._max_entries(entries, batch))

    def attention(
        self,
        q: Tensor,
        window_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor,
        settings: WindowAttention,
        entries: Entries | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        out = q.new_empty(len(q), len(settings.sinks), window_cache.shape[4], dtype=self._dtype)
        if len(q):
            queries = torch.empty_like(out, dtype=operand_type(window_cache))
            norm_and_rotate(self._target, q, cos_sin, settings.q_eps, queries)
            max_entries = 0 if entries is None else self._max_entries(entries, batch)
            attend(self._target, queries, window_cache, batch, settings, entries, topk_indices, max_entries, out)
            rotate_back(self._target, out, cos_sin)
        return out.flatten(1)

    def grouped_linear(self, x: Tensor, stack: PackedWeight) -> Tensor:
        groups = len(stack.weight)
        out = x.new_empty(len(x), groups, stack.out_features, dtype=self._dtype)
        if len(x):
            multiply_each_head(self._target, x.unflatten(1, (groups, -1)), stack, out)
        return out.flatten(1)

    def _max_entries(self, entries: Entries, batch: ForwardBatch) -> int:
        """A bound on how many any row sees, which needs no read from the device."""
        max_seq_len = len(batch.page_table) * entries.slices.shape[3] if self.max_seq_len is None else self.max_seq_len
        return max(1, max_seq_len // entries.compressor.ratio)
