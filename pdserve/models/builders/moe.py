"""Builds a mixture of experts from any of the forms in which checkpoints hold one."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, PackedWeight
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.moe import MoE
from pdserve.models.builders.dense import require
from pdserve.models.builders.weights import WeightLoader

ROUTERS = ("gate", "router", "router.layer")
SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # a module for each expert
FUSED = (  # a tensor for all of them: (expert, outputs, inputs)
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

ExpertLoader = Callable[[int, range], PackedWeight]
"""One product of one expert, with this part of its inner width."""


def build_moe(
    weights: WeightLoader,
    at: str,
    hidden: int,
    inner: int,
    count: int,
    routing: TopKConfig,
    activation: Activation = Activation.SWIGLU,
    *,
    latent: int | None = None,
    latent_bias: bool = False,
) -> MoE:
    """`at` is the module that holds the router and the experts. With `latent`, they work at that width."""
    ends = None
    if latent is not None:
        ends = (
            weights.replicated(f"{at}.fc1_latent_proj", latent, hidden, bias=latent_bias),
            weights.replicated(
                f"{at}.fc2_latent_proj", hidden, latent, bias=latent_bias and weights.parallel.tp_group.rank == 0
            ),
        )
    loaders = _loaders(weights, at, latent or hidden, inner, count, activation)
    return assemble_moe(weights, at, hidden, inner, count, routing, *loaders, latent=ends)


def assemble_moe(
    weights: WeightLoader,
    at: str,
    hidden: int,
    inner: int,
    count: int,
    routing: TopKConfig,
    up: ExpertLoader,
    down: ExpertLoader,
    *,
    router_bias: bool = False,
    latent: tuple[PackedWeight, PackedWeight] | None = None,
) -> MoE:
    _check(routing, count)
    (own, columns), kernels = weights.parallel.local_experts(count, inner), weights.kernels
    name = next((name for name in ROUTERS if f"{at}.{name}.weight" in weights.checkpoint), ROUTERS[0])
    bias = weights.read(f"{at}.{name}.bias", (count,)) if router_bias else None
    # Some 16-bit checkpoints keep the router in float32, and rounding it would choose other experts.
    router = kernels.pack(weights.read(f"{at}.{name}.weight", (count, hidden)), torch.float32, bias)
    ups, downs = (kernels.moe.stack_weights((load(expert, columns) for expert in own), len(own)) for load in (up, down))
    return MoE(router, routing, own.start, ups, downs, latent)


def sigmoid_topk_config(config: SimpleNamespace, weights: WeightLoader, at: str) -> TopKConfig:
    """DeepSeek-V3's, which other families have taken over with its names."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    return TopKConfig(
        config.num_experts_per_tok,
        bool(config.norm_topk_prob),
        config.routed_scaling_factor,
        sigmoid=True,
        bias=weights.read_float32(f"{at}.gate.e_score_correction_bias", (config.n_routed_experts,)),
        num_groups=config.n_group or 1,
        topk_groups=config.topk_group or config.n_group or 1,
    )


def _check(routing: TopKConfig, count: int) -> None:
    groups, kept = routing.num_groups, routing.topk_groups
    if not 0 < kept <= groups or count % groups or (kept < groups and count < 2 * groups):
        raise StartupError(f"n_group {groups} and topk_group {kept} do not suit the model's {count} experts")
    if not 0 < (routing.top_k or 0) <= (open_to := count // groups * kept):
        raise StartupError(f"num_experts_per_tok is {routing.top_k}, but a token has {open_to} experts to choose from")


def _loaders(
    weights: WeightLoader, at: str, width: int, inner: int, count: int, activation: Activation
) -> tuple[ExpertLoader, ExpertLoader]:
    halves, stored = 1 + activation.gated, weights.checkpoint
    fused = next((names for names in FUSED if f"{at}.{names[0]}" in stored), None)
    *ups, last = next((names for names in SEPARATE if f"{at}.experts.0.{names[-1]}.weight" in stored), SEPARATE[0])

    def read(name: str, shape: tuple[int, int], expert: int, *own: range) -> Tensor:
        if fused:
            return weights.read(f"{at}.{name}", (count, *shape), range(expert, expert + 1), *own)[0]
        return weights.read(f"{at}.experts.{expert}.{name}.weight", shape, *own)

    def up(expert: int, own: range) -> PackedWeight:
        if fused:
            cuts = [range(half * inner + own.start, half * inner + own.stop) for half in range(halves)]
            parts = [read(fused[0], (halves * inner, width), expert, cut) for cut in cuts]
        else:
            parts = [read(name, (inner, width), expert, own) for name in ups[-halves:]]
        return weights.pack(torch.cat(parts), None, activation)

    def down(expert: int, own: range) -> PackedWeight:
        return weights.pack(read(fused[1] if fused else last, (width, inner), expert, range(width), own))

    return up, down
