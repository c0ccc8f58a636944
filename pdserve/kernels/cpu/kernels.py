"""The kernel interface over the C++ library. Each method makes its output, and passes one struct of csrc/."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.cpu.compressed import CpuCompressed
from pdserve.kernels.cpu.hyper import CpuHyper
from pdserve.kernels.cpu.launcher import KernelLauncher
from pdserve.kernels.cpu.library import DTYPES, KernelLibrary
from pdserve.kernels.cpu.mla import CpuMLA
from pdserve.kernels.cpu.moe import CpuMoE
from pdserve.kernels.cpu.packing import pack_weight
from pdserve.kernels.cpu.recording import RecordedForward
from pdserve.kernels.cpu.ssm import CpuSSM
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import BatchLimits, ForwardFn, Kernels, QueryScale
from pdserve.kernels.quantized import GROUP_MULTIPLE, Weight
from pdserve.kernels.weights import Activation, InputRounding, Norm, PackedWeight


class CpuKernels(Kernels):
    """The C++ kernel set. Its activations are float32, and no bit of a row's result depends on the other rows."""

    def __init__(self, path: Path, threads: int, dtype: torch.dtype | None = None) -> None:
        """`path` is the library of one instruction set, and `dtype` is that of the model's weights."""
        variant = path.name.split(".")[0].lstrip("_")
        self.name = f"cpu ({variant})"
        self._library = KernelLibrary(path, threads)
        self.rounds_inputs = self._library.has_bf16_dot
        self.rounds_attention = self._library.has_bf16_dot and dtype is torch.bfloat16
        self._launcher = KernelLauncher(self._library)
        self.moe = CpuMoE(self._launcher, self._library.weight_memory)
        self.mla = CpuMLA(self._launcher)
        self.ssm = CpuSSM(self._launcher)
        self.compressed = CpuCompressed(self._launcher)
        self.hyper = CpuHyper(self._launcher)

    @property
    def kernel_seconds(self) -> float:
        return self._library.seconds

    def pack(
        self, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        return pack_weight(self._library, weight, dtype, bias, activation)

    def as_lm_head(self, packed: PackedWeight) -> PackedWeight:
        # The last hidden state has a few huge numbers, and each coarsens the rounding of its whole group.
        if packed.input_rounding.dtype is torch.int8:
            packed = replace(packed, input_rounding=InputRounding(torch.int8, GROUP_MULTIPLE))
        return super().as_lm_head(packed)

    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        out = self._launcher.empty(len(x), packed.out_features)
        self._launcher.call("linear", len(x), x, *self._launcher.weight_arguments(packed), residual, out)
        return out

    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first_id: int = 0, scale: float = 1.0
    ) -> Tensor:
        out = self._launcher.empty(len(ids), packed.in_features)
        weight = self._launcher.weight_arguments(packed)
        self._launcher.call("embed", len(ids), ids, residual, out, *weight, first_id, float(scale))
        return out

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        rows, width = x.shape
        out = self._launcher.empty(rows, width)
        options = (norm.center, float(norm.eps), float(scale))
        self._launcher.call("norm", rows, x, norm.weight, norm.bias, residual, out, width, *options)
        return out

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        out = self._launcher.empty(*x.shape)
        self._launcher.call("multiply", len(x), x, y, out, x.shape[1])
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._launcher.empty(len(rows), x.shape[1])
        self._launcher.call("select", len(rows), x, rows, out, x.shape[1])
        return out

    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        out = self._launcher.empty(len(positions), 2 * len(inv_freq))
        self._launcher.call("rotation", len(positions), positions, inv_freq, out, len(inv_freq), float(scale))
        return out

    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
        out = self._launcher.empty(len(qkv), 2)
        self._launcher.call("qk_mean_squares", len(qkv), qkv, out, qkv.shape[1], q_width, k_width, float(scale))
        return out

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
        _, num_kv_heads, _, page_size, head_dim = kv_cache.shape
        num_heads = qkv.shape[1] // head_dim - 2 * num_kv_heads
        rotary_pairs = 0 if cos_sin is None else cos_sin.shape[1] // 2
        norm_weights = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
        eps = float(qk_norms[0].eps) if qk_norms else 0.0

        q = self._launcher.empty(len(qkv), num_heads * head_dim)
        tensors = (qkv, cos_sin, *norm_weights, batch.slot_mapping, kv_cache, q)
        shape = (num_heads, num_kv_heads, head_dim, page_size, rotary_pairs, DTYPES[kv_cache.dtype])
        value = (value_norm.weight, float(value_norm.eps)) if value_norm else (None, 0.0)
        beta, period, offset = query_scale or (0, 0, 0)
        options = (eps, mean_squares, *value, batch.positions, float(beta), period, offset)
        self._launcher.call("write_kv", len(qkv), *tensors, *shape, *options)
        return q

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
        _, num_kv_heads, _, page_size, head_dim = kv_cache.shape
        num_heads = q.shape[1] // head_dim
        is_rounded = self.rounds_attention and kv_cache.itemsize <= 2

        out = self._launcher.empty(*q.shape)
        tables = (batch.query_start_loc, batch.seq_lens, batch.page_table_starts, batch.page_table)
        shape = (num_heads, num_kv_heads, head_dim, page_size, window, DTYPES[kv_cache.dtype])
        options = (float(scale), float(softcap or 0), sinks, gate, is_rounded, chunked)
        self._launcher.call("attention", len(batch.seq_lens), q, kv_cache, *tables, out, *shape, *options)
        return out

    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> Tensor:
        rows, vocab_size = logits.shape
        token_ids = torch.from_numpy(np.empty(rows, np.int32))
        self._launcher.call("sample", rows, logits, params, bitmasks, token_ids, vocab_size)
        return token_ids

    def host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        if self._launcher.recording is not None:
            return self._launcher.recording.add_host_call(function, x, rows, width)
        return function(x)

    def compile(self, forward: ForwardFn, limits: BatchLimits) -> ForwardFn:
        """Runs `forward` once without computing anything, and records its kernel calls to replay for every batch."""
        recording = RecordedForward(self._library, forward, limits)
        self._launcher.recording = recording
        try:
            recording.logits = forward(recording.batch, recording.add_layer_done)
        finally:
            self._launcher.recording = None
        return recording
