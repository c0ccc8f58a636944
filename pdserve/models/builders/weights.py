"""Reads one rank's shard of each weight, and packs it for the kernels. Quantized weights stay quantized."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Kernels
from pdserve.kernels.quantized import GROUP_MULTIPLE, QuantizedWeight, Weight, cat_rows
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.models.builders.quantize_on_load import read_and_quantize
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.range_checks import float16_problem
from pdserve.models.quantization.online import online_scheme
from pdserve.parallel.parallel_state import ParallelState

log = logging.getLogger(__name__)

EXPERT_ID = re.compile(r"(?<=\.experts\.)\d+")

WeightAndBias: TypeAlias = tuple[Weight, Tensor | None]


class _MixedStackError(Exception):
    """The weights of a stack turned out to be quantized differently."""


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


def scaled(packed: PackedWeight, scales: Tensor) -> PackedWeight:
    """The linear layer with each row of its weight multiplied by its entry of `scales`."""
    scales = scales.to(packed.weight.device)
    return replace(packed, scale=scales if packed.scale is None else packed.scale * scales)


class WeightLoader:
    """What a family reads a checkpoint through. Each method gives this rank's shard, on the kernels' device."""

    def __init__(
        self,
        checkpoint: Checkpoint | DummyCheckpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        parallel: ParallelState,
        on_read: Callable[[int], None],
        online_method: str | None = None,
    ) -> None:
        """`on_read` is told the bytes that each read adds to the model. `online_method` quantizes 16-bit weights."""
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.dtype = dtype
        self.parallel = parallel
        self._on_read = on_read
        self._online_method = online_method
        self._logged_names: set[str] = set()

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """A weight's whole shape in the files, by which to tell layouts apart. None if no file has it."""
        if isinstance(self.checkpoint, Checkpoint) and name in self.checkpoint:
            return self.checkpoint.shape(name)
        return None

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """An unquantized tensor whose whole shape must be `shape`, with its first dimensions narrowed to `shard`.

        Two ranks' shards of one tensor must be equal or disjoint, or the digest of the weights would count some twice.
        """
        tensor = self.checkpoint.read(name, shape, *shard)
        self._check_and_count(name, tensor)
        return tensor.to(self.kernels.device)

    def read_float32(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """Like `read`, for the small tensors that kernels take unpacked and in float32."""
        return self.read(name, shape, *shard).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def read_weight(
        self, name: str, shape: tuple[int, ...], *shard: range, transposed: bool = False, is_embedding: bool = False
    ) -> Weight:
        """Like `read`, for a linear layer's matrix (out_features, in_features), which may be quantized.

        Dimensions before the last two are narrowed to one index, and dropped. `transposed` says that `shape` and
        `shard` end in (in_features, out_features).
        """
        device = self.kernels.device
        weight: Weight
        if method := self._online_method:
            weight = read_and_quantize(
                self.checkpoint, method, device, name, shape, *shard, transposed=transposed, is_embedding=is_embedding
            )
        else:
            weight = self.checkpoint.read_weight(name, shape, *shard, transposed=transposed)
        if isinstance(weight, QuantizedWeight) and (size := weight.scheme.group_size) and size % GROUP_MULTIPLE:
            self._log_dequantized(name, f"its groups of {size} columns are not a multiple of {GROUP_MULTIPLE}")
            weight = weight.dequantize()
        self._check_and_count(name, weight)
        return weight.to(device)

    def join(self, name: str, parts: Sequence[Weight]) -> Weight:
        """The rows of these weights, one after another. `name` is for the log, should they have to be dequantized."""
        if len(parts) == 1:
            return parts[0]
        if not all(_are_alike(parts[0], part) for part in parts):
            self._log_dequantized(name, "they are fused, but quantized differently")
        elif quantized := [part for part in parts if isinstance(part, QuantizedWeight)]:
            return cat_rows(quantized)
        return torch.cat([_dequantized(part) for part in parts])

    def alignment(self, name: str) -> int:
        """The multiple of columns at which this weight is best cut: the size of its groups, where it has any."""
        if self._online_method:
            return online_scheme(self._online_method).group_size or GROUP_MULTIPLE
        if self.checkpoint.quant_config:
            return self.checkpoint.group_size(name) or GROUP_MULTIPLE
        return 1

    def mlp_shard(self, down_module: str, intermediate_size: int) -> range:
        """This rank's shard of an MLP's intermediate size, in whole groups of its down projection."""
        return self.parallel.local_range(intermediate_size, self.alignment(f"{down_module}.weight"))

    def pack(
        self,
        weight: Weight,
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
        return scaled(packed, scales)

    def pack_stack(
        self, name: str, read: Callable[[int], WeightAndBias], indices: range, activation: Activation = Activation.NONE
    ) -> PackedWeight:
        """A stack of the linear layers that `read` gives for these indices. One is held unpacked at a time."""

        def as_stored() -> Iterator[PackedWeight]:
            previous = None
            for weight, bias in map(read, indices):
                if previous is not None and not _are_alike(previous, weight):
                    raise _MixedStackError
                previous = weight
                yield self.pack(weight, bias, activation)

        try:
            return self.kernels.moe.stack_weights(as_stored(), len(indices))
        except _MixedStackError:
            self._log_dequantized(name, "the experts are quantized differently")
        dequantized = (self.pack(_dequantized(weight), bias, activation) for weight, bias in map(read, indices))
        return self.kernels.moe.stack_weights(dequantized, len(indices))

    def column_parallel(
        self,
        shards: list[OutputShard],
        in_features: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        scale: float | Tensor = 1.0,
        input_scale: float = 1.0,
        transposed: bool = False,
    ) -> PackedWeight:
        """One linear layer that computes all these outputs side by side, each from the whole input."""
        parts = [self._read_linear(shard, in_features, range(in_features), transposed) for shard in shards]
        weight = self.join(" and ".join(dict.fromkeys(shard.module for shard in shards)), parts)
        del parts  # or packing would hold the weight three times
        biases = None
        if bias:
            biases = torch.cat([self.read(f"{module}.bias", (size,), rows) for module, size, rows in shards])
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
        transposed: bool = False,
    ) -> PackedWeight:
        """A linear layer of this shard of the inputs, whose result is to be all-reduced. Rank 0 adds the bias."""
        outputs = OutputShard(module, out_features, range(out_features))
        weight = self._read_linear(outputs, in_features, shard, transposed)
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
        weight = self.read_weight(f"{module}.weight", (vocab_size, hidden_size), rows, is_embedding=True)
        return VocabShard(self.pack(weight), rows.start)

    def norm(self, module: str, size: int, eps: float, *, center: bool = False, weight_offset: float = 0.0) -> Norm:
        """An RMS norm, or with `center` a layer norm. Gemma stores its weights less a `weight_offset` of 1."""
        bias = self.read_float32(f"{module}.bias", (size,)) if center else None
        return Norm(self.read_float32(f"{module}.weight", (size,)) + weight_offset, eps, bias, center)

    def _read_linear(self, outputs: OutputShard, in_features: int, columns: range, transposed: bool) -> Weight:
        module, out_features, rows = outputs
        if transposed:
            return self.read_weight(f"{module}.weight", (in_features, out_features), columns, rows, transposed=True)
        return self.read_weight(f"{module}.weight", (out_features, in_features), rows, columns)

    def _check_and_count(self, name: str, weight: Weight) -> None:
        has_numbers = self.kernels.device.type != "meta"
        if self.dtype is torch.float16 and has_numbers and (problem := float16_problem(name, weight)):
            raise StartupError(f"float16 lacks the range for this model: {problem}. Use --dtype bfloat16 or float32.")
        self._on_read(weight.nbytes if isinstance(weight, QuantizedWeight) else weight.numel() * self.dtype.itemsize)

    def _log_dequantized(self, name: str, reason: str) -> None:
        """Logs each name once, and a layer's experts under one name."""
        name = EXPERT_ID.sub("*", name)
        if name not in self._logged_names:
            self._logged_names.add(name)
            log.warning("dequantizing %s to %s, since %s", name, str(self.dtype).removeprefix("torch."), reason)


def _are_alike(one: Weight, other: Weight) -> bool:
    """Whether both are unquantized, or quantized in the same way."""
    if isinstance(one, QuantizedWeight) and isinstance(other, QuantizedWeight):
        return one.joins(other)
    return isinstance(one, Tensor) and isinstance(other, Tensor)


def _dequantized(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
