"""Builds a mixture of experts from any of the layouts in which checkpoints hold one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.quantized import Weight
from pdserve.kernels.weights import Activation, PackedWeight
from pdserve.layers.decoder import Sublayer
from pdserve.layers.moe import MoE
from pdserve.models.builders.dense import build_mlp
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.weights import WeightAndBias, WeightLoader, scaled, shifted

ROUTER_NAMES = ("gate", "router", "router.layer", "router.proj")
SEPARATE_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # with a module for each expert
FUSED_NAMES = (  # with one tensor for all of them, of shape (expert, out_features, in_features) or transposed
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


class ExpertReader(NamedTuple):
    """Reads an expert's two projections, given this rank's shard of its intermediate size, and its id."""

    read_up: Callable[[range, int], WeightAndBias]  # with the rows of any gate first
    read_down: Callable[[range, int], WeightAndBias]
    down_name: str  # of the tensor that holds the first expert's down projection
    activation: Activation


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
    expert_scales: Tensor | None = None,
    hash_table: Tensor | None = None,
) -> MoE:
    """The router and the routed experts under `prefix`. With a `latent_size`, the experts work at that width.

    `expert_scales` has a factor for each expert's output. `hash_table` has the ids of each token id's experts.
    """
    latent_projs = None
    if latent_size is not None:
        out_bias = latent_bias and weights.parallel.tp_group.rank == 0  # the ranks' results are added up
        latent_projs = (
            weights.replicated(f"{prefix}.fc1_latent_proj", latent_size, hidden_size, bias=latent_bias),
            weights.replicated(f"{prefix}.fc2_latent_proj", hidden_size, latent_size, bias=out_bias),
        )
    width = latent_size or hidden_size
    reader = _expert_reader(weights, prefix, width, intermediate_size, num_experts, activation)
    moe = assemble_moe(
        weights, prefix, hidden_size, intermediate_size, num_experts, topk_config, reader, latent_projs=latent_projs
    )
    if expert_scales is not None:
        local_scales = expert_scales.narrow(0, moe.first_expert, len(moe.down.weight))
        moe = replace(moe, down=scaled(moe.down, local_scales[:, None].repeat(1, width)))
    if hash_table is not None:
        _check_hash_table(hash_table, prefix, num_experts)
        moe = replace(moe, hash_table=hash_table.to(weights.kernels.device, torch.float32).contiguous())
    return moe


def assemble_moe(
    weights: WeightLoader,
    prefix: str,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    topk_config: TopKConfig,
    reader: ExpertReader,
    *,
    router_bias: bool = False,
    latent_projs: tuple[PackedWeight, PackedWeight] | None = None,
) -> MoE:
    """Like `build_moe`, for a family that stores its experts in a way of its own."""
    _check_topk(topk_config, num_experts)
    alignment = weights.alignment(reader.down_name)
    experts, shard = weights.parallel.local_experts(num_experts, intermediate_size, alignment)

    name = next((name for name in ROUTER_NAMES if f"{prefix}.{name}.weight" in weights.checkpoint), ROUTER_NAMES[0])
    bias = weights.read(f"{prefix}.{name}.bias", (num_experts,)) if router_bias else None
    # Some 16-bit checkpoints keep the router in float32, and rounding it would choose other experts.
    router_weight = weights.read(f"{prefix}.{name}.weight", (num_experts, hidden_size))
    router = weights.kernels.pack(router_weight, torch.float32, bias)

    up = weights.pack_stack(f"{prefix}'s up projections", partial(reader.read_up, shard), experts, reader.activation)
    down = weights.pack_stack(f"{prefix}'s down projections", partial(reader.read_down, shard), experts)
    return MoE(router, topk_config, experts.start, up, down, latent_projs)


def build_routed_and_shared(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, topk_config: TopKConfig
) -> tuple[Sublayer, ...]:
    """DeepSeek's routed experts and any shared ones beside them, by the names that other families have taken over."""
    hidden_size = config.hidden_size
    expert_size = config.moe_intermediate_size
    routed = build_moe(weights, prefix, hidden_size, expert_size, config.n_routed_experts, topk_config)
    if not config.n_shared_experts:
        return (routed,)
    return routed, build_mlp(weights, f"{prefix}.shared_experts", hidden_size, config.n_shared_experts * expert_size)


def sigmoid_topk_config(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> TopKConfig:
    """DeepSeek-V3's grouped top-k over sigmoid scores, which other families have taken over with its names."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    return TopKConfig(
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        scoring=Scoring.SIGMOID,
        bias=weights.read_float32(f"{prefix}.gate.e_score_correction_bias", (config.n_routed_experts,)),
        num_groups=config.n_group or 1,
        topk_groups=config.topk_group or config.n_group or 1,
    )


def _check_topk(config: TopKConfig, num_experts: int) -> None:
    groups = config.num_groups
    chosen_groups = config.topk_groups
    too_small_to_score = chosen_groups < groups and num_experts < config.group_score_terms * groups
    if not 0 < chosen_groups <= groups or num_experts % groups or too_small_to_score:
        raise StartupError(
            f"n_group {groups} and topk_group {chosen_groups} do not suit the model's {num_experts} experts"
        )
    candidates = num_experts // groups * chosen_groups
    if not 0 < (config.top_k or 0) <= candidates:
        raise StartupError(
            f"num_experts_per_tok is {config.top_k}, but a token has {candidates} experts to choose from"
        )


def _check_hash_table(table: Tensor, prefix: str, num_experts: int) -> None:
    if not table.is_meta and not 0 <= table.min() <= table.max() < num_experts:
        raise StartupError(f"the hash table of {prefix} names an expert that is not among the model's {num_experts}")


def _expert_reader(
    weights: WeightLoader, prefix: str, width: int, size: int, num_experts: int, activation: Activation
) -> ExpertReader:
    """The reader of whichever layout the checkpoint has. `size` is an expert's intermediate size."""
    checkpoint = weights.checkpoint
    fused = next((names for names in FUSED_NAMES if f"{prefix}.{names[0]}" in checkpoint), None)
    separate = (names for names in SEPARATE_NAMES if f"{prefix}.experts.0.{names[-1]}.weight" in checkpoint)
    gate_name, up_name, down_name = next(separate, SEPARATE_NAMES[0])
    if fused:
        up_name, down_name = fused
    up_rows = 2 * size if activation.gated else size

    # A gated expert's two matrices cannot both be square, so their shapes tell which way round they are stored.
    stored_shapes = [weights.stored_shape(f"{prefix}.{name}") for name in fused or ()]
    all_square = up_rows == size == width
    transposed = stored_shapes == [(num_experts, width, up_rows), (num_experts, size, width)] and not all_square

    def tensor_name(name: str, expert: int) -> str:
        return f"{prefix}.{name}" if fused else f"{prefix}.experts.{expert}.{name}.weight"

    def read(name: str, shape: tuple[int, int], expert: int, rows: range, columns: range) -> Weight:
        tensor = tensor_name(name, expert)
        if not fused:
            return weights.read_weight(tensor, shape, rows, columns)
        one_expert = range(expert, expert + 1)
        if transposed:
            return weights.read_weight(tensor, (num_experts, *shape[::-1]), one_expert, columns, rows, transposed=True)
        return weights.read_weight(tensor, (num_experts, *shape), one_expert, rows, columns)

    def read_up(shard: range, expert: int) -> WeightAndBias:
        if fused:
            halves = [shifted(shard, offset) for offset in range(0, up_rows, size)]
            parts = [read(up_name, (up_rows, width), expert, rows, range(width)) for rows in halves]
        else:
            names = (gate_name, up_name) if activation.gated else (up_name,)
            parts = [read(name, (size, width), expert, shard, range(width)) for name in names]
        return weights.join(f"{tensor_name(up_name, expert)} and its gate", parts), None

    def read_down(shard: range, expert: int) -> WeightAndBias:
        return read(down_name, (width, size), expert, range(width), shard), None

    return ExpertReader(read_up, read_down, tensor_name(down_name, 0), activation)
