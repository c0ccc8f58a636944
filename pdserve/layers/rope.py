"""Rotary position embeddings. transformers supplies the frequencies of each scaled variant."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pdserve.errors import StartupError
from pdserve.kernels.interface import Batch, Kernels


class Rope:
    def __init__(self, kernels: Kernels, config: PreTrainedConfig, dim: int) -> None:
        self._kernels = kernels
        parameters = config.rope_parameters
        kind = parameters["rope_type"]
        if parameters.get("partial_rotary_factor", 1.0) != 1.0 and kind != "proportional":
            raise StartupError(f"partial_rotary_factor is not supported for {config.model_type} models")
        if config.to_dict().get("rope_interleaved"):
            raise StartupError("rope_interleaved is not supported")
        if kind == "default":
            self._frequencies, self._scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        elif kind in ROPE_INIT_FUNCTIONS:
            self._frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise StartupError(f"RoPE type {kind!r} is not supported; default, {', '.join(ROPE_INIT_FUNCTIONS)} are")

        self.max_positions: int = config.max_position_embeddings
        if kind == "longrope":
            # Past this, LongRoPE changes the angles of earlier tokens, whose keys are already stored.
            self.max_positions = parameters["original_max_position_embeddings"]
        elif kind in ("linear", "yarn") and parameters["factor"]:
            trained = parameters.get("original_max_position_embeddings", self.max_positions)
            self.max_positions = max(self.max_positions, int(trained * parameters["factor"]))

    def __call__(self, batch: Batch) -> Tensor:
        return self._kernels.rotation(batch.positions, self._frequencies, self._scale)
