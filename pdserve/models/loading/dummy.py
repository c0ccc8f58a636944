"""--load-format dummy: random weights in place of a checkpoint's, to measure a model from its config alone."""

import math
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from pdserve.kernels.quantized import QuantizedWeight, ValueType, Weight
from pdserve.models.loading.declared_formats import WeightFormat, declared_formats
from pdserve.models.loading.folder import quant_settings, read_quant_config

FP8_MASK = 0b1011_1111  # clears the exponent's top bit, which leaves finite values below 2
ROOT_MEAN_SQUARES = {
    ValueType.INT8: 74.0,
    ValueType.INT4: 4.6,
    ValueType.FP8_E4M3: 0.6,
    ValueType.FP8_E5M2: 0.4,
    ValueType.FP4_E2M1: 2.9,
}
"""The size of the values that random bytes encode."""


class DummyCheckpoint:
    """Stands in for a `Checkpoint`. Given a model's folder, its weights are quantized as the configs there declare.

    A shard's numbers follow from its name and its ranges, so workers agree only where their parallel sizes and their
    devices do.
    """

    dtype = "bfloat16"

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self._device = device
        self.quant_config = read_quant_config(folder) if folder else None
        self._format_rule = declared_formats(quant_settings(folder)[-1]) if folder and self.quant_config else None
        self.digests = {"dummy ": 0}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """Random numbers of a size that keeps activations finite: a norm's weights are near 1, and biases near 0."""
        tensor = torch.empty([*map(len, shard), *shape[len(shard) :]], dtype=torch.bfloat16, device=self._device)
        if tensor.is_meta:
            return tensor
        generator = self._generator(name, shard)
        if len(shape) == 1:
            mean = 1.0 if name.endswith("weight") else 0.0
            return tensor.normal_(mean, 0.1, generator=generator)
        return tensor.normal_(0, shape[-1] ** -0.5, generator=generator)

    def read_weight(self, name: str, shape: tuple[int, ...], *shard: range, transposed: bool = False) -> Weight:
        """A random matrix (out_features, in_features), in the format that its module is declared to have."""
        weight_format = self._format(name)
        if weight_format is None:
            tensor = self.read(name, shape, *shard)
            matrix = tensor.view(tensor.shape[-2:])
            return matrix.T if transposed else matrix

        ranges = (*shard, *map(range, shape[len(shard) :]))
        rows, columns = reversed(ranges[-2:]) if transposed else ranges[-2:]
        in_features = shape[-2] if transposed else shape[-1]

        # A shard that starts inside a group is cut out of whole groups, as a real one is.
        value_type, group_size = weight_format.scheme
        skipped = columns.start % (group_size or value_type.per_byte)
        weight = _empty_weight(weight_format, len(rows), skipped + len(columns), self._device)
        if not weight.values.is_meta:
            _fill(weight, in_features**-0.5, self._generator(name, shard))
        return weight.columns(range(skipped, weight.in_features)) if skipped else weight

    def group_size(self, name: str) -> int | None:
        """How many of a weight's columns share a scale, if it is quantized in groups."""
        weight_format = self._format(name)
        return weight_format.scheme.group_size if weight_format else None

    def kv_scales(self, prefix: str) -> tuple[float, float] | None:
        """None, since random keys and values are small."""
        return None

    def _format(self, name: str) -> WeightFormat | None:
        return self._format_rule(name.removesuffix(".weight")) if self._format_rule else None

    def _generator(self, name: str, shard: tuple[range, ...]) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(f"{name} {shard}".encode()))


def _empty_weight(weight_format: WeightFormat, rows: int, columns: int, device: torch.device) -> QuantizedWeight:
    def empty(dtype: torch.dtype | None, *row_shape: int) -> Tensor:
        return torch.empty(rows, *row_shape, dtype=dtype, device=device)

    value_type, group_size = weight_format.scheme
    num_groups = math.ceil(columns / group_size) if group_size else 0
    return QuantizedWeight(
        weight_format.scheme,
        columns,
        values=empty(torch.uint8, math.ceil(columns / value_type.per_byte)),
        group_scales=empty(weight_format.group_scale_dtype, num_groups) if group_size else None,
        zeros=empty(torch.int8, num_groups) if weight_format.has_zeros else None,
        row_scales=empty(torch.float32) if weight_format.has_row_scales else None,
    )


def _fill(weight: QuantizedWeight, deviation: float, generator: torch.Generator) -> None:
    """Gives a weight random values, and the scales with which they have about this standard deviation."""
    value_type = weight.scheme.value_type
    weight.values.random_(generator=generator)
    if value_type in (ValueType.FP8_E4M3, ValueType.FP8_E5M2):
        weight.values.bitwise_and_(FP8_MASK)
    scale = deviation / ROOT_MEAN_SQUARES[value_type]
    if weight.row_scales is not None:
        weight.row_scales.fill_(scale)
    if weight.group_scales is not None:
        group_scale = torch.tensor(scale if weight.row_scales is None else 1.0)
        weight.group_scales.copy_(group_scale.to(weight.group_scales.dtype))
    if weight.zeros is not None:
        weight.zeros.fill_(8 if value_type is ValueType.INT4 else 0)
