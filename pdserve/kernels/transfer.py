"""What a hand-over computes on the KV cache: a checksum that a device can take in parallel, and packing.

The checksum is a sum, modulo 2**64, over the little-endian 32-bit words of each layer's bytes in plan order. Each
word is multiplied by `key` of its column and `key` of its row, in rows of `ROW_WORDS`. Keys are odd, so any one
changed word changes the sum. It is linear, so a piece may end anywhere, even within a word.

An int8 row is its values and then a bfloat16 scale. A number that is too large for the wire's type, or for the
receiver's pool, becomes NaN.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Int64Array = NDArray[np.int64]

ROW_WORDS = 2048
ROW_BYTES = 4 * ROW_WORDS
INT8_MARGIN = 1 + 2**-7  # by which a row's scale is raised before it is rounded, so that no value passes 127
MIN_INT8_SCALE = 2.0**-126
MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def key(number: Int64Array) -> Int64Array:
    """The odd multiplier of a column or a row. Column c has the number c + 1, and row r `first_row` + r."""
    number = number * MIXERS[0]
    number = (number ^ number >> 32) * MIXERS[1]
    number = (number ^ number >> 29) * MIXERS[0]
    return number ^ number >> 32 | 1


def first_row(layers: Int64Array) -> Int64Array:
    """The number of each layer's first row in the checksum."""
    return (layers + 1) << 32


class ChecksumSpans(NamedTuple):
    """The same pieces of several layers, which continue each layer's bytes from `position`."""

    layers: Int64Array
    bases: Int64Array  # of each layer in memory
    offsets: Int64Array  # of each piece from there
    lengths: Int64Array
    position: int


class TransferKernels(ABC):
    """The kernels of a hand-over. They run on the current stream, and do not wait for it.

    Numbers and indices are on the host.
    """

    @abstractmethod
    def checksum(self, memory: Tensor, spans: ChecksumSpans, total: Tensor) -> None:
        """Adds the checksum of these spans of `memory`, which is bytes, to `total`, which is one int64."""

    @abstractmethod
    def pack(self, rows: Tensor, numbers: Tensor, wire: str, out: Tensor) -> None:
        """Converts the rows with these numbers to the `wire` type. `out` is bytes, as many as they take."""

    @abstractmethod
    def unpack(self, state: Tensor, pages: Tensor, wire: str) -> None:
        """Converts, in place, the packed rows at the front of these pages of (layer, page, row, dimension)."""
