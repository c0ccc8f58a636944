"""The ways in which safetensors files hold a weight. Each reads a cut of it, and widens only that."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pdserve.errors import StartupError

FLOAT_TYPES = ("F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_TYPES = ("U8", "F8_E8M0")
SCALED_ROWS = 1024  # whose scales are spread out at once
GROUP = 32  # MXFP4 values that share an exponent
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, *cuts: range) -> Tensor:
        # Opened for each tensor: a file that stays mapped would count as a second copy of the weights.
        with safe_open(self.path, "pt") as file:
            where = tuple(slice(cut.start, cut.stop) for cut in cuts)
            tensor: Tensor = file.get_slice(self.key)[where] if where else file.get_tensor(self.key)
        return tensor


class Fp8Tensor:
    """Values times a scale for each block, each row or each whole matrix. Blocks at the edges may be short."""

    def __init__(self, values: StoredTensor, scales: StoredTensor, block: tuple[int, ...] | None) -> None:
        self._values, self._scales, self.shape = values, scales, values.shape
        if len(self.shape) < 2 or scales.dtype not in FLOAT_TYPES + EXPONENT_TYPES:
            raise StartupError(f"FP8 is not supported for {values.key} {self.shape} with scales in {scales.dtype}")
        *stack, rows, columns = self.shape
        blocks = [(*[1] * len(stack), *sides) for sides in (block, (1, columns), (rows, columns)) if sides]
        for sides in (*blocks, self.shape):
            grid = [-(-size // side) for size, side in zip(self.shape, sides, strict=True)]
            if [size for size in grid if size > 1] == [size for size in scales.shape if size > 1]:
                self._block, self._grid = sides, grid
                return
        raise StartupError(
            f"the tensor {scales.key} has shape {scales.shape}, which does not suit a weight of {self.shape} "
            f"with weight_block_size {block}"
        )

    def read(self, *cuts: range) -> Tensor:
        scales = self._scales.read().view(self._grid)
        blocks = [torch.arange(cut.start, cut.stop) // side for cut, side in zip(cuts, self._block, strict=True)]
        scales = _powers(scales) if self._scales.dtype in EXPONENT_TYPES else scales.float()
        for axis, chosen in enumerate(blocks):
            if axis != len(cuts) - 2 and self._grid[axis] > 1:
                scales = scales.index_select(axis, chosen)
        weight = self._values.read(*cuts).float()
        for rows, chosen in zip(weight.split(SCALED_ROWS, -2), blocks[-2].split(SCALED_ROWS), strict=True):
            rows *= scales.index_select(-2, chosen)
        return weight


class Mxfp4Tensor:
    """gpt-oss's experts: two values a byte along the inputs, presented as (expert, inputs, outputs)."""

    def __init__(self, blocks: StoredTensor, scales: StoredTensor) -> None:
        sound = blocks.dtype == "U8" and scales.dtype in EXPONENT_TYPES and len(scales.shape) == 3
        if not sound or blocks.shape != (*scales.shape, GROUP // 2):
            raise StartupError(f"the tensors {blocks.key} and {scales.key} are not MXFP4 blocks and their scales")
        experts, outputs, groups = scales.shape
        self._blocks, self._scales, self.shape = blocks, scales, (experts, groups * GROUP, outputs)

    def read(self, *cuts: range) -> Tensor:
        """In bfloat16, which holds every value exactly."""
        experts, inputs, outputs = cuts
        groups = range(inputs.start // GROUP, math.ceil(inputs.stop / GROUP))
        values = torch.tensor([sign * size for sign in (1, -1) for size in E2M1], dtype=torch.bfloat16)
        pairs = torch.cartesian_prod(values, values).flip(1).view(torch.int32).numpy()[:, 0]  # low four bits first
        weight = torch.from_numpy(pairs[self._blocks.read(experts, outputs, groups).numpy()]).view(torch.bfloat16)
        weight *= _powers(self._scales.read(experts, outputs, groups)).bfloat16()[..., None]
        return weight.flatten(2).narrow(2, inputs.start % GROUP, len(inputs)).transpose(1, 2)


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
