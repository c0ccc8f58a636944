"""A quantized weight in a checkpoint's files, whatever its format."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType
from pdserve.models.quantization.stored_tensor import StoredTensor

WORD_COLUMNS = 8  # the most values that any format packs into one element
REPEATED_GROUP = 128
"""The kernels take zeros and 4-bit integers only by groups, so a scale for a whole row is repeated this often."""


@dataclass(frozen=True)
class MatrixSlice:
    """The rows and columns of one matrix in a stack. Its columns start on a group and on a packed word."""

    index: tuple[int, ...]
    rows: range
    columns: range

    def column_units(self, size: int) -> range:
        """The groups or words of this many columns that it touches."""
        return covering(self.columns, size)


class QuantizedTensor(ABC):
    """A matrix, or a stack of them, of shape (..., out_features, in_features). It is made from headers alone."""

    shape: tuple[int, ...]
    scheme: QuantScheme
    scales: StoredTensor
    has_zeros: bool
    has_row_scales: bool
    order: StoredTensor | None = None  # each column's group, where the format stores that

    @abstractmethod
    def _read(self, matrix_slice: MatrixSlice) -> QuantizedWeight:
        """A copy of this part, unchecked."""

    def unpadded_shape(self) -> tuple[int, ...]:
        """The shape without the columns that only fill a row's last word."""
        return self.shape

    def transposed(self) -> "QuantizedTensor":
        """The reader for a layer whose unquantized weight is (in, out). Formats that pack values transpose it first."""
        return self

    def largest(self) -> float:
        """A bound on the weights' magnitude, from the scales alone."""
        return float(as_scales(self.scales.read()).float().abs().max()) * self.scheme.value_type.largest

    @property
    def nbytes(self) -> int:
        """The size of the whole as `QuantizedWeight`s."""
        value_type, group_size = self.scheme
        *rows, columns = self.shape
        row_bytes = math.ceil(columns / value_type.per_byte) + 4 * self.has_row_scales
        if group_size:
            row_bytes += math.ceil(columns / group_size) * (self.scales.itemsize + self.has_zeros)
        return math.prod(rows) * row_bytes

    def aligned_slice(self, index: tuple[int, ...], rows: range, columns: range) -> MatrixSlice:
        """The smallest slice that holds these columns."""
        start = columns.start - columns.start % math.lcm(self.scheme.group_size or 1, WORD_COLUMNS)
        stop = min(columns.stop + -columns.stop % WORD_COLUMNS, self.shape[-1])
        return MatrixSlice(index, rows, range(start, stop))

    def read(self, matrix_slice: MatrixSlice) -> QuantizedWeight:
        """This part of the weight. It refuses numbers that are not finite."""
        weight = self._read(matrix_slice)
        for scales in (weight.group_scales, weight.row_scales):
            if scales is not None and not scales.float().isfinite().all():
                raise StartupError(f"the checkpoint is damaged: {self.scales.key} gives scales that are not finite")
        if _has_non_finite_values(weight):
            raise StartupError(f"the checkpoint is damaged: the weight of {self.scales.key} has NaN or infinite values")
        return weight

    def check_column_order(self, group_size: int | None) -> None:
        """Refuses a `g_idx` that scatters groups over a row. compressed-tensors fills an unused one with -1."""
        if self.order is None:
            return
        groups = self.order.read().flatten()
        in_order = torch.arange(len(groups)) // (group_size or len(groups))
        if not ((groups == in_order).all() or (groups == -1).all()):
            raise StartupError(f"{self.order.key} reorders the groups (desc_act or actorder), which is not supported")


def covering(indices: range, size: int) -> range:
    """The runs of `size` indices that these touch."""
    return range(indices.start // size, math.ceil(indices.stop / size))


def as_scales(stored: Tensor) -> Tensor:
    """Scales in their own type: those that are stored as bytes are powers of two."""
    return stored.view(torch.float8_e8m0fnu) if stored.dtype is torch.uint8 else stored


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned 4-bit or 8-bit fields along the last dimension of 32-bit words, lowest first, as uint8."""
    fields = copy_of(words).view(torch.uint8)
    return fields if bits == 8 else torch.stack([fields & 15, fields >> 4], dim=-1).flatten(-2)


def from_unsigned(fields: Tensor, bits: int) -> Tensor:
    """Unsigned values or zeros, as `QuantizedWeight` holds them: 4 bits stay unsigned, and 8 bits are signed."""
    return fields if bits == 4 else fields ^ 0x80


def copy_of(tensor: Tensor) -> Tensor:
    """A contiguous copy, which does not keep a file mapped."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _has_non_finite_values(weight: QuantizedWeight) -> bool:
    lowest_code = {ValueType.FP8_E4M3: 0x7F, ValueType.FP8_E5M2: 0x7C}.get(weight.scheme.value_type)
    if lowest_code is None or not weight.values.numel():
        return False
    largest_positive = int(weight.values.view(torch.int8).max())
    largest_negative = int(weight.values.max()) - 0x80
    return max(largest_positive, largest_negative) >= lowest_code
