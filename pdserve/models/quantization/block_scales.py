"""Scales or zeros that each cover a block of a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.models.quantization.quantized_tensor import MatrixSlice, covering
from pdserve.models.quantization.schemes import BY_TENSOR, DeclaredScheme
from pdserve.models.quantization.stored_tensor import StoredTensor


@dataclass(frozen=True)
class BlockGrid:
    """How a weight of `shape` is divided into blocks of `sides`. Blocks at the edges may be short."""

    shape: tuple[int, ...]
    sides: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks along each dimension."""
        return tuple(math.ceil(size / side) for size, side in zip(self.shape, self.sides, strict=True))

    def suits(self, tensor: StoredTensor) -> bool:
        """Whether the tensor has an entry for each block. Exporters add and drop dimensions of size 1."""
        return [size for size in self.counts if size != 1] == [size for size in tensor.shape if size != 1]

    def read(self, tensor: StoredTensor, matrix_slice: MatrixSlice, group_size: int | None) -> Tensor:
        """The entry for each row and each group of the slice. Only the blocks that it touches are read."""
        cuts = (*(range(each, each + 1) for each in matrix_slice.index), matrix_slice.rows, matrix_slice.columns)
        blocks = [covering(cut, side) for cut, side in zip(cuts, self.sides, strict=True)]
        wanted = (cut for cut, count in zip(blocks, self.counts, strict=True) if count != 1)
        entries = tensor.read(*(range(1) if size == 1 else next(wanted) for size in tensor.shape))
        *_, row_blocks, column_blocks = blocks
        *_, height, width = self.sides
        entries = entries.reshape(len(row_blocks), len(column_blocks))

        rows = torch.arange(matrix_slice.rows.start, matrix_slice.rows.stop, matrix_slice.rows.step)
        group_starts = torch.arange(matrix_slice.columns.start, matrix_slice.columns.stop, group_size or self.shape[-1])
        bits = entries.view(torch.uint8) if entries.itemsize == 1 else entries  # torch cannot index 8-bit floats
        bits = bits.index_select(0, rows // height - row_blocks.start)
        if width != group_size:
            bits = bits.index_select(1, group_starts // width - column_blocks.start)
        return bits.view(entries.dtype)


def match_scheme(
    schemes: Sequence[DeclaredScheme], shapes: Sequence[tuple[int, ...]], scales: StoredTensor
) -> tuple[DeclaredScheme, BlockGrid]:
    """The scheme whose blocks these scales are for. `shapes` has the weight's shape under each scheme."""
    matches = []
    for scheme, shape in zip(schemes, shapes, strict=True):
        *stack, rows, columns = shape
        height, width = scheme.block
        grids = [BlockGrid(shape, (*(1 for _ in stack), height or rows, width or columns))]
        if scheme.block == BY_TENSOR:
            grids.append(BlockGrid(shape, shape))  # one scale for a whole stack
        matches += [(scheme, grid) for grid in grids if grid.suits(scales)]
    matches = [(scheme, grid) for scheme, grid in matches if grid.counts == scales.shape] or matches

    meanings = {(grid.shape, tuple(map(min, grid.sides, grid.shape))) for _, grid in matches}
    if len(meanings) == 1:
        return matches[0]
    blocks = " or ".join(f"{height or 'all'} x {width or 'all'}" for height, width in (each.block for each in schemes))
    problem = "is ambiguous for" if matches else "does not suit"
    raise StartupError(
        f"the tensor {scales.key} has shape {scales.shape}, which {problem} a weight of {shapes[0]} "
        f"with a scale for each block of {blocks}"
    )
