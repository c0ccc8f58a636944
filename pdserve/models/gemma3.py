"""Gemma 2 and 3: sliding-window layers beside full ones, and a norm after each sublayer.

Gemma 3 also norms its queries and keys, and has a RoPE for each kind of layer.
"""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Activation, Norm
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import assemble_decoder, build_attention, build_mlp, build_rope
from pdserve.models.builders.hf_config import sliding_window
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.hidden_activation not in ("gelu_pytorch_tanh", "gelu_new"):
        raise StartupError(f"hidden_activation {config.hidden_activation!r} is not supported; gelu_pytorch_tanh is")
    hidden_size = config.hidden_size
    dim = config.head_dim
    windows = [sliding_window(config, index) for index in range(config.num_hidden_layers)]
    is_gemma2 = config.model_type == "gemma2"
    if is_gemma2:
        ropes = dict.fromkeys(config.layer_types, build_rope(config, weights))
    else:
        ropes = {
            kind: RotaryEmbedding(weights.kernels, config.rope_parameters[kind], dim, config.max_position_embeddings)
            for kind in set(config.layer_types)
        }

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, config.rms_norm_eps, weight_offset=1.0)

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        mlp = build_mlp(weights, f"{prefix}.mlp", hidden_size, config.intermediate_size, Activation.GEGLU_TANH)
        qk_norms = None
        if not is_gemma2:
            qk_norms = (norm(f"{prefix}.self_attn.q_norm", dim), norm(f"{prefix}.self_attn.k_norm", dim))
        attention = build_attention(
            config,
            weights,
            f"{prefix}.self_attn",
            ropes[config.layer_types[index]],
            scale=config.query_pre_attn_scalar**-0.5,
            window=windows[index],
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norms=qk_norms,
            softcap=config.attn_logit_softcapping,
        )
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,), norm(f"{prefix}.post_attention_layernorm")),
            ResidualBlock(
                norm(f"{prefix}.pre_feedforward_layernorm"), (mlp,), norm(f"{prefix}.post_feedforward_layernorm")
            ),
        ]

    return assemble_decoder(
        config,
        weights,
        build_layer,
        lambda: norm("norm"),
        max(rope.max_positions for rope in ropes.values()),
        embedding_scale=hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
