"""Gemma 4: window and full layers whose heads differ in size and number, and a scale on each layer's output.

26B-A4B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers share KV caches.
12B (`gemma4_unified`) has the layers of 31B.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation, Norm
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.gemma4 import MLPAndMoEBlock, ScaledBlock
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import (
    assemble_decoder,
    build_attention,
    build_mlp,
    build_shared_kv_attention,
    weightless_norm,
)
from pdserve.models.builders.hf_config import require, sliding_window
from pdserve.models.builders.moe import build_moe
from pdserve.models.builders.per_layer_inputs import build_per_layer_inputs
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loading.stages import kv_source_layers, pipeline_stages

PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}
NOT_IN_UNIFIED = {"enable_moe_block": False, "num_experts": None, "hidden_size_per_layer_input": 0}


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    if config.model_type == "gemma4_unified_text":
        for field, neutral in NOT_IN_UNIFIED.items():
            require(config, field, neutral, None)
        config = SimpleNamespace(**vars(config) | NOT_IN_UNIFIED)
    _check_config(config)
    hidden_size = config.hidden_size
    eps = config.rms_norm_eps
    overrides = {int(layer): fields for layer, fields in (vars(config).get("per_layer_config") or {}).items()}
    layer_configs = [SimpleNamespace(**vars(config) | overrides.get(i, {})) for i in range(config.num_hidden_layers)]
    kv_sources = kv_source_layers(vars(config))
    pp_group = weights.parallel.pp_group
    local_layers = pipeline_stages(vars(config), pp_group.size)[pp_group.rank]
    per_layer_inputs = build_per_layer_inputs(config, weights, local_layers)
    attentions: dict[int, Attention] = {}

    @cache
    def rope(layer_type: str, dim: int) -> RotaryEmbedding:
        if not config.rope_parameters.get(layer_type):
            raise StartupError(f"rope_parameters has no entry for the layer type {layer_type!r}")
        return RotaryEmbedding(weights.kernels, config.rope_parameters[layer_type], dim, config.max_position_embeddings)

    def norm(name: str, size: int = hidden_size) -> Norm:
        return weights.norm(name, size, eps)

    def attention(index: int) -> Attention:
        prefix = f"layers.{index}.self_attn"
        layer_config = layer_configs[index]
        dim = layer_config.head_dim
        q_norm = norm(f"{prefix}.q_norm", dim)
        if (source := kv_sources.get(index)) is not None:
            return build_shared_kv_attention(
                layer_config, weights, prefix, attentions[source], source, q_norm, bias=config.attention_bias
            )
        window = sliding_window(config, index)
        return build_attention(
            layer_config,
            weights,
            prefix,
            rope(config.layer_types[index], dim),
            scale=1.0,
            window=window,
            bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norms=(q_norm, norm(f"{prefix}.k_norm", dim)),
            value_norm=weightless_norm(weights, dim, eps),
            keys_as_values=config.attention_k_eq_v and window is None,
        )

    def feed_forward(index: int) -> ScaledBlock:
        prefix = f"layers.{index}"
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and index in kv_sources else 1)
        mlp = build_mlp(weights, f"{prefix}.mlp", hidden_size, width, Activation.GEGLU_TANH)
        pre_norm = norm(f"{prefix}.pre_feedforward_layernorm")
        post_norm = norm(f"{prefix}.post_feedforward_layernorm")
        if not config.enable_moe_block:
            return ScaledBlock(pre_norm, (mlp,), post_norm)
        moe = build_moe(
            weights,
            prefix,
            hidden_size,
            config.moe_intermediate_size,
            config.num_experts,
            TopKConfig(config.top_k_experts),
            Activation.GEGLU_TANH,
            expert_scales=weights.read_float32(f"{prefix}.router.per_expert_scale", (config.num_experts,)),
        )
        router_scale = weights.read_float32(f"{prefix}.router.scale", (hidden_size,))
        return MLPAndMoEBlock(
            pre_norm,
            (mlp, moe),
            post_norm,
            mlp_post_norm=norm(f"{prefix}.post_feedforward_layernorm_1"),
            router_norm=Norm(router_scale * hidden_size**-0.5, eps),
            moe_norm=norm(f"{prefix}.pre_feedforward_layernorm_2"),
            moe_post_norm=norm(f"{prefix}.post_feedforward_layernorm_2"),
        )

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        attentions[index] = attention(index)
        first = ResidualBlock(
            norm(f"{prefix}.input_layernorm"), (attentions[index],), norm(f"{prefix}.post_attention_layernorm")
        )
        rest = [feed_forward(index)]
        if per_layer_inputs:
            rest.append(ScaledBlock(None, (per_layer_inputs[index],), norm(f"{prefix}.post_per_layer_input_norm")))
        rest[-1] = replace(rest[-1], scale=_number(weights.read_float32(f"{prefix}.layer_scalar", (1,))))
        return [first, *rest]

    ropes = {
        rope(layer_type, each.head_dim) for layer_type, each in zip(config.layer_types, layer_configs, strict=True)
    }
    decoder = assemble_decoder(
        config,
        weights,
        build_layer,
        lambda: norm("norm"),
        max(each.max_positions for each in ropes),
        embedding_scale=hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        local_layers=local_layers,
    )
    return replace(decoder, keeps_embeddings=bool(per_layer_inputs))


def _check_config(config: SimpleNamespace) -> None:
    require(config, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    require(config, "use_bidirectional_attention", None, "vision")  # text is causal with either
    for fields in (vars(config).get("per_layer_config") or {}).values():
        if others := fields.keys() - PER_LAYER_FIELDS:
            raise StartupError(f"{min(others)} in per_layer_config is not supported for {config.model_type}")
    if config.enable_moe_block:
        for field in ("num_experts", "top_k_experts", "moe_intermediate_size"):
            if not vars(config)[field]:
                raise StartupError(f"config.json has enable_moe_block, but no {field}")
    elif config.num_experts:  # vLLM would use them, and transformers would not
        raise StartupError("config.json has num_experts, but not enable_moe_block. Set that, or remove num_experts.")


def _number(tensor: torch.Tensor) -> float:
    """A tensor's only element. On the meta device there is none, and any will do."""
    return 1.0 if tensor.is_meta else float(tensor)
