"""Random weights in place of a checkpoint's, to measure a model that one has only the config of."""

import torch
import xxhash
from torch import Tensor

from pdserve.models.quantization.config import QuantConfig


class DummyCheckpoint:
    """A cut of a tensor depends on its name and bounds, so workers agree only where their shapes and devices do."""

    format: QuantConfig | None = None
    dtype = "bfloat16"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.digests = {"dummy ": 0}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *own: range) -> Tensor:
        cut = torch.empty([*map(len, own), *shape[len(own) :]], dtype=torch.bfloat16, device=self._device)
        if cut.is_meta:
            return cut
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(f"{name} {own}".encode()))
        if len(shape) == 1:
            return cut.normal_(float(name.endswith("weight")), 0.1, generator=generator)
        return cut.normal_(0, shape[-1] ** -0.5, generator=generator)
