"""GPT-2: learned positions, layer norms, and weights stored as (inputs, outputs)."""

from types import SimpleNamespace

import torch

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm, PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.mlp import MLP
from pdserve.models.builders import dense
from pdserve.models.builders.weights import WeightLoader, head_range
from pdserve.state.layout import StateSpec


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.activation_function not in ("gelu_new", "gelu_pytorch_tanh"):
        raise StartupError(f"activation_function {config.activation_function!r} is not supported; gelu_new is")
    if config.add_cross_attention:
        raise StartupError("add_cross_attention is not supported")
    if config.n_embd % config.n_head:
        raise StartupError(f"n_embd ({config.n_embd}) must be a multiple of n_head ({config.n_head})")
    hidden, inner, dim = config.n_embd, config.n_inner or 4 * config.n_embd, config.n_embd // config.n_head
    heads, columns = weights.parallel.local_heads(config.n_head, "attention heads"), weights.parallel.local_range(inner)
    scale = dim**-0.5 if config.scale_attn_weights else 1.0

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, config.layer_norm_epsilon, center=True)

    def up(name: str, width: int, cuts: list[range], activation: Activation = Activation.NONE) -> PackedWeight:
        weight = torch.cat([weights.read(f"{name}.weight", (hidden, width), range(hidden), own) for own in cuts], 1)
        bias = torch.cat([weights.read(f"{name}.bias", (width,), own) for own in cuts])
        return weights.pack(weight.T, bias, activation)

    def down(name: str, depth: int, own: range) -> PackedWeight:
        bias = weights.read(f"{name}.bias", (hidden,)) if weights.parallel.tp_group.rank == 0 else None
        return weights.pack(weights.read(f"{name}.weight", (depth, hidden), own).T, bias)

    def layer(index: int) -> list[ResidualBlock]:
        at = f"h.{index}"
        attention = Attention(
            StateSpec("attention", config.n_head, 2, dim),
            up(f"{at}.attn.c_attn", 3 * hidden, [head_range(heads, dim, side * hidden) for side in range(3)]),
            down(f"{at}.attn.c_proj", hidden, head_range(heads, dim)),
            scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        mlp = MLP(
            up(f"{at}.mlp.c_fc", inner, [columns], Activation.GELU_TANH), down(f"{at}.mlp.c_proj", inner, columns)
        )
        return [ResidualBlock(norm(f"{at}.ln_1"), (attention,)), ResidualBlock(norm(f"{at}.ln_2"), (mlp,))]

    usual = SimpleNamespace(**vars(config) | {"hidden_size": hidden, "num_hidden_layers": config.n_layer})
    return dense.build_decoder(
        usual, weights, layer, lambda: norm("ln_f"), config.n_positions, table="wte", positions="wpe"
    )
