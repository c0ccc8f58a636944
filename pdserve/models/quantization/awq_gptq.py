"""AWQ's and GPTQ's weights, whose tensors have a column for each output.

| Tensor | AWQ | GPTQ |
|---|---|---|
| `qweight` | (in, out / 8) | (in / values in a word, out) |
| `qzeros` | (groups, out / 8) | (groups, out / values in a word) |
| `scales` | (groups, out) | (groups, out) |
"""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType
from pdserve.models.quantization.quantized_tensor import (
    REPEATED_GROUP,
    WORD_COLUMNS,
    MatrixSlice,
    QuantizedTensor,
    copy_of,
    covering,
    from_unsigned,
    unpack_words,
)
from pdserve.models.quantization.schemes import DeclaredScheme, StorageFormat
from pdserve.models.quantization.stored_tensor import FLOAT_TYPES, StoredTensor

log = logging.getLogger(__name__)

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


class AwqGptqTensor(QuantizedTensor):
    """`parts` are the weight's tensors by role (see `readers.py`), and `schemes` those declared for AWQ or GPTQ."""

    def __init__(self, parts: dict[str, StoredTensor], schemes: Sequence[DeclaredScheme]) -> None:
        self._values = parts["qweight"]
        if "qzeros" not in parts:
            raise StartupError(f"the weight {self._values.key} lacks its qzeros")
        self._zeros = parts["qzeros"]
        self.scales = parts["scales"]
        self.order = parts.get("order")
        self._declared = self._match(schemes)
        self.shape = self._shape_under(self._declared)
        value_type = ValueType.INT4 if self._declared.bits == 4 else ValueType.INT8
        self._group_size = self._declared.block[1] or REPEATED_GROUP
        self.scheme = QuantScheme(value_type, self._group_size)
        self.has_zeros = not self._declared.symmetric
        self.has_row_scales = False

    def _read(self, matrix_slice: MatrixSlice) -> QuantizedWeight:
        self.check_column_order(self._declared.block[1])
        bits = self._declared.bits
        if self._declared.storage is StorageFormat.AWQ:
            nibbles = self._read_outputs(self._values, matrix_slice.columns, matrix_slice.rows)
            values = copy_of((nibbles[0::2] | nibbles[1::2] << 4).T)
        else:
            words = self._values.read(matrix_slice.column_units(32 // bits), matrix_slice.rows)
            values = from_unsigned(copy_of(words.T).view(torch.uint8), bits)

        groups = matrix_slice.column_units(self._group_size)
        stored_groups = groups if self._declared.block[1] else range(1)
        scales = self.scales.read(stored_groups, matrix_slice.rows).T.expand(-1, len(groups))
        zeros = self._read_zeros(stored_groups, matrix_slice.rows).T.expand(-1, len(groups))
        if self.has_zeros:
            signed_zeros = copy_of(from_unsigned(zeros, bits)).view(torch.int8)
            return QuantizedWeight(self.scheme, len(matrix_slice.columns), values, copy_of(scales), signed_zeros)
        if (zeros != 2 ** (bits - 1)).any():
            raise StartupError(
                f"config.json says that the weights are symmetric, but {self._zeros.key} has other zeros than "
                f"{2 ** (bits - 1)} when read as {self._declared.storage}. Check its sym and checkpoint_format."
            )
        return QuantizedWeight(self.scheme, len(matrix_slice.columns), values, copy_of(scales))

    def _read_zeros(self, groups: range, outputs: range) -> Tensor:
        """Unsigned zeros, of shape (groups, outputs)."""
        zeros = self._read_outputs(self._zeros, groups, outputs)
        if self._declared.storage is not StorageFormat.GPTQ:
            return zeros
        # Version 1 stores each zero less 1, so a zero of 0 wraps around. Old quantizers let it borrow from the
        # next field, and the file does not tell whether they did.
        zeros = (zeros + 1).bitwise_and(2**self._declared.bits - 1)
        if self.has_zeros and not zeros.all():
            log.warning("%s has zeros of 0, beside which old GPTQ quantizers stored wrong ones", self._zeros.key)
        return zeros

    def _read_outputs(self, tensor: StoredTensor, stored_rows: range, outputs: range) -> Tensor:
        """Unsigned integers, from a tensor whose words each hold those of several outputs."""
        storage, bits, *_ = self._declared
        per_word = 32 // bits
        words = tensor.read(stored_rows, covering(outputs, per_word))
        fields = unpack_words(words, bits)
        if storage is StorageFormat.AWQ:
            fields = fields.unflatten(1, (-1, per_word))[:, :, AWQ_NIBBLES].flatten(1)
        return fields.narrow(1, outputs.start % per_word, len(outputs))

    def _shape_under(self, scheme: DeclaredScheme) -> tuple[int, int]:
        rows, columns = self._values.shape
        per_word = 32 // scheme.bits
        return (columns * per_word, rows) if scheme.storage is StorageFormat.AWQ else (columns, rows * per_word)

    def _match(self, schemes: Sequence[DeclaredScheme]) -> DeclaredScheme:
        """The scheme that the tensors' shapes agree with."""
        tensors = (self._values, self._zeros, self.scales)
        are_words = self._values.dtype == self._zeros.dtype == "I32"
        are_usable = are_words and self.scales.dtype in FLOAT_TYPES and len(self._values.shape) == 2
        matches = [scheme for scheme in schemes if are_usable and self._suits(scheme)]
        in_features = self._shape_under(matches[0])[1] if matches else 0
        if len({(each.storage, each.bits, min(each.block[1] or in_features, in_features)) for each in matches}) == 1:
            return min(matches, key=lambda scheme: scheme.symmetric)  # reading the zeros is always right
        found = ", ".join(f"{each.key} ({each.dtype}, {each.shape})" for each in tensors)
        declared = " or ".join(f"{each.bits} bits and group_size {each.block[1] or -1}" for each in schemes)
        problem = "are ambiguous for" if matches else "do not suit"
        raise StartupError(f"the tensors {found} {problem} {schemes[0].storage} with {declared}")

    def _suits(self, scheme: DeclaredScheme) -> bool:
        out_features, in_features = self._shape_under(scheme)
        if not in_features or (scheme.storage is StorageFormat.AWQ and in_features % WORD_COLUMNS):
            return False
        num_groups = math.ceil(in_features / (scheme.block[1] or in_features))
        num_words = math.ceil(out_features * scheme.bits / 32)
        return self.scales.shape == (num_groups, out_features) and self._zeros.shape == (num_groups, num_words)
