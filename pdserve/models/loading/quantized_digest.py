"""The digest of a quantized weight's shard, from its values, scales and zeros as they are: see `digest.py`.

A word of values, or a scale, may span two shards. It counts in the one that has its first column.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.kernels.quantized import QuantizedWeight
from pdserve.models.loading.digest import shard_digest
from pdserve.models.quantization.quantized_tensor import MatrixSlice

UNSIGNED_TYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def quantized_digest(name: str, weight: QuantizedWeight, matrix_slice: MatrixSlice, columns: range) -> dict[str, int]:
    """The hashes of these columns of a weight. `weight` holds the `matrix_slice` around them."""
    value_type, group_size = weight.scheme
    matrix = [range(each, each + 1) for each in matrix_slice.index]
    digests: dict[str, int] = {}

    def add(part: str, entries: Tensor, first_entry: int, owned: range) -> None:
        """Hashes the entries of each row that the shard owns. Those in `entries` start at `first_entry`."""
        bits = entries.view(UNSIGNED_TYPES[entries.itemsize]).numpy()
        bits = bits[:, owned.start - first_entry : owned.stop - first_entry]
        label = f"{name} {value_type.name} {group_size} {part} {entries.dtype}"
        digests.update(shard_digest(label, [*matrix, matrix_slice.rows, owned], bits[(None,) * len(matrix)]))

    def add_spans(part: str, entries: Tensor, span: int) -> None:
        """The same for entries that each span this many columns."""
        owned = range(math.ceil(columns.start / span), math.ceil(columns.stop / span))
        add(part, entries, matrix_slice.columns.start // span, owned)

    add_spans("values", _as_words(weight.values), 4 * value_type.per_byte)
    for part, entries in (("group_scales", weight.group_scales), ("zeros", weight.zeros)):
        if entries is not None and group_size:
            add_spans(part, entries, group_size)
    if weight.row_scales is not None:
        add("row_scales", weight.row_scales[:, None], 0, range(1 if columns.start == 0 else 0))
    return digests


def _as_words(values: Tensor) -> Tensor:
    """Rows of bytes as 32-bit words, which hash four times as fast."""
    if padding := -values.shape[1] % 4:
        values = functional.pad(values, (0, padding))
    return values.contiguous().view(torch.uint32)
