"""A quantized weight in the one form that every checkpoint format is read into, and that every kernel set packs.

    weight[row, column] = (value[row, column] - zero[row, group]) * group_scale[row, group] * row_scale[row]

A *group* is a run of `group_size` columns, and the last one may be short. Scales always have an entry for each row, so
a weight can be cut at any row and joined to another. Block FP8 therefore repeats each scale, which adds 3% to its size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

GROUP_MULTIPLE = 16
"""Kernels take only groups whose size is a multiple of this."""

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of FP4, by its low three bits. The fourth is the sign."""


class ValueType(IntEnum):
    """How a quantized weight's values are encoded. The C++ and Triton kernels rely on these numbers."""

    INT8 = 0  # signed. Without zeros, the zero is 0.
    INT4 = 1  # unsigned. Without zeros, the zero is 8.
    FP8_E4M3 = 2
    FP8_E5M2 = 3
    FP4_E2M1 = 4

    @property
    def per_byte(self) -> int:
        """How many values share a byte. Of two, the first is in the low four bits."""
        return 2 if self in (ValueType.INT4, ValueType.FP4_E2M1) else 1

    @property
    def largest(self) -> float:
        """The largest magnitude of a value less its zero."""
        return (255.0, 16.0, 448.0, 57344.0, 6.0)[self]


class QuantScheme(NamedTuple):
    """A quantized weight's type of value, and the size of its groups. With None, it has row scales alone."""

    value_type: ValueType
    group_size: int | None = None


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of shape (out_features, in_features). Like a tensor, it has a `shape` and is indexed by rows."""

    scheme: QuantScheme
    in_features: int
    values: Tensor  # uint8, (rows, bytes of a row)
    group_scales: Tensor | None = None  # (rows, groups), in float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu
    zeros: Tensor | None = None  # int8, (rows, groups). Only integers with group scales have them.
    row_scales: Tensor | None = None  # float32, (rows,). A scale for the whole tensor is repeated here.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.in_features

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that hold a tensor, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        """These rows, given as a slice or as a tensor of indices."""
        return self._with({name: _as_bits(each)[rows].view(each.dtype) for name, each in self.tensors.items()})

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self._with({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def columns(self, shard: range) -> "QuantizedWeight":
        """These columns.

        Where they start inside a group, the groups are split into equal parts that repeat the scale and the zero.
        """
        value_type, group_size = self.scheme
        values = self.values[:, shard.start // value_type.per_byte : math.ceil(shard.stop / value_type.per_byte)]
        if shard.start % value_type.per_byte:  # each value moves to the other half of a byte
            shifted = values >> 4
            shifted[:, :-1] |= values[:, 1:] << 4
            values = shifted[:, : math.ceil(len(shard) / 2)]
        cut = replace(self, in_features=len(shard), values=values)
        if group_size is None:
            return cut

        within_one_group = shard.start // group_size == (shard.stop - 1) // group_size
        new_size = group_size if within_one_group else math.gcd(group_size, shard.start)
        groups = torch.arange(shard.start, shard.stop, new_size, device=values.device) // group_size
        by_group = {name: each for name, each in self.tensors.items() if name in ("group_scales", "zeros")}
        cut = cut._with({name: _as_bits(each)[:, groups].view(each.dtype) for name, each in by_group.items()})
        return replace(cut, scheme=QuantScheme(value_type, new_size))

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        value_type, group_size = self.scheme
        weight = _decode(self.values, value_type)[:, : self.in_features]
        if self.zeros is None and value_type is ValueType.INT4:
            weight -= 8
        if group_size is not None and self.group_scales is not None:
            group_of_column = torch.arange(self.in_features, device=weight.device) // group_size
            if self.zeros is not None:
                weight -= self.zeros[:, group_of_column]
            weight *= self.group_scales.float()[:, group_of_column]
        if self.row_scales is not None:
            weight *= self.row_scales[:, None]
        return weight

    def joins(self, other: "QuantizedWeight") -> bool:
        """Whether the two are quantized alike, so that `cat_rows` can join them."""
        types, other_types = ({name: each.dtype for name, each in one.tensors.items()} for one in (self, other))
        return self.scheme == other.scheme and types == other_types

    def _with(self, tensors: dict[str, Tensor]) -> "QuantizedWeight":
        return replace(self, **tensors)  # type: ignore[arg-type]


Weight: TypeAlias = Tensor | QuantizedWeight
"""A linear layer's matrix before it is packed."""


def cat_rows(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The rows of these weights, one after another."""
    first = weights[0]
    if not all(first.joins(other) for other in weights):
        raise ValueError("weights that are quantized differently cannot be joined")
    joined = {
        name: torch.cat([_as_bits(each.tensors[name]) for each in weights]).view(tensor.dtype)
        for name, tensor in first.tensors.items()
    }
    return first._with(joined)


def _decode(values: Tensor, value_type: ValueType) -> Tensor:
    """The numbers that these bytes encode, in float32."""
    if value_type.per_byte == 1:
        dtypes = {ValueType.FP8_E4M3: torch.float8_e4m3fn, ValueType.FP8_E5M2: torch.float8_e5m2}
        return values.view(dtypes.get(value_type, torch.int8)).float()
    nibbles = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    if value_type is ValueType.INT4:
        return nibbles.float()
    table = torch.tensor([sign * size for sign in (1, -1) for size in E2M1], device=values.device)
    return table[nibbles.int()]


def _as_bits(tensor: Tensor) -> Tensor:
    """An 8-bit tensor as uint8, since torch has few operations on its 8-bit floats."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
