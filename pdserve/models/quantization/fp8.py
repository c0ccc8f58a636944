"""FP8 weights, with a scale for each block, each row or each whole matrix."""

import math

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.models.quantization.stored_tensor import EXPONENT_TYPES, FLOAT_TYPES, StoredTensor

FP8_TYPES = ("F8_E4M3", "F8_E5M2")
ROWS_AT_ONCE = 1024  # whose scales are spread out to one for each value


class Fp8Tensor:
    """An FP8 matrix, or a stack of them, with its scales. Blocks at the edges may be short."""

    def __init__(self, values: StoredTensor, scales: StoredTensor, block: tuple[int, ...] | None) -> None:
        self._values = values
        self._scales = scales
        self.shape = values.shape
        if len(self.shape) < 2 or scales.dtype not in FLOAT_TYPES + EXPONENT_TYPES:
            raise StartupError(f"FP8 is not supported for {values.key} {self.shape} with scales in {scales.dtype}")

        # The scales' shape tells what shares one: a declared block, a row, a matrix or the whole stack.
        # Exporters add and drop dimensions of size 1, so those are not compared.
        *stack, rows, columns = self.shape
        one_matrix = [1] * len(stack)
        candidates = [(*one_matrix, *sides) for sides in (block, (1, columns), (rows, columns)) if sides]
        for candidate in (*candidates, self.shape):
            grid = [math.ceil(size / side) for size, side in zip(self.shape, candidate, strict=True)]
            if [size for size in grid if size > 1] == [size for size in scales.shape if size > 1]:
                self._block = candidate
                self._grid = grid
                return
        raise StartupError(
            f"the tensor {scales.key} has shape {scales.shape}, which does not suit a weight of {self.shape} "
            f"with weight_block_size {block}"
        )

    def read(self, *shard: range) -> Tensor:
        """This range of each dimension, in float32."""
        scales = self._scales.read().view(self._grid)
        if self._scales.dtype in EXPONENT_TYPES:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float()

        # The scales are spread along every axis but the rows. Those go in pieces, so no second matrix is ever held.
        block_ids = [torch.arange(each.start, each.stop) // side for each, side in zip(shard, self._block, strict=True)]
        row_axis = len(shard) - 2
        for axis, ids in enumerate(block_ids):
            if axis != row_axis and self._grid[axis] > 1:
                scales = scales.index_select(axis, ids)
        weight = self._values.read(*shard).float()
        row_pieces = weight.split(ROWS_AT_ONCE, row_axis)
        for rows, ids in zip(row_pieces, block_ids[row_axis].split(ROWS_AT_ONCE), strict=True):
            rows *= scales.index_select(row_axis, ids)
        return weight
