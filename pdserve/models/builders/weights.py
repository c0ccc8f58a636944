"""A rank's share of each weight, in the kernels' packed form."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Kernels, Norm, PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.range_checks import float16_problem
from pdserve.parallel.parallel_state import ParallelState


class OutputShard(NamedTuple):
    """Some of the outputs of a linear module that has `width` of them."""

    module: str
    out_features: int
    rows: range


def head_range(heads: range, dim: int, offset: int = 0) -> range:
    """The columns of these heads."""
    return range(offset + heads.start * dim, offset + heads.stop * dim)


class WeightLoader:
    def __init__(
        self,
        checkpoint: Checkpoint | DummyCheckpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        place: ParallelState,
        loaded: Callable[[int], None],
    ) -> None:
        self.checkpoint, self.kernels, self.dtype, self.parallel, self._loaded = (
            checkpoint,
            kernels,
            dtype,
            place,
            loaded,
        )

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        """`own` cuts the first dimensions. Two ranks' cuts of one tensor must be equal or disjoint."""
        tensor = self.checkpoint.read(name, shape, *own)
        if self.dtype is torch.float16 and not tensor.is_meta and (problem := float16_problem(name, tensor)):
            raise StartupError(f"float16 lacks the range for this model: {problem}. Use --dtype bfloat16 or float32.")
        self._loaded(tensor.numel())
        return tensor.to(self.kernels.device)

    def read_float32(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        return self.read(name, shape, *own).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        scale: float | Tensor = 1.0,
        input_scale: float = 1.0,
    ) -> PackedWeight:
        """activation((input_scale * x @ weight.T + bias) * scale), with one scale, or one for each row.

        Scales are kept apart in float32, since multiplying them in would round a 16-bit weight.
        """
        if not weight.numel():
            raise StartupError(f"the model is too narrow for {self.parallel.tp_group.size} ranks. Lower --tp-size.")
        scales, device = torch.ones(len(weight)) * scale, self.kernels.device
        packed = self.kernels.pack(weight, self.dtype, None if bias is None else bias * scales.to(device), activation)
        scales *= input_scale
        return packed if (scales == 1).all() else replace(packed, scale=scales.to(device))

    def column_parallel(
        self,
        parts: list[OutputShard],
        depth: int,
        *,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        scale: float | Tensor = 1.0,
        input_scale: float = 1.0,
    ) -> PackedWeight:
        """One product for all these rows."""
        weight = _joined([self.read(f"{module}.weight", (width, depth), own) for module, width, own in parts])
        offsets = (
            _joined([self.read(f"{module}.bias", (width,), own) for module, width, own in parts]) if bias else None
        )
        return self.pack(weight, offsets, activation, scale=scale, input_scale=input_scale)

    def row_parallel(
        self, module: str, width: int, depth: int, own: range, *, bias: bool = False, scale: float | Tensor = 1.0
    ) -> PackedWeight:
        """A product of this rank's inputs alone. The first rank adds the bias."""
        weight = self.read(f"{module}.weight", (width, depth), range(width), own)
        offsets = self.read(f"{module}.bias", (width,)) if bias and self.parallel.tp_group.rank == 0 else None
        return self.pack(weight, offsets, scale=scale)

    def vocab_parallel(self, module: str, rows: int, width: int) -> VocabShard:
        own = self.parallel.local_range(rows)
        return VocabShard(self.column_parallel([OutputShard(module, rows, own)], width), own.start)

    def replicated(self, module: str, width: int, depth: int, *, bias: bool = False) -> PackedWeight:
        return self.column_parallel([OutputShard(module, width, range(width))], depth, bias=bias)

    def norm(self, module: str, width: int, eps: float, *, center: bool = False, plus: float = 0.0) -> Norm:
        bias = self.read_float32(f"{module}.bias", (width,)) if center else None
        return Norm(self.read_float32(f"{module}.weight", (width,)) + plus, eps, bias, center)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
