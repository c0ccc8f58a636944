"""MXFP4 weights, as gpt-oss stores its experts."""

import math

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.models.quantization.stored_tensor import EXPONENT_TYPES, StoredTensor

GROUP_SIZE = 32  # values that share an exponent
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of FP4, by their three bits


class Mxfp4Tensor:
    """Experts with two values in each byte along the inputs, presented as (expert, in_features, out_features)."""

    def __init__(self, blocks: StoredTensor, scales: StoredTensor) -> None:
        types_fit = blocks.dtype == "U8" and scales.dtype in EXPONENT_TYPES
        shapes_fit = len(scales.shape) == 3 and blocks.shape == (*scales.shape, GROUP_SIZE // 2)
        if not (types_fit and shapes_fit):
            raise StartupError(f"the tensors {blocks.key} and {scales.key} are not MXFP4 blocks and their scales")
        num_experts, out_features, num_groups = scales.shape
        self._blocks = blocks
        self._scales = scales
        self.shape = (num_experts, num_groups * GROUP_SIZE, out_features)

    def read(self, *shard: range) -> Tensor:
        """This range of each dimension, in bfloat16, which holds every value exactly."""
        experts, inputs, outputs = shard
        groups = range(inputs.start // GROUP_SIZE, math.ceil(inputs.stop / GROUP_SIZE))

        # A table gives each byte's two values as one 32-bit word, those of the low four bits first.
        values = torch.tensor([sign * size for sign in (1, -1) for size in E2M1], dtype=torch.bfloat16)
        pair_of_byte = torch.cartesian_prod(values, values).flip(1).view(torch.int32).numpy()[:, 0]
        packed = self._blocks.read(experts, outputs, groups).numpy()
        weight = torch.from_numpy(pair_of_byte[packed]).view(torch.bfloat16)

        scales = self._scales.read(experts, outputs, groups).view(torch.float8_e8m0fnu).float()
        weight *= scales.bfloat16()[..., None]
        return weight.flatten(2).narrow(2, inputs.start % GROUP_SIZE, len(inputs)).transpose(1, 2)
