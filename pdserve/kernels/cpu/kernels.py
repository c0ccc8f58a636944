"""The kernel interface over the C++ library. Arguments follow the structs in csrc/, field by field."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.cpu.library import DTYPES, Argument, KernelLibrary, Program
from pdserve.kernels.cpu.mla import CpuMLA
from pdserve.kernels.cpu.moe import CpuMoE
from pdserve.kernels.cpu.recording import RecordedForward
from pdserve.kernels.cpu.ssm import CpuSSM
from pdserve.kernels.interface import Activation, BatchLimits, ForwardBatch, ForwardFn, Kernels, Norm, PackedWeight


class CpuKernels(Kernels):
    def __init__(self, path: Path, threads: int, dtype: torch.dtype | None = None) -> None:
        """`dtype` is that of the model's weights."""
        self.name = f"cpu ({path.name.split('.')[0].lstrip('_')})"
        self._library = KernelLibrary(path, threads)
        self.rounds_inputs = self._library.has_bf16_dot
        self.rounds_attention = self._library.has_amx and dtype is torch.bfloat16
        self._recording: RecordedForward | None = None
        self.moe = CpuMoE(self)
        self.mla = CpuMLA(self)
        self.ssm = CpuSSM(self)

    @property
    def kernel_seconds(self) -> float:
        return self._library.seconds

    def pack(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        lanes, gated = self._library.lanes, activation.gated
        width, depth = len(weight) // (1 + gated), weight.shape[1]
        panels = -(-width // (lanes if gated else 2 * lanes))
        if dtype is torch.bfloat16 and self._library.has_bf16_dot:
            run = 32 if self._library.has_amx else 2
            stored = _zeros((panels, -(-depth // run) * run // 2, 2, lanes, 2), dtype)
            for odd in (0, 1):
                columns = weight[:, odd::2]
                _fill_panels(stored[:, : columns.shape[1], ..., odd].permute(0, 2, 3, 1), columns, gated)
        elif dtype is torch.bfloat16:
            stored = _zeros((panels, depth, lanes, 2), dtype)
            _fill_panels(stored.permute(0, 3, 2, 1), weight, gated)
        else:
            stored = _zeros((panels, depth, 2, lanes), dtype)
            _fill_panels(stored.permute(0, 2, 3, 1), weight, gated)
        offsets = None
        if bias is not None:
            offsets = torch.zeros(panels, 2, lanes, 1)
            _fill_panels(offsets, bias[:, None], gated)
        return PackedWeight(stored, offsets, depth, width, activation)

    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        out = self._empty(len(x), packed.out_features)
        shape = (packed.in_features, packed.out_features, DTYPES[packed.weight.dtype], packed.activation)
        finish = (packed.scale, float(packed.limit), float(packed.alpha))
        self._call("linear", len(x), x, packed.weight, packed.bias, residual, out, *shape, *finish)
        return out

    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first: int = 0, scale: float = 1.0
    ) -> Tensor:
        out = self._empty(len(ids), packed.in_features)
        shape = (packed.in_features, packed.out_features, first, DTYPES[packed.weight.dtype])
        self._call("embed", len(ids), ids, packed.weight, residual, out, *shape, float(scale))
        return out

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = self._empty(*x.shape)
        self._call("norm", len(x), x, norm.weight, norm.bias, residual, out, x.shape[1], norm.center, float(norm.eps))
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty(len(rows), x.shape[1])
        self._call("select", len(rows), x, rows, out, x.shape[1])
        return out

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._empty(len(positions), 2 * len(frequencies))
        self._call("rotation", len(positions), positions, frequencies, out, len(frequencies), float(scale))
        return out

    def write_kv(
        self, qkv: Tensor, pool: Tensor, batch: ForwardBatch, rotation: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pool.shape
        heads = qkv.shape[1] // dim - 2 * kv_heads
        q = self._empty(len(qkv), heads * dim)
        weights, eps = ((norms[0].weight, norms[1].weight), float(norms[0].eps)) if norms else ((None, None), 0.0)
        shape = (heads, kv_heads, dim, page_size, 0 if rotation is None else rotation.shape[1] // 2)
        self._call(
            "write_kv", len(qkv), qkv, rotation, *weights, batch.slot_mapping, pool, q, *shape, DTYPES[pool.dtype], eps
        )
        return q

    def attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pool.shape
        out = self._empty(*q.shape)
        tables = (batch.query_start_loc, batch.seq_lens, batch.page_table_starts, batch.page_table)
        shape = (q.shape[1] // dim, kv_heads, dim, page_size, window, DTYPES[pool.dtype])
        rounded = self.rounds_attention and pool.itemsize == 2
        scoring = (float(scale), float(softcap or 0), sinks, gate, rounded)
        self._call("attention", len(batch.seq_lens), q, pool, *tables, out, *shape, *scoring)
        return out

    def sample(self, logits: Tensor, draws: Tensor, masks: Tensor | None = None) -> Tensor:
        rows, vocab = logits.shape
        out = torch.from_numpy(np.empty(rows, np.int32))
        self._call("sample", rows, logits, draws, masks, out, vocab)
        return out

    def host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        return function(x) if self._recording is None else self._recording.outside(function, x, rows, width)

    def compile(self, forward: ForwardFn, limits: BatchLimits) -> ForwardFn:
        recording = self._recording = RecordedForward(self._library, forward, limits)
        try:
            recording.logits = forward(recording.batch, recording.mark)
        finally:
            self._recording = None
        return recording

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return _zeros(shape, dtype)

    def stacked(self, stack: PackedWeight) -> tuple[Argument, ...]:
        """The fields of a Stack."""
        shape = (stack.in_features, stack.out_features, DTYPES[stack.weight.dtype], stack.activation)
        return stack.weight, stack.bias, stack.scale, *shape, float(stack.limit), float(stack.alpha)

    def _empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width) if self._recording is None else self._recording.empty(rows, width)

    def _call(self, kernel: str, rows: int, *arguments: Argument) -> None:
        if self._recording is not None:
            self._recording.program.add(kernel, self._recording.counts[rows], *arguments)
        else:
            program, count = Program(self._library), ctypes.c_int64(rows)
            program.add(kernel, count, *arguments)
            program.run(0, 1)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory of its own, outside the heap that loading fragments."""
    memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # only a hint, which some kernels do not know
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _fill_panels(panels: Tensor, rows: Tensor, gated: bool) -> None:
    """Copy rows into a view of shape (panel, half, lane, depth). A gate and its up row share a lane."""
    if gated:
        for half, part in enumerate(rows.chunk(2)):
            _fill_panels(panels[:, half : half + 1], part, gated=False)
        return
    _, halves, lanes, depth = panels.shape
    whole = len(rows) // (halves * lanes)
    panels[:whole] = rows[: whole * halves * lanes].reshape(whole, halves, lanes, depth)
    for half, rest in enumerate(rows[whole * halves * lanes :].split(lanes)):
        if len(rest):
            panels[whole, half, : len(rest)] = rest
