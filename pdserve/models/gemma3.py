"""Gemma 3: windowed layers beside full ones, each kind with its own RoPE, and norms on both sides of each part."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.hidden_activation not in ("gelu_pytorch_tanh", "gelu_new"):
        raise StartupError(f"hidden_activation {config.hidden_activation!r} is not supported; gelu_pytorch_tanh is")
    hidden, dim = config.hidden_size, config.head_dim
    windows = [dense.sliding_window(config, index) for index in range(config.num_hidden_layers)]
    ropes = {
        kind: RotaryEmbedding(weights.kernels, config.rope_parameters[kind], dim, config.max_position_embeddings)
        for kind in set(config.layer_types)
    }

    def norm(name: str, width: int = hidden) -> Norm:
        return weights.norm(name, width, config.rms_norm_eps, plus=1.0)

    def layer(index: int) -> list[ResidualBlock]:
        at = f"layers.{index}"
        mlp = dense.build_mlp(weights, f"{at}.mlp", hidden, config.intermediate_size, Activation.GEGLU_TANH)
        attention = dense.build_attention(
            config,
            weights,
            f"{at}.self_attn",
            ropes[config.layer_types[index]],
            scale=config.query_pre_attn_scalar**-0.5,
            window=windows[index],
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norms=(norm(f"{at}.self_attn.q_norm", dim), norm(f"{at}.self_attn.k_norm", dim)),
            softcap=config.attn_logit_softcapping,
        )
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (attention,), norm(f"{at}.post_attention_layernorm")),
            ResidualBlock(norm(f"{at}.pre_feedforward_layernorm"), (mlp,), norm(f"{at}.post_feedforward_layernorm")),
        ]

    longest, cap = max(rope.max_positions for rope in ropes.values()), config.final_logit_softcapping
    return dense.build_decoder(
        config, weights, layer, lambda: norm("norm"), longest, embedding_scale=hidden**0.5, softcap=cap
    )
