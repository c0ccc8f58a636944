"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.moe import MoE
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_rope
from pdserve.models.builders.hf_config import require, sliding_window
from pdserve.models.builders.moe import assemble_moe
from pdserve.models.builders.weights import WeightLoader, head_range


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

    def read(name: str, shape: tuple[int, ...], expert: int, *shard: range) -> Tensor:
        return weights.read(f"{prefix}.experts.{name}", (num_experts, *shape), range(expert, expert + 1), *shard)[0]

    def load_up(expert: int, shard: range) -> PackedWeight:
        pairs = head_range(shard, 2)
        weight = read("gate_up_proj", (hidden_size, 2 * expert_size), expert, range(hidden_size), pairs).T
        bias = read("gate_up_proj_bias", (2 * expert_size,), expert, pairs)
        packed = weights.pack(_gates_first(weight), _gates_first(bias), Activation.CLAMPED_SWIGLU)
        fields = vars(config)  # transformers 5.17 has these two defaults in its code, and not in its config
        return replace(packed, limit=fields.get("swiglu_limit", 7.0), alpha=fields.get("swiglu_alpha", 1.702))

    def load_down(expert: int, shard: range) -> PackedWeight:
        bias = read("down_proj_bias", (hidden_size,), expert) if shard.start == 0 else None  # one rank adds it
        return weights.pack(read("down_proj", (expert_size, hidden_size), expert, shard).T, bias)

    topk_config = TopKConfig(config.num_experts_per_tok)
    return assemble_moe(
        weights, prefix, hidden_size, expert_size, num_experts, topk_config, load_up, load_down, router_bias=True
    )


def _gates_first(rows: Tensor) -> Tensor:
    return torch.cat([rows[0::2], rows[1::2]])
