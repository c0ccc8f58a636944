"""Builds a mixture of experts from any of the forms in which checkpoints hold one."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Activation, Packed
from pdserve.layers.experts import Experts
from pdserve.models.parts import require
from pdserve.models.weights import Weights

ROUTERS = ("gate", "router", "router.layer")
SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # a module for each expert
FUSED = (  # a tensor for all of them: (expert, outputs, inputs)
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

Loader = Callable[[int, range], Packed]
"""One product of one expert, with this part of its inner width."""


def experts(
    weights: Weights,
    at: str,
    hidden: int,
    inner: int,
    count: int,
    routing: Routing,
    activation: Activation = Activation.SWIGLU,
    *,
    latent: int | None = None,
    latent_bias: bool = False,
) -> Experts:
    """`at` is the module that holds the router and the experts. With `latent`, they work at that width."""
    ends = None
    if latent is not None:
        ends = (
            weights.whole(f"{at}.fc1_latent_proj", latent, hidden, bias=latent_bias),
            weights.whole(f"{at}.fc2_latent_proj", hidden, latent, bias=latent_bias and weights.place.tensor.rank == 0),
        )
    loaders = _loaders(weights, at, latent or hidden, inner, count, activation)
    return assemble(weights, at, hidden, inner, count, routing, *loaders, latent=ends)


def assemble(
    weights: Weights,
    at: str,
    hidden: int,
    inner: int,
    count: int,
    routing: Routing,
    up: Loader,
    down: Loader,
    *,
    router_bias: bool = False,
    latent: tuple[Packed, Packed] | None = None,
) -> Experts:
    _check(routing, count)
    (own, columns), kernels = weights.place.experts(count, inner), weights.kernels
    name = next((name for name in ROUTERS if f"{at}.{name}.weight" in weights.checkpoint), ROUTERS[0])
    bias = weights.read(f"{at}.{name}.bias", (count,)) if router_bias else None
    # Some 16-bit checkpoints keep the router in float32, and rounding it would choose other experts.
    router = kernels.pack(weights.read(f"{at}.{name}.weight", (count, hidden)), torch.float32, bias)
    ups, downs = (kernels.experts.stack((load(expert, columns) for expert in own), len(own)) for load in (up, down))
    return Experts(router, routing, own.start, ups, downs, latent)


def sigmoid_routing(config: SimpleNamespace, weights: Weights, at: str) -> Routing:
    """DeepSeek-V3's, which other families have taken over with its names."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    return Routing(
        config.num_experts_per_tok,
        bool(config.norm_topk_prob),
        config.routed_scaling_factor,
        sigmoid=True,
        bias=weights.floats(f"{at}.gate.e_score_correction_bias", (config.n_routed_experts,)),
        groups=config.n_group or 1,
        top_groups=config.topk_group or config.n_group or 1,
    )


def _check(routing: Routing, count: int) -> None:
    groups, kept = routing.groups, routing.top_groups
    if not 0 < kept <= groups or count % groups or (kept < groups and count < 2 * groups):
        raise StartupError(f"n_group {groups} and topk_group {kept} do not suit the model's {count} experts")
    if not 0 < (routing.top_k or 0) <= (open_to := count // groups * kept):
        raise StartupError(f"num_experts_per_tok is {routing.top_k}, but a token has {open_to} experts to choose from")


def _loaders(
    weights: Weights, at: str, width: int, inner: int, count: int, activation: Activation
) -> tuple[Loader, Loader]:
    halves, stored = 1 + activation.gated, weights.checkpoint
    fused = next((names for names in FUSED if f"{at}.{names[0]}" in stored), None)
    *ups, last = next((names for names in SEPARATE if f"{at}.experts.0.{names[-1]}.weight" in stored), SEPARATE[0])

    def read(name: str, shape: tuple[int, int], expert: int, *own: range) -> Tensor:
        if fused:
            return weights.read(f"{at}.{name}", (count, *shape), range(expert, expert + 1), *own)[0]
        return weights.read(f"{at}.experts.{expert}.{name}.weight", shape, *own)

    def up(expert: int, own: range) -> Packed:
        if fused:
            cuts = [range(half * inner + own.start, half * inner + own.stop) for half in range(halves)]
            parts = [read(fused[0], (halves * inner, width), expert, cut) for cut in cuts]
        else:
            parts = [read(name, (inner, width), expert, own) for name in ups[-halves:]]
        return weights.pack(torch.cat(parts), None, activation)

    def down(expert: int, own: range) -> Packed:
        return weights.pack(read(fused[1] if fused else last, (width, inner), expert, range(width), own))

    return up, down
