"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.quantized import Weight
from pdserve.kernels.weights import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.moe import MoE
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_rope
from pdserve.models.builders.hf_config import require, sliding_window
from pdserve.models.builders.moe import ExpertReader, assemble_moe
from pdserve.models.builders.weights import WeightAndBias, WeightLoader, head_range


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    require(config, "hidden_act", "silu", "swish")
    require(config, "experts_per_token", config.num_experts_per_tok)  # its older name
    rope = build_rope(config, weights)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            rope,
            window=sliding_window(config, index),
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            sinks=True,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), (_build_moe(config, weights, f"{prefix}.mlp"),)),
        ]

    return assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)


def _build_moe(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> MoE:
    """The experts are stored as (expert, in_features, out_features), with gate and up columns in turns."""
    hidden_size = config.hidden_size
    expert_size = config.intermediate_size
    num_experts = config.num_local_experts

    def read_weight(name: str, shape: tuple[int, int], expert: int, *shard: range) -> Weight:
        return weights.read_weight(
            f"{prefix}.experts.{name}", (num_experts, *shape), range(expert, expert + 1), *shard, transposed=True
        )

    def read_bias(name: str, size: int, expert: int, *shard: range) -> Tensor:
        return weights.read(f"{prefix}.experts.{name}_bias", (num_experts, size), range(expert, expert + 1), *shard)[0]

    def read_up(shard: range, expert: int) -> WeightAndBias:
        pairs = head_range(shard, 2)
        weight = read_weight("gate_up_proj", (hidden_size, 2 * expert_size), expert, range(hidden_size), pairs)
        bias = read_bias("gate_up_proj", 2 * expert_size, expert, pairs)
        gates_first = torch.arange(len(pairs)).view(-1, 2).T.flatten()
        return weight[gates_first], bias[gates_first]

    def read_down(shard: range, expert: int) -> WeightAndBias:
        bias = read_bias("down_proj", hidden_size, expert) if shard.start == 0 else None  # one rank adds it
        return read_weight("down_proj", (expert_size, hidden_size), expert, shard), bias

    reader = ExpertReader(read_up, read_down, f"{prefix}.experts.down_proj", Activation.CLAMPED_SWIGLU)
    topk_config = TopKConfig(config.num_experts_per_tok)
    moe = assemble_moe(weights, prefix, hidden_size, expert_size, num_experts, topk_config, reader, router_bias=True)
    fields = vars(config)  # transformers 5.17 has these two defaults in its code, and not in its config
    up = replace(moe.up, limit=fields.get("swiglu_limit", 7.0), alpha=fields.get("swiglu_alpha", 1.702))
    return replace(moe, up=up)
