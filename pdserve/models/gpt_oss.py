"""gpt-oss: sinks, windows in every other layer, and experts with biases, stored as (expert, inputs, outputs)."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.kernels.interface import Activation, Norm, PackedWeight
from pdserve.kernels.moe import TopKConfig
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.moe import MoE
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense
from pdserve.models.builders.moe import assemble_moe
from pdserve.models.builders.weights import WeightLoader, head_range


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    dense.require(config, "hidden_act", "silu", "swish")
    dense.require(config, "experts_per_token", config.num_experts_per_tok)  # its older name
    rope = RotaryEmbedding(weights.kernels, config.rope_parameters, config.head_dim, config.max_position_embeddings)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def layer(index: int) -> list[ResidualBlock]:
        at, window, bias = f"layers.{index}", dense.sliding_window(config, index), config.attention_bias
        attention = dense.build_attention(
            config, weights, f"{at}.self_attn", rope, window=window, bias=bias, out_bias=bias, sinks=True
        )
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), (_experts(config, weights, f"{at}.mlp"),)),
        ]

    return dense.build_decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)


def _experts(config: SimpleNamespace, weights: WeightLoader, at: str) -> MoE:
    hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts

    def read(name: str, shape: tuple[int, ...], expert: int, *own: range) -> Tensor:
        return weights.read(f"{at}.experts.{name}", (count, *shape), range(expert, expert + 1), *own)[0]

    def up(expert: int, own: range) -> PackedWeight:
        weight = read("gate_up_proj", (hidden, 2 * inner), expert, range(hidden), head_range(own, 2)).T
        bias = read("gate_up_proj_bias", (2 * inner,), expert, head_range(own, 2))
        weight, bias = (torch.cat([rows[0::2], rows[1::2]]) for rows in (weight, bias))  # gates and ups alternate
        packed = weights.pack(weight, bias, Activation.CLAMPED_SWIGLU)
        fields = vars(config)  # transformers 5.17 has these two defaults in its code, and not in its config
        return replace(packed, limit=fields.get("swiglu_limit", 7.0), alpha=fields.get("swiglu_alpha", 1.702))

    def down(expert: int, own: range) -> PackedWeight:
        bias = read("down_proj_bias", (hidden,), expert) if own.start == 0 else None
        return weights.pack(read("down_proj", (inner, hidden), expert, own).T, bias)

    return assemble_moe(
        weights, at, hidden, inner, count, TopKConfig(config.num_experts_per_tok), up, down, router_bias=True
    )
