"""Reads one rank's shard of each weight, and packs it for the kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Kernels
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.range_checks import float16_problem
from pdserve.parallel.parallel_state import ParallelState


class OutputShard(NamedTuple):
    """Some rows of the weight of a linear module, which are some of its `out_features`."""

    module: str
    out_features: int
    rows: range


def head_range(heads: range, dim: int, offset: int = 0) -> range:
    """The rows or columns of these heads, where each has `dim` of them and head 0 starts at `offset`."""
    return range(offset + heads.start * dim, offset + heads.stop * dim)


def shifted(rows: range, offset: int) -> range:
    return range(offset + rows.start, offset + rows.stop)


class WeightLoader:
    """What a family reads a checkpoint through. Each method gives this rank's shard, on the kernels' device."""

    def __init__(
        self,
        checkpoint: Checkpoint | DummyCheckpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        parallel: ParallelState,
        on_read: Callable[[int], None],
    ) -> None:
        """`on_read` is told the number of parameters of each read, to show progress."""
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.dtype = dtype
        self.parallel = parallel
        self._on_read = on_read

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """A tensor whose whole shape must be `shape`, with its first dimensions narrowed to the ranges of `shard`.

        Two ranks' shards of one tensor must be equal or disjoint, or the digest of the weights would count some twice.
        """
        tensor = self.checkpoint.read(name, shape, *shard)
        if self.dtype is torch.float16 and not tensor.is_meta and (problem := float16_problem(name, tensor)):
            raise StartupError(f"float16 lacks the range for this model: {problem}. Use --dtype bfloat16 or float32.")
        self._on_read(tensor.numel())
        return tensor.to(self.kernels.device)

    def read_float32(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """Like `read`, for the small tensors that kernels take unpacked and in float32."""
        return self.read(name, shape, *shard).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        scale: float | Tensor = 1.0,
        input_scale: float = 1.0,
    ) -> PackedWeight:
        """The linear layer activation((input_scale * x @ weight.T + bias) * scale), with one scale or one for each row.

        Scales are kept apart in float32, since multiplying them in would round a 16-bit weight.
        """
        if not weight.numel():
            raise StartupError(f"the model is too narrow for {self.parallel.tp_group.size} ranks. Lower --tp-size.")
        device = self.kernels.device
        scales = torch.ones(len(weight)) * scale
        scaled_bias = None if bias is None else bias * scales.to(device)
        packed = self.kernels.pack(weight, self.dtype, scaled_bias, activation)
        scales *= input_scale
        if (scales == 1).all():
            return packed
        return replace(packed, scale=scales.to(device))

    def column_parallel(
        self,
        shards: list[OutputShard],
        in_features: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        scale: float | Tensor = 1.0,
        input_scale: float = 1.0,
    ) -> PackedWeight:
        """One linear layer that computes all these outputs side by side, each from the whole input."""
        weight = _cat([self.read(f"{module}.weight", (size, in_features), rows) for module, size, rows in shards])
        biases = None
        if bias:
            biases = _cat([self.read(f"{module}.bias", (size,), rows) for module, size, rows in shards])
        return self.pack(weight, biases, activation, scale=scale, input_scale=input_scale)

    def row_parallel(
        self,
        module: str,
        out_features: int,
        in_features: int,
        shard: range,
        *,
        bias: bool = False,
        scale: float | Tensor = 1.0,
    ) -> PackedWeight:
        """A linear layer of this shard of the inputs, whose result is to be all-reduced. Rank 0 adds the bias."""
        weight = self.read(f"{module}.weight", (out_features, in_features), range(out_features), shard)
        biases = None
        if bias and self.parallel.tp_group.rank == 0:
            biases = self.read(f"{module}.bias", (out_features,))
        return self.pack(weight, biases, scale=scale)

    def replicated(self, module: str, out_features: int, in_features: int, *, bias: bool = False) -> PackedWeight:
        """A linear layer that every rank holds whole."""
        return self.column_parallel([OutputShard(module, out_features, range(out_features))], in_features, bias=bias)

    def vocab_parallel(self, module: str, vocab_size: int, hidden_size: int) -> VocabShard:
        """This rank's rows of an embedding or an LM head."""
        rows = self.parallel.local_range(vocab_size)
        return VocabShard(self.column_parallel([OutputShard(module, vocab_size, rows)], hidden_size), rows.start)

    def norm(self, module: str, size: int, eps: float, *, center: bool = False, weight_offset: float = 0.0) -> Norm:
        """An RMS norm, or with `center` a layer norm. Gemma stores its weights less a `weight_offset` of 1."""
        bias = self.read_float32(f"{module}.bias", (size,)) if center else None
        return Norm(self.read_float32(f"{module}.weight", (size,)) + weight_offset, eps, bias, center)


def _cat(tensors: list[Tensor]) -> Tensor:
    """torch.cat, without a copy of a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
