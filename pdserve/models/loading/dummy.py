"""--load-format dummy: random weights in place of a checkpoint's, to measure a model from its config alone."""

import torch
import xxhash
from torch import Tensor


class DummyCheckpoint:
    """Stands in for a `Checkpoint`.

    A shard's numbers follow from its name and its ranges, so workers agree only where their parallel sizes and their
    devices do.
    """

    dtype = "bfloat16"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.digests = {"dummy ": 0}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """Random numbers of a size that keeps activations finite: a norm's weights are near 1, and biases near 0."""
        tensor = torch.empty([*map(len, shard), *shape[len(shard) :]], dtype=torch.bfloat16, device=self._device)
        if tensor.is_meta:
            return tensor
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(f"{name} {shard}".encode()))
        if len(shape) == 1:
            mean = 1.0 if name.endswith("weight") else 0.0
            return tensor.normal_(mean, 0.1, generator=generator)
        return tensor.normal_(0, shape[-1] ** -0.5, generator=generator)
