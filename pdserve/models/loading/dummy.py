"""--load-format dummy: random weights in place of a checkpoint's, to measure a model from its config alone."""

import math
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType, Weight
from pdserve.models.loading.declared_schemes import declared_scheme
from pdserve.models.loading.folder import quant_settings, read_quant_config
from pdserve.models.quantization.quantized_tensor import REPEATED_GROUP
from pdserve.models.quantization.schemes import MX_BLOCK, NVFP4_BLOCK, DeclaredScheme, StorageFormat

FLOAT_VALUE_TYPES = {StorageFormat.FP8: ValueType.FP8_E4M3, StorageFormat.FP4: ValueType.FP4_E2M1}
FP8_MASK = 0b1011_1111  # clears the exponent's top bit, which leaves finite values below 2
ROOT_MEAN_SQUARES = {ValueType.INT8: 74.0, ValueType.INT4: 4.6, ValueType.FP8_E4M3: 0.6, ValueType.FP4_E2M1: 2.9}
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
        self._declarations = quant_settings(folder) if folder else []
        self.digests = {"dummy ": 0}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *shard: range) -> Tensor:
        """Random numbers of a size that keeps activations finite: a norm's weights are near 1, and biases near 0."""
        tensor = torch.empty([*map(len, shard), *shape[len(shard) :]], dtype=torch.bfloat16, device=self._device)
        if tensor.is_meta:
            return tensor
        generator = torch.Generator(self._device).manual_seed(_seed(name, shard))
        if len(shape) == 1:
            mean = 1.0 if name.endswith("weight") else 0.0
            return tensor.normal_(mean, 0.1, generator=generator)
        return tensor.normal_(0, shape[-1] ** -0.5, generator=generator)

    def read_weight(self, name: str, shape: tuple[int, ...], *shard: range, transposed: bool = False) -> Weight:
        """A random matrix (out_features, in_features), in the format that its module is declared to have."""
        declared = self._declared(name)
        if declared is None:
            tensor = self.read(name, shape, *shard)
            matrix = tensor.view(tensor.shape[-2:])
            return matrix.T if transposed else matrix

        ranges = (*shard, *map(range, shape[len(shard) :]))
        rows, columns = reversed(ranges[-2:]) if transposed else ranges[-2:]
        in_features = shape[-2] if transposed else shape[-1]

        # A shard that starts inside a group is cut out of whole groups, as a real one is.
        value_type, group_size = _quant_scheme(declared)
        skipped = columns.start % (group_size or value_type.per_byte)
        shard_shape = (len(rows), skipped + len(columns))
        weight = random_quantized_weight(declared, shard_shape, in_features**-0.5, self._device, _seed(name, shard))
        return weight.columns(range(skipped, weight.in_features)) if skipped else weight

    def read_indices(self, name: str, shape: tuple[int, ...], limit: int) -> Tensor:
        """A table of random integers from 0 to below `limit`, as int32. A row has no repeats, if it can do without."""
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.int32, device=self._device)
        firsts = torch.randint(limit, (*shape[:-1], 1), generator=torch.Generator().manual_seed(_seed(name, ())))
        return ((firsts + torch.arange(shape[-1]) * max(1, limit // shape[-1])) % limit).to(torch.int32)

    def group_size(self, name: str) -> int | None:
        """How many of a weight's columns share a scale, if it is quantized in groups."""
        declared = self._declared(name)
        return _quant_scheme(declared).group_size if declared else None

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """None, since random keys and values are small."""
        return None

    def _declared(self, name: str) -> DeclaredScheme | None:
        return declared_scheme(self._declarations, name.removesuffix(".weight"))


def random_quantized_weight(
    declared: DeclaredScheme, shape: tuple[int, int], deviation: float, device: torch.device, seed: int = 0
) -> QuantizedWeight:
    """A matrix (out_features, in_features) as a checkpoint in this scheme gives it, of this standard deviation."""
    weight = _empty_weight(declared, *shape, device)
    if not weight.values.is_meta:
        _fill(weight, deviation, torch.Generator(device).manual_seed(seed))
    return weight


def _seed(name: str, shard: tuple[range, ...]) -> int:
    return xxhash.xxh32_intdigest(f"{name} {shard}".encode())


def _quant_scheme(declared: DeclaredScheme) -> QuantScheme:
    """The scheme that a checkpoint's weight is read into."""
    integers = ValueType.INT4 if declared.bits == 4 else ValueType.INT8
    value_type = FLOAT_VALUE_TYPES.get(declared.storage, integers)
    _, group_size = declared.block
    if group_size is None and (value_type is ValueType.INT4 or not declared.symmetric):
        group_size = REPEATED_GROUP
    return QuantScheme(value_type, group_size)


def _group_scale_dtype(declared: DeclaredScheme) -> torch.dtype:
    """The type in which publishers store a scheme's scales."""
    if declared.storage not in FLOAT_VALUE_TYPES:
        return torch.float16
    return {MX_BLOCK: torch.float8_e8m0fnu, NVFP4_BLOCK: torch.float8_e4m3fn}.get(declared.block, torch.float32)


def _empty_weight(declared: DeclaredScheme, rows: int, columns: int, device: torch.device) -> QuantizedWeight:
    def empty(dtype: torch.dtype, *row_shape: int) -> Tensor:
        return torch.empty(rows, *row_shape, dtype=dtype, device=device)

    scheme = _quant_scheme(declared)
    values = empty(torch.uint8, math.ceil(columns / scheme.value_type.per_byte))
    if scheme.group_size is None:
        return QuantizedWeight(scheme, columns, values, row_scales=empty(torch.float32))
    num_groups = math.ceil(columns / scheme.group_size)
    is_nvfp4 = declared.storage is StorageFormat.FP4 and declared.block == NVFP4_BLOCK
    return QuantizedWeight(
        scheme,
        columns,
        values,
        group_scales=empty(_group_scale_dtype(declared), num_groups),
        zeros=None if declared.symmetric else empty(torch.int8, num_groups),
        row_scales=empty(torch.float32) if is_nvfp4 else None,
    )


def _fill(weight: QuantizedWeight, deviation: float, generator: torch.Generator) -> None:
    """Gives a weight random values, and the scales with which they have about this standard deviation."""
    value_type = weight.scheme.value_type
    weight.values.random_(generator=generator)
    if value_type is ValueType.FP8_E4M3:
        weight.values.bitwise_and_(FP8_MASK)
    scale = deviation / ROOT_MEAN_SQUARES[value_type]
    if weight.row_scales is not None:
        weight.row_scales.fill_(scale)
    if weight.group_scales is not None:
        group_scale = torch.tensor(scale if weight.row_scales is None else 1.0)
        weight.group_scales.copy_(group_scale.to(weight.group_scales.dtype))
    if weight.zeros is not None:
        weight.zeros.fill_(8 if value_type is ValueType.INT4 else 0)
