"""The kernels of compressed attention over the C++ library: csrc/compressor.h and csrc/compressed_attention.h."""

from torch import Tensor

from pdserve.kernels.compressed import CompressedKernels, Entries, WindowAttention
from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.cpu.library import Argument
from pdserve.kernels.cpu.mla import cache_arguments, rope_arguments
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import PackedWeight

NO_ENTRIES = (None,) * 19  # a zero for each field of the struct `Entries`


class CpuCompressed(CompressedKernels):
    def __init__(self, launcher: KernelLauncher) -> None:
        self._launcher = launcher

    def compress(self, x: Tensor, entries: Entries, batch: ForwardBatch) -> None:
        compressor, inputs, slices = entries
        caches = (batch.window_slot_mapping, batch.slot_mapping, inputs, slices, *_entry_arguments(entries, batch))
        weights = (compressor.position_bias, compressor.norm.weight, compressor.inv_freq, len(compressor.inv_freq))
        factors = (float(compressor.norm.eps), float(compressor.rope_scale))
        self._launcher.call("compress", len(batch.seq_lens), x, *caches, *weights, *factors)

    def select_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, batch: ForwardBatch, cos_sin: Tensor, top_k: int
    ) -> Tensor:
        num_heads = weights.shape[1]
        out = self._launcher.empty(len(q), top_k)
        keys = (*_entry_arguments(entries, batch), *_last_columns_rope(cos_sin, entries.compressor.dim))
        self._launcher.call("select_entries", len(batch.seq_lens), q, weights, out, num_heads, top_k, *keys)
        return out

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
        top_k = 0 if topk_indices is None else topk_indices.shape[1]
        out = self._launcher.empty(*q.shape)
        tensors = (q, settings.sinks, topk_indices, out)
        options = (len(settings.sinks), settings.window, top_k, float(settings.scale), float(settings.q_eps))
        window = (*cache_arguments(window_cache, batch.windowed), *_last_columns_rope(cos_sin, window_cache.shape[4]))
        compressed = NO_ENTRIES if entries is None else _entry_arguments(entries, batch)
        self._launcher.call("compressed_attention", len(batch.seq_lens), *tensors, *options, *window, *compressed)
        return out

    def grouped_linear(self, x: Tensor, stack: PackedWeight) -> Tensor:
        groups = len(stack.weight)
        # Scratch memory for the inputs and the results, sorted by group.
        parts = self._launcher.empty(*x.shape)
        products = self._launcher.empty(len(x), groups * stack.out_features)
        out = self._launcher.empty(len(x), groups * stack.out_features)
        weight = self._launcher.weight_arguments(stack)
        self._launcher.call("grouped_linear", len(x), x, parts, products, out, groups, *weight)
        return out


def _entry_arguments(entries: Entries, batch: ForwardBatch) -> tuple[Argument, ...]:
    caches = (*cache_arguments(entries.inputs, batch.windowed), *cache_arguments(entries.slices, batch))
    return *caches, entries.compressor.ratio, entries.compressor.dim, entries.newest_start


def _last_columns_rope(cos_sin: Tensor, dim: int) -> tuple[Argument, ...]:
    return rope_arguments(RopeSlice(cos_sin, dim - cos_sin.shape[1], interleaved=True))
