"""DeepSeek-V3, V3.2 with its sparse attention, and GLM's variant of that, in which layers may share an indexer."""

from dataclasses import replace
from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import assemble_decoder, build_mlp
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.mla import build_indexer, build_mla
from pdserve.models.builders.moe import build_moe, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    hidden_size = config.hidden_size
    has_sparse_attention = config.model_type != "deepseek_v3"
    is_glm = config.model_type == "glm_moe_dsa"
    require(config, "hidden_act", "silu", "swish")
    require(config, "moe_layer_freq", 1)
    require(config, "mlp_bias", False)
    if has_sparse_attention:
        require(config, "rope_interleave", True)
        require(config, "indexer_rope_interleave", is_glm)
        # transformers 5.17 has the second name for the same layer.
        _layer_kinds(config, "layer_types", "indexed_attention", "deepseek_sparse_attention")
        is_dense = [kind == "dense" for kind in _layer_kinds(config, "mlp_layer_types", "dense", "sparse")]
        indexer_types = _indexer_types(config) if is_glm else ["full"] * config.num_hidden_layers
    else:
        is_dense = [index < (config.first_k_dense_replace or 0) for index in range(config.num_hidden_layers)]
        indexer_types = []
    interleaved = has_sparse_attention or bool(config.rope_interleave)
    rope = RotaryEmbedding(
        weights.kernels, config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings
    )

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def feed_forward(prefix: str, index: int) -> tuple[Sublayer, ...]:
        if is_dense[index]:
            return (build_mlp(weights, prefix, hidden_size, config.intermediate_size),)
        expert_size = config.moe_intermediate_size
        topk_config = sigmoid_topk_config(config, weights, prefix)
        routed = build_moe(weights, prefix, hidden_size, expert_size, config.n_routed_experts, topk_config)
        if not config.n_shared_experts:
            return (routed,)
        shared = build_mlp(weights, f"{prefix}.shared_experts", hidden_size, config.n_shared_experts * expert_size)
        return routed, shared

    def build_layer(index: int) -> list[ResidualBlock]:
        prefix = f"layers.{index}"
        indexer = None
        if has_sparse_attention and indexer_types[index] == "full":
            indexer = build_indexer(config, weights, f"{prefix}.self_attn.indexer", interleaved=is_glm)
        attention = build_mla(config, weights, f"{prefix}.self_attn", rope, interleaved, indexer)
        return [
            ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
            ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.mlp", index)),
        ]

    decoder = assemble_decoder(config, weights, build_layer, lambda: norm("norm"), rope.max_positions)
    shared_topk = {layer: config.index_topk for layer, kind in enumerate(indexer_types) if kind == "shared"}
    return replace(decoder, shared_topk=shared_topk)


def _indexer_types(config: SimpleNamespace) -> list[str]:
    """For each of GLM's layers, "full" if it has an indexer, or "shared" if it reuses the last one's choice."""
    kinds = _layer_kinds(config, "indexer_types", "full", "shared")
    if kinds[0] == "shared":
        raise StartupError("indexer_types starts with a shared layer, which has no selection to share")
    return kinds


def _layer_kinds(config: SimpleNamespace, field: str, *known: str) -> list[str]:
    """A config's list with an entry for each layer, each of which must be one of `known`."""
    kinds: list[str] = vars(config)[field][: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers:
        raise StartupError(f"{field} has {len(kinds)} entries for {config.num_hidden_layers} layers")
    if unknown := set(kinds) - set(known):
        raise StartupError(f"{min(unknown)!r} in {field} is not supported; only {' and '.join(known)}")
    return kinds
