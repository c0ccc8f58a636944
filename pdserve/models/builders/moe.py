"""Builds a mixture of experts from any of the layouts in which checkpoints hold one."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation, PackedWeight
from pdserve.layers.moe import MoE
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.weights import WeightLoader, shifted

ROUTER_NAMES = ("gate", "router", "router.layer")
SEPARATE_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # with a module for each expert
FUSED_NAMES = (  # with one tensor for all of them, of shape (expert, out_features, in_features)
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)

ExpertLoader = Callable[[int, range], PackedWeight]
"""Loads the up or the down projection of one expert, given its id and this rank's shard of its intermediate size."""


def build_moe(
    weights: WeightLoader,
    prefix: str,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    topk_config: TopKConfig,
    activation: Activation = Activation.SWIGLU,
    *,
    latent_size: int | None = None,
    latent_bias: bool = False,
) -> MoE:
    """The router and the routed experts under `prefix`. With a `latent_size`, the experts work at that width."""
    latent_projs = None
    if latent_size is not None:
        out_bias = latent_bias and weights.parallel.tp_group.rank == 0  # the ranks' results are added up
        latent_projs = (
            weights.replicated(f"{prefix}.fc1_latent_proj", latent_size, hidden_size, bias=latent_bias),
            weights.replicated(f"{prefix}.fc2_latent_proj", hidden_size, latent_size, bias=out_bias),
        )
    width = latent_size or hidden_size
    loaders = _expert_loaders(weights, prefix, width, intermediate_size, num_experts, activation)
    return assemble_moe(
        weights, prefix, hidden_size, intermediate_size, num_experts, topk_config, *loaders, latent_projs=latent_projs
    )


def assemble_moe(
    weights: WeightLoader,
    prefix: str,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    topk_config: TopKConfig,
    load_up: ExpertLoader,
    load_down: ExpertLoader,
    *,
    router_bias: bool = False,
    latent_projs: tuple[PackedWeight, PackedWeight] | None = None,
) -> MoE:
    """Like `build_moe`, for a family that loads its experts in a way of its own."""
    _check_topk(topk_config, num_experts)
    kernels = weights.kernels
    experts, shard = weights.parallel.local_experts(num_experts, intermediate_size)

    name = next((name for name in ROUTER_NAMES if f"{prefix}.{name}.weight" in weights.checkpoint), ROUTER_NAMES[0])
    bias = weights.read(f"{prefix}.{name}.bias", (num_experts,)) if router_bias else None
    # Some 16-bit checkpoints keep the router in float32, and rounding it would choose other experts.
    router = kernels.pack(weights.read(f"{prefix}.{name}.weight", (num_experts, hidden_size)), torch.float32, bias)

    up = kernels.moe.stack_weights((load_up(expert, shard) for expert in experts), len(experts))
    down = kernels.moe.stack_weights((load_down(expert, shard) for expert in experts), len(experts))
    return MoE(router, topk_config, experts.start, up, down, latent_projs)


def sigmoid_topk_config(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> TopKConfig:
    """DeepSeek-V3's grouped top-k over sigmoid scores, which other families have taken over with its names."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    return TopKConfig(
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        sigmoid=True,
        bias=weights.read_float32(f"{prefix}.gate.e_score_correction_bias", (config.n_routed_experts,)),
        num_groups=config.n_group or 1,
        topk_groups=config.topk_group or config.n_group or 1,
    )


def _check_topk(config: TopKConfig, num_experts: int) -> None:
    groups = config.num_groups
    chosen_groups = config.topk_groups
    too_small_to_score = chosen_groups < groups and num_experts < 2 * groups  # a group's score takes two experts
    if not 0 < chosen_groups <= groups or num_experts % groups or too_small_to_score:
        raise StartupError(
            f"n_group {groups} and topk_group {chosen_groups} do not suit the model's {num_experts} experts"
        )
    candidates = num_experts // groups * chosen_groups
    if not 0 < (config.top_k or 0) <= candidates:
        raise StartupError(
            f"num_experts_per_tok is {config.top_k}, but a token has {candidates} experts to choose from"
        )


def _expert_loaders(
    weights: WeightLoader, prefix: str, width: int, size: int, num_experts: int, activation: Activation
) -> tuple[ExpertLoader, ExpertLoader]:
    """The up and down loaders for whichever layout the checkpoint has. `size` is an expert's intermediate size."""
    checkpoint = weights.checkpoint
    fused = next((names for names in FUSED_NAMES if f"{prefix}.{names[0]}" in checkpoint), None)
    separate = (names for names in SEPARATE_NAMES if f"{prefix}.experts.0.{names[-1]}.weight" in checkpoint)
    gate_name, up_name, down_name = next(separate, SEPARATE_NAMES[0])

    def read(name: str, shape: tuple[int, int], expert: int, *shard: range) -> Tensor:
        if fused:
            return weights.read(f"{prefix}.{name}", (num_experts, *shape), range(expert, expert + 1), *shard)[0]
        return weights.read(f"{prefix}.experts.{expert}.{name}.weight", shape, *shard)

    def load_up(expert: int, shard: range) -> PackedWeight:
        if fused:
            offsets = (0, size) if activation.gated else (0,)
            shape = (len(offsets) * size, width)
            pieces = [read(fused[0], shape, expert, shifted(shard, offset)) for offset in offsets]
        else:
            names = (gate_name, up_name) if activation.gated else (up_name,)
            pieces = [read(name, (size, width), expert, shard) for name in names]
        return weights.pack(torch.cat(pieces), None, activation)

    def load_down(expert: int, shard: range) -> PackedWeight:
        name = fused[1] if fused else down_name
        return weights.pack(read(name, (width, size), expert, range(width), shard))

    return load_up, load_down
