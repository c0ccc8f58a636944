"""A rank's share of each weight, in the kernels' packed form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.kernels.interface import Activation, Kernels, Norm, Packed
from pdserve.models.checkpoint import Checkpoint
from pdserve.parallel.place import Place


class Rows(NamedTuple):
    """Some of the outputs of a linear module that has `width` of them."""

    module: str
    width: int
    own: range


def times(heads: range, dim: int, offset: int = 0) -> range:
    """The columns of these heads."""
    return range(offset + heads.start * dim, offset + heads.stop * dim)


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, place: Place, loaded: Callable[[int], None]
    ) -> None:
        self.checkpoint, self.kernels, self.dtype, self.place, self._loaded = checkpoint, kernels, dtype, place, loaded

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        """`own` cuts the first dimensions. Two ranks' cuts of one tensor must be equal or disjoint."""
        tensor = self.checkpoint.read(name, shape, *own)
        self._loaded(tensor.numel())
        return tensor

    def floats(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        return self.read(name, shape, *own).to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def by_outputs(
        self, parts: list[Rows], depth: int, *, bias: bool = False, activation: Activation = Activation.NONE
    ) -> Packed:
        """One product for all these rows."""
        weights = [self.read(f"{module}.weight", (width, depth), own) for module, width, own in parts]
        biases = [self.read(f"{module}.bias", (width,), own) for module, width, own in parts if bias]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        return self.kernels.pack(weight, self.dtype, torch.cat(biases) if bias else None, activation)

    def by_inputs(self, module: str, width: int, depth: int, own: range, *, bias: bool = False) -> Packed:
        """A product of this rank's inputs alone. The first rank adds the bias."""
        weight = self.read(f"{module}.weight", (width, depth), range(width), own)
        offsets = self.read(f"{module}.bias", (width,)) if bias and self.place.tensor.rank == 0 else None
        return self.kernels.pack(weight, self.dtype, offsets)

    def whole(self, module: str, width: int, depth: int, *, bias: bool = False) -> Packed:
        return self.by_outputs([Rows(module, width, range(width))], depth, bias=bias)

    def norm(self, module: str, width: int, eps: float, *, center: bool = False, plus: float = 0.0) -> Norm:
        bias = self.floats(f"{module}.bias", (width,)) if center else None
        return Norm(self.floats(f"{module}.weight", (width,)) + plus, eps, bias, center)
