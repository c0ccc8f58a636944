"""DeepSeek-V3, V3.2 with its sparse attention, and GLM's form of that, in which layers may share a selection."""

from dataclasses import replace
from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.interface import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders import dense as parts
from pdserve.models.builders.mla import build_indexer, build_mla
from pdserve.models.builders.moe import build_moe, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    parts.require(config, "hidden_act", "silu", "swish")
    hidden, count = config.hidden_size, config.num_hidden_layers
    sparse, glm = config.model_type != "deepseek_v3", config.model_type == "glm_moe_dsa"
    fixed = {"moe_layer_freq": 1, "mlp_bias": False}
    for field, only in (fixed | {"rope_interleave": True, "indexer_rope_interleave": glm} if sparse else fixed).items():
        parts.require(config, field, only)
    indexers, dense = [], [index < (config.first_k_dense_replace or 0) for index in range(count)]
    if sparse:
        # transformers 5.17 has the second name for the same layer.
        _kinds(config, "layer_types", "indexed_attention", "deepseek_sparse_attention")
        dense = [kind == "dense" for kind in _kinds(config, "mlp_layer_types", "dense", "sparse")]
        indexers = _kinds(config, "indexer_types", "full", "shared") if glm else ["full"] * count
        if indexers[0] == "shared":
            raise StartupError("indexer_types starts with a shared layer, which has no selection to share")
    rope = RotaryEmbedding(
        weights.kernels, config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings
    )

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden, config.rms_norm_eps)

    def mlps(at: str, index: int) -> tuple[Sublayer, ...]:
        if dense[index]:
            return (parts.build_mlp(weights, at, hidden, config.intermediate_size),)
        inner, shared = config.moe_intermediate_size, config.n_shared_experts
        routed = build_moe(
            weights, at, hidden, inner, config.n_routed_experts, sigmoid_topk_config(config, weights, at)
        )
        return (
            (routed, parts.build_mlp(weights, f"{at}.shared_experts", hidden, shared * inner)) if shared else (routed,)
        )

    def layer(index: int) -> list[ResidualBlock]:
        at, interleaved = f"layers.{index}", sparse or bool(config.rope_interleave)
        own = (
            build_indexer(config, weights, f"{at}.self_attn.indexer", glm)
            if sparse and indexers[index] == "full"
            else None
        )
        attention = build_mla(config, weights, f"{at}.self_attn", rope, interleaved, own)
        return [
            ResidualBlock(norm(f"{at}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{at}.post_attention_layernorm"), mlps(f"{at}.mlp", index)),
        ]

    decoder = parts.build_decoder(config, weights, layer, lambda: norm("norm"), rope.max_positions)
    return replace(decoder, shared_topk={at: config.index_topk for at, kind in enumerate(indexers) if kind == "shared"})


def _kinds(config: SimpleNamespace, field: str, *known: str) -> list[str]:
    kinds: list[str] = vars(config)[field][: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers:
        raise StartupError(f"{field} has {len(kinds)} entries for {config.num_hidden_layers} layers")
    if unknown := set(kinds) - set(known):
        raise StartupError(f"{min(unknown)!r} in {field} is not supported; only {' and '.join(known)}")
    return kinds
