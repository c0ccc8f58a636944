"""Rotary position embeddings, and the ways in which configs stretch them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import ForwardBatch, Kernels

RopeParameters = dict[str, Any]
ORIGINAL = "original_max_position_embeddings"


class RotaryEmbedding:
    def __init__(
        self, kernels: Kernels, parameters: RopeParameters, dim: int, max_positions: int, *, partial: bool = False
    ) -> None:
        """`partial` is for families that turn only the first `partial_rotary_factor` of a head."""
        kind = parameters["rope_type"]
        if kind not in ROPE_TYPES:
            raise StartupError(f"RoPE type {kind!r} is not supported; {', '.join(ROPE_TYPES)} are")
        given = {name: value for name, value in parameters.items() if value is not None}
        share = given.get("partial_rotary_factor", 1.0)
        if share != 1.0 and not (partial and 0 < share < 1):
            raise StartupError(f"partial_rotary_factor {share} is not supported for this model")
        dim = int(dim * share)
        if dim % 2 or not dim:
            raise StartupError(f"RoPE turns pairs, so it cannot turn {dim} dimensions of a head")
        trained = given.setdefault(ORIGINAL, max_positions)
        factor = given.setdefault("factor", max_positions / trained)
        self._kernels = kernels
        try:
            plain = 1.0 / given["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
            frequencies, scale = ROPE_TYPES[kind](plain, given)
        except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
            raise StartupError(f"the parameters of RoPE type {kind!r} are not valid: {error!r}") from error
        self.inv_freq = frequencies.to(kernels.device, torch.float32)
        self.scale: float = given.get("attention_factor", scale) if kind in ("yarn", "longrope") else scale

        # Past these, dynamic RoPE and LongRoPE change the angles of earlier tokens, whose keys are already stored.
        self.max_positions: int = trained if kind == "longrope" else max_positions
        if kind == "yarn":
            self.max_positions = max(max_positions, int(trained * factor))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        return self._kernels.rope_cos_sin(batch.positions, self.inv_freq, self.scale)


def _stretch(plain: Tensor, factor: float, share: Tensor) -> Tensor:
    """Slow each frequency by `factor` where its share is 1, not at all where it is 0, and blend between."""
    return torch.lerp(plain, plain / factor, share.clamp(0, 1))


def _llama3(plain: Tensor, p: RopeParameters) -> tuple[Tensor, float]:
    turns = plain * p[ORIGINAL] / math.tau  # within the context that the model was trained on
    share = (p["high_freq_factor"] - turns) / (p["high_freq_factor"] - p["low_freq_factor"])
    return _stretch(plain, p["factor"], share), 1.0


def _yarn(plain: Tensor, p: RopeParameters) -> tuple[Tensor, float]:
    def pair_that_turns(turns: float) -> float:
        return len(plain) * math.log(p[ORIGINAL] / (turns * math.tau), p["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, p["factor"]))

    first, last = pair_that_turns(p.get("beta_fast") or 32), pair_that_turns(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    share = (torch.arange(len(plain)) - first) / (last - first or 1e-3)
    scale = gain(p["mscale"]) / gain(p["mscale_all_dim"]) if p.get("mscale") and p.get("mscale_all_dim") else gain(1)
    return _stretch(plain, p["factor"], share), scale


def _longrope(plain: Tensor, p: RopeParameters) -> tuple[Tensor, float]:
    return plain / torch.tensor(p["short_factor"]), math.sqrt(1 + math.log(max(1, p["factor"]), p[ORIGINAL]))


ROPE_TYPES: dict[str, Callable[[Tensor, RopeParameters], tuple[Tensor, float]]] = {
    "default": lambda plain, _: (plain, 1.0),
    "dynamic": lambda plain, _: (plain, 1.0),
    "linear": lambda plain, p: (plain / p["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
