"""Granite 4: Mamba-2 or attention, then an MLP with or without experts beside it, each scaled down."""

from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Activation, Norm
from pdserve.layers.decoder import Decoder, Part, Residual
from pdserve.layers.mlp import Mlp
from pdserve.layers.rope import Rope
from pdserve.models import parts, recurrent
from pdserve.models.experts import experts
from pdserve.models.weights import Rows, Weights, times


def build(config: SimpleNamespace, weights: Weights) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    parts.require(config, "normalization_function", "rmsnorm")
    parts.require(config, "position_embedding_type", "nope", "rope", None)
    hidden, eps, scale, rope = config.hidden_size, config.rms_norm_eps, config.residual_multiplier, None
    if config.position_embedding_type == "rope":
        rope = Rope(weights.kernels, config.rope_parameters, parts.head_dim(config), config.max_position_embeddings)

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, eps)

    def mixer(at: str, kind: str) -> Part:
        if kind == "linear_attention":
            bias, conv_bias = config.mamba_proj_bias, config.mamba_conv_bias
            return recurrent.mamba(
                config, weights, f"{at}.mamba", eps=eps, bias=bias, conv_bias=conv_bias, out_bias=bias, out_scale=scale
            )
        if kind != "full_attention":
            raise StartupError(f"{kind!r} in layer_types is not supported for {config.model_type}")
        bias, scoring = config.attention_bias, config.attention_multiplier
        return parts.attention(
            config, weights, f"{at}.self_attn", rope, scale=scoring, bias=bias, out_bias=bias, out_scale=scale
        )

    def mlp(at: str, inner: int) -> Mlp:
        own = weights.place.columns(inner)
        rows = [Rows(f"{at}.input_linear", 2 * inner, times(own, 1, first)) for first in (0, inner)]
        up = weights.by_outputs(rows, hidden, activation=Activation.SWIGLU)
        return Mlp(up, weights.by_inputs(f"{at}.output_linear", hidden, inner, own, scale=scale))

    def layer(index: int) -> list[Residual]:
        at, count = f"layers.{index}", config.num_local_experts
        mlps: list[Part] = []
        if count:
            routing = Routing(config.num_experts_per_tok, scale=scale)
            mlps.append(experts(weights, f"{at}.block_sparse_moe", hidden, config.intermediate_size, count, routing))
        if config.shared_intermediate_size or not count:
            mlps.append(mlp(f"{at}.shared_mlp", config.shared_intermediate_size))
        return [
            Residual(norm(f"{at}.input_layernorm"), (mixer(at, config.layer_types[index]),)),
            Residual(norm(f"{at}.post_attention_layernorm"), tuple(mlps)),
        ]

    longest = rope.max_positions if rope else config.max_position_embeddings
    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}
    return parts.decoder(config, weights, layer, lambda: norm("norm"), longest, **scales)
