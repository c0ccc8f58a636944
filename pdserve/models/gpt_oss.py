"""gpt-oss: sinks, windows in every other layer, and experts with biases, stored as (expert, inputs, outputs)."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Activation, Norm, Packed
from pdserve.layers.decoder import Decoder, Residual
from pdserve.layers.experts import Experts
from pdserve.layers.rope import Rope
from pdserve.models import parts
from pdserve.models.experts import assemble
from pdserve.models.weights import Weights, times


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    parts.require(config, "experts_per_token", config.num_experts_per_tok)  # its older name
    rope = Rope(weights.kernels, config.rope_parameters, config.head_dim, config.max_position_embeddings)

    def norm(name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps)

    def layer(index: int) -> list[Residual]:
        at, window, bias = f"layers.{index}", parts.window(config, index), config.attention_bias
        attention = parts.attention(
            config, weights, f"{at}.self_attn", rope, window=window, bias=bias, out_bias=bias, sinks=True
        )
        return [
            Residual(norm(f"{at}.input_layernorm"), (attention,)),
            Residual(norm(f"{at}.post_attention_layernorm"), (_experts(config, weights, f"{at}.mlp"),)),
        ]

    return parts.decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)


def _experts(config: SimpleNamespace, weights: Weights, at: str) -> Experts:
    hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts

    def read(name: str, shape: tuple[int, ...], expert: int, *own: range) -> Tensor:
        return weights.read(f"{at}.experts.{name}", (count, *shape), range(expert, expert + 1), *own)[0]

    def up(expert: int, own: range) -> Packed:
        weight = read("gate_up_proj", (hidden, 2 * inner), expert, range(hidden), times(own, 2)).T
        bias = read("gate_up_proj_bias", (2 * inner,), expert, times(own, 2))
        weight, bias = (torch.cat([rows[0::2], rows[1::2]]) for rows in (weight, bias))  # gates and ups alternate
        packed = weights.pack(weight, bias, Activation.CLAMPED_SWIGLU)
        fields = vars(config)  # transformers 5.17 has these two defaults in its code, and not in its config
        return replace(packed, limit=fields.get("swiglu_limit", 7.0), alpha=fields.get("swiglu_alpha", 1.702))

    def down(expert: int, own: range) -> Packed:
        bias = read("down_proj_bias", (hidden,), expert) if own.start == 0 else None
        return weights.pack(read("down_proj", (inner, hidden), expert, own).T, bias)

    return assemble(weights, at, hidden, inner, count, Routing(config.num_experts_per_tok), up, down, router_bias=True)
