"""Rotary position embeddings (RoPE), and the scalings by which configs extend their context."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels

RopeParameters = dict[str, Any]
"""A config's `rope_parameters`."""

TRAINED_LENGTH = "original_max_position_embeddings"


class RotaryEmbedding:
    """A model's RoPE frequencies. Calling it gives a batch's cosines and sines, which the attention kernels apply."""

    def __init__(
        self, kernels: Kernels, parameters: RopeParameters, head_dim: int, max_positions: int, *, partial: bool = False
    ) -> None:
        """`partial` is for families that rotate only the first `partial_rotary_factor` of a head."""
        rope_type = parameters["rope_type"]
        if rope_type not in ROPE_TYPES:
            raise StartupError(f"RoPE type {rope_type!r} is not supported; {', '.join(ROPE_TYPES)} are")
        params = {name: value for name, value in parameters.items() if value is not None}
        fraction = params.get("partial_rotary_factor", 1.0)
        if rope_type == "proportional":  # its pairs span the whole head, and some stand still
            fraction = 1.0
            params.setdefault("factor", 1.0)
        rotary_dim = _rotary_dim(head_dim, fraction, partial)
        trained_length = params.setdefault(TRAINED_LENGTH, max_positions)
        factor = params.setdefault("factor", max_positions / trained_length)
        try:
            unscaled = 1.0 / params["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
            inv_freq, scale = ROPE_TYPES[rope_type](unscaled, params)
        except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
            raise StartupError(f"the parameters of RoPE type {rope_type!r} are not valid: {error!r}") from error
        if rope_type in ("yarn", "longrope"):
            scale = params.get("attention_factor", scale)

        self._kernels = kernels
        self.inv_freq = inv_freq.to(kernels.device, torch.float32)
        self.scale: float = scale  # of the cosines and sines

        # Past these, dynamic RoPE and LongRoPE change the angles of earlier tokens, whose keys are already cached.
        changes_factors = rope_type == "longrope" and params["short_factor"] != params.get("long_factor")
        self.max_positions: int = trained_length if changes_factors else max_positions
        if rope_type == "yarn":
            self.max_positions = max(max_positions, int(trained_length * factor))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        return self._kernels.rope_cos_sin(batch.positions, self.inv_freq, self.scale)


def _rotary_dim(head_dim: int, fraction: float, may_be_partial: bool) -> int:
    """How many of a head's dimensions are rotated."""
    if fraction != 1.0 and not (may_be_partial and 0 < fraction < 1):
        raise StartupError(f"partial_rotary_factor {fraction} is not supported for this model")
    rotary_dim = int(head_dim * fraction)
    if rotary_dim % 2 or not rotary_dim:
        raise StartupError(f"RoPE turns pairs, so it cannot turn {rotary_dim} dimensions of a head")
    return rotary_dim


def _interpolate(inv_freq: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """Slows each frequency by `factor` where its ramp is 1, not at all where it is 0, and blends between."""
    return torch.lerp(inv_freq, inv_freq / factor, ramp.clamp(0, 1))


def _llama3(inv_freq: Tensor, params: RopeParameters) -> tuple[Tensor, float]:
    """Slows the frequencies that complete few rotations within the context that the model was trained on."""
    rotations = inv_freq * params[TRAINED_LENGTH] / math.tau
    ramp = (params["high_freq_factor"] - rotations) / (params["high_freq_factor"] - params["low_freq_factor"])
    return _interpolate(inv_freq, params["factor"], ramp), 1.0


def _yarn(inv_freq: Tensor, params: RopeParameters) -> tuple[Tensor, float]:
    """Like `_llama3`, but with a ramp that is linear in the pair's index, and with a larger scale."""
    num_pairs = len(inv_freq)

    def pair_with(rotations: float) -> float:
        """The index of the pair that completes this many rotations within the trained length."""
        return num_pairs * math.log(params[TRAINED_LENGTH] / (rotations * math.tau), params["rope_theta"])

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, params["factor"]))

    low = pair_with(params.get("beta_fast") or 32)
    high = pair_with(params.get("beta_slow") or 1)
    if params.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    ramp = (torch.arange(num_pairs) - low) / (high - low or 1e-3)

    scale = mscale(1)
    if params.get("mscale") and params.get("mscale_all_dim"):
        scale = mscale(params["mscale"]) / mscale(params["mscale_all_dim"])
    return _interpolate(inv_freq, params["factor"], ramp), scale


def _longrope(inv_freq: Tensor, params: RopeParameters) -> tuple[Tensor, float]:
    """Only the short factors apply. For a longer context, `read_config` puts the long ones in their place."""
    scale = math.sqrt(1 + math.log(max(1, params["factor"]), params[TRAINED_LENGTH]))
    return inv_freq / torch.tensor(params["short_factor"]), scale


def _proportional(inv_freq: Tensor, params: RopeParameters) -> tuple[Tensor, float]:
    """Only the fastest `partial_rotary_factor` of the pairs turn."""
    fraction = params.get("partial_rotary_factor", 1.0)
    if not 0 <= fraction <= 1:
        raise ValueError(f"partial_rotary_factor {fraction} is not between 0 and 1")
    turns = torch.arange(len(inv_freq)) < int(fraction * len(inv_freq))
    return inv_freq * turns / params["factor"], 1.0


ROPE_TYPES: dict[str, Callable[[Tensor, RopeParameters], tuple[Tensor, float]]] = {
    "default": lambda inv_freq, _: (inv_freq, 1.0),
    "dynamic": lambda inv_freq, _: (inv_freq, 1.0),
    "linear": lambda inv_freq, params: (inv_freq / params["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
"""For each `rope_type`, a function from the unscaled frequencies to the scaled ones and the cosines' scale."""
