"""Weights whose values lie row by row: FP8, INT8, MXFP4, NVFP4, and compressed-tensors' packed integers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType
from pdserve.models.quantization.block_scales import BlockGrid, match_scheme
from pdserve.models.quantization.quantized_tensor import (
    REPEATED_GROUP,
    MatrixSlice,
    QuantizedTensor,
    as_scales,
    copy_of,
    covering,
    from_unsigned,
    unpack_words,
)
from pdserve.models.quantization.schemes import NVFP4_BLOCK, DeclaredScheme, StorageFormat
from pdserve.models.quantization.stored_tensor import EXPONENT_TYPES, FLOAT_TYPES, StoredTensor

STORAGE_FORMATS = {
    "F8_E4M3": StorageFormat.FP8,
    "F8_E5M2": StorageFormat.FP8,
    "I8": StorageFormat.INT8,
    "U8": StorageFormat.FP4,
    "I32": StorageFormat.PACKED_INT,
}
"""The storage format that each stored type of values means."""
FP8_VALUE_TYPES = {"F8_E4M3": ValueType.FP8_E4M3, "F8_E5M2": ValueType.FP8_E5M2}
MXFP4_GROUP_BYTES = 16


class RowMajorTensor(QuantizedTensor):
    """`parts` are the weight's tensors by role (see `readers.py`), and `schemes` those declared for its format."""

    def __init__(self, parts: dict[str, StoredTensor], schemes: Sequence[DeclaredScheme]) -> None:
        self._parts = parts
        self._values = parts.get("values") or parts["blocks"]
        self.scales = parts["scales"]
        self.order = parts.get("order")
        self._declared, self._grid = match_scheme(schemes, [self._shape_under(each) for each in schemes], self.scales)
        self.shape = self._grid.shape
        self.has_zeros = "zeros" in parts and not all(each.symmetric for each in schemes)
        if "zeros" not in parts and self._declared._replace(symmetric=True) not in schemes:
            raise StartupError(f"the asymmetric weight {self._values.key} lacks its weight_zero_point")

        integers = ValueType.INT4 if self._declared.bits == 4 else ValueType.INT8
        is_fp4 = self._declared.storage is StorageFormat.FP4
        value_type = ValueType.FP4_E2M1 if is_fp4 else FP8_VALUE_TYPES.get(self._values.dtype, integers)
        group_size = self._declared.block[1]
        if group_size is None and (self.has_zeros or value_type is ValueType.INT4):
            group_size = REPEATED_GROUP
        self.scheme = QuantScheme(value_type, group_size)
        self._is_nvfp4 = is_fp4 and self._declared.block == NVFP4_BLOCK
        self.has_row_scales = group_size is None or self._is_nvfp4
        self._check_scales()
        self._check_zeros()

    def unpadded_shape(self) -> tuple[int, ...]:
        if "shape" not in self._parts:
            return self.shape
        stored = self._parts["shape"]
        shape = tuple(stored.read().flatten().tolist())
        if shape[:-1] != self.shape[:-1] or not 0 <= self.shape[-1] - shape[-1] < self._per_element(self._declared):
            raise StartupError(f"{stored.key} is {shape}, but {self._values.key} holds a weight of {self.shape}")
        return shape

    def transposed(self) -> QuantizedTensor:
        if self._per_element(self._declared) > 1:
            return self
        if self.has_zeros:
            raise StartupError(f"{self._values.key} is asymmetric and stored as (in, out), which is not supported")
        return _TransposedTensor(self, group_size=self._declared.block[0])

    def largest(self) -> float:
        return super().largest() * float(self._global_scales().abs().max())

    def read_scales(self, matrix_slice: MatrixSlice, group_size: int | None) -> Tensor:
        """The scale of each row and each group of this size."""
        return as_scales(self._grid.read(self.scales, matrix_slice, group_size))

    def read_values(self, matrix_slice: MatrixSlice) -> Tensor:
        """The slice's bytes as they are stored."""
        matrix = (range(each, each + 1) for each in matrix_slice.index)
        per_element = MXFP4_GROUP_BYTES * 2 if "blocks" in self._parts else self._per_element(self._declared)
        stored = self._values.read(*matrix, matrix_slice.rows, matrix_slice.column_units(per_element))
        values = copy_of(stored).view(torch.uint8).flatten(0, len(matrix_slice.index)).flatten(1)
        return values[:, : len(matrix_slice.column_units(self.scheme.value_type.per_byte))]

    def _read(self, matrix_slice: MatrixSlice) -> QuantizedWeight:
        self.check_column_order(self._declared.block[1])
        values = self.read_values(matrix_slice)
        if self._declared.storage is StorageFormat.PACKED_INT:
            values = from_unsigned(values, self._declared.bits)
        weight = QuantizedWeight(self.scheme, len(matrix_slice.columns), values, zeros=self._read_zeros(matrix_slice))
        scales = self.read_scales(matrix_slice, self.scheme.group_size)
        if self.scheme.group_size is None:
            return replace(weight, row_scales=scales.float().flatten())
        if not self._is_nvfp4:
            return replace(weight, group_scales=scales)
        global_scale = self._global_scales()[matrix_slice.index]
        return replace(weight, group_scales=scales, row_scales=global_scale.repeat(len(matrix_slice.rows)))

    def _read_zeros(self, matrix_slice: MatrixSlice) -> Tensor | None:
        """The zeros of an asymmetric weight. A symmetric one may store them too, and then they must be 0."""
        stored = self._parts.get("zeros")
        if stored is None:
            return None
        if stored.dtype == "I32":
            zeros = self._read_packed_zeros(stored, matrix_slice)
        else:
            zeros = self._grid.read(stored, matrix_slice, self.scheme.group_size)
        if self.has_zeros:
            return zeros + 8 if self.scheme.value_type is ValueType.INT4 else zeros
        if zeros.float().any():
            raise StartupError(f"config.json says that the weights are symmetric, but {stored.key} is not all 0")
        return None

    def _read_packed_zeros(self, stored: StoredTensor, matrix_slice: MatrixSlice) -> Tensor:
        """Signed zeros, from words that each hold those of several rows."""
        bits = self._declared.bits
        per_word = 32 // bits
        words = replace(matrix_slice, rows=covering(matrix_slice.rows, per_word))
        packed = self._packed_zero_grid().read(stored, words, self.scheme.group_size)
        unsigned = unpack_words(packed.T, bits).T.narrow(0, matrix_slice.rows.start % per_word, len(matrix_slice.rows))
        return unsigned.short().sub(2 ** (bits - 1)).to(torch.int8).contiguous()

    def _packed_zero_grid(self) -> BlockGrid:
        *stack, rows, columns = self.shape
        num_words = len(covering(range(rows), 32 // self._declared.bits))
        return replace(self._grid, shape=(*stack, num_words, columns))

    def _global_scales(self) -> Tensor:
        """What multiplies each matrix of the stack. ModelOpt stores that, and compressed-tensors its inverse."""
        stack = self.shape[:-2]
        if not self._is_nvfp4:
            return torch.ones(stack)
        if "multiplier" in self._parts:
            scales = self._parts["multiplier"].read().float()
        else:
            divisors = self._parts["divisor"].read().float()
            scales = divisors.reciprocal().where(divisors.isfinite(), torch.nan)
        return scales.reshape(stack if scales.numel() > 1 else ()).expand(stack)

    def _per_element(self, scheme: DeclaredScheme) -> int:
        """How many values each stored element holds."""
        return 8 * self._values.itemsize // scheme.bits

    def _shape_under(self, scheme: DeclaredScheme) -> tuple[int, ...]:
        shape = self._values.shape
        if "blocks" in self._parts:  # (expert, out_features, group, byte)
            if len(shape) != 4 or shape[-1] != MXFP4_GROUP_BYTES or self._values.dtype != "U8":
                raise StartupError(f"the tensor {self._values.key} {shape} is not MXFP4 blocks")
            shape = (*shape[:2], shape[2] * shape[3])
        if len(shape) < 2 or 0 in shape:
            raise StartupError(f"the quantized tensor {self._values.key} has shape {shape}, which is not a matrix's")
        return (*shape[:-1], shape[-1] * self._per_element(scheme))

    def _check_scales(self) -> None:
        scale_types: tuple[str, ...]
        if self._is_nvfp4:
            kind, scale_types = "NVFP4", ("F8_E4M3", *FLOAT_TYPES)
        elif self._declared.storage is StorageFormat.FP4:
            kind, scale_types = "MXFP4", EXPONENT_TYPES
        elif self._declared.storage is StorageFormat.FP8:
            kind, scale_types = "FP8", FLOAT_TYPES + EXPONENT_TYPES
        else:
            kind, scale_types = "integer", FLOAT_TYPES
        if self.scales.dtype not in scale_types:
            raise StartupError(f"the tensor {self.scales.key} is {self.scales.dtype}, so it is not {kind} scales")

        found = [self._parts[role] for role in ("multiplier", "divisor") if role in self._parts]
        if self._is_nvfp4 and len(found) != 1:
            raise StartupError(f"the NVFP4 weight {self._values.key} needs one weight_scale_2 or weight_global_scale")
        for tensor in found:
            sizes = [size for size in tensor.shape if size != 1]
            suits = sizes in ([], list(self.shape[:-2])) and tensor.dtype in FLOAT_TYPES
            if not (self._is_nvfp4 and suits):
                raise StartupError(f"{tensor.key} ({tensor.dtype}, {tensor.shape}) does not suit its {kind} weight")

    def _check_zeros(self) -> None:
        zeros = self._parts.get("zeros")
        if zeros is None:
            return
        if zeros.dtype == "I32":
            suits = self._declared.block[0] == 1 and self._packed_zero_grid().suits(zeros)
        else:
            suits = self._grid.suits(zeros) and (zeros.dtype == "I8" or not self.has_zeros)
        if not suits:
            raise StartupError(f"{zeros.key} ({zeros.dtype}, {zeros.shape}) does not suit a weight of {self.shape}")


class _TransposedTensor(QuantizedTensor):
    """8-bit values that are stored as (..., in_features, out_features). Their blocks' heights are the groups."""

    def __init__(self, stored: RowMajorTensor, group_size: int | None) -> None:
        self._stored = stored
        *stack, in_features, out_features = stored.shape
        self.shape = (*stack, out_features, in_features)
        self.scheme = QuantScheme(stored.scheme.value_type, group_size)
        self.scales = stored.scales
        self.has_zeros = False
        self.has_row_scales = group_size is None

    def _read(self, matrix_slice: MatrixSlice) -> QuantizedWeight:
        swapped = MatrixSlice(matrix_slice.index, matrix_slice.columns, matrix_slice.rows)
        weight = QuantizedWeight(self.scheme, len(matrix_slice.columns), copy_of(self._stored.read_values(swapped).T))
        group_starts = matrix_slice.columns[:: self.scheme.group_size or len(matrix_slice.columns)]
        scales = self._stored.read_scales(replace(swapped, rows=group_starts), group_size=1).T
        if self.scheme.group_size is None:
            return replace(weight, row_scales=scales.float().flatten())
        return replace(weight, group_scales=copy_of(scales))
