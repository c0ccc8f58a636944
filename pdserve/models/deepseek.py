"""The families with latent attention and DeepSeek's experts.

They are DeepSeek-V2, DeepSeek-V3 (which Kimi K2 is too) and GLM-4.7-Flash. DeepSeek-V3.2 adds sparse attention, and in
GLM-5's variant of that, layers may share an indexer.
"""

from dataclasses import replace
from types import SimpleNamespace

from pdserve.errors import StartupError
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Norm
from pdserve.layers.decoder import Decoder, ResidualBlock, Sublayer
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.dense import assemble_decoder, build_mlp
from pdserve.models.builders.hf_config import require
from pdserve.models.builders.mla import build_indexer, build_mla
from pdserve.models.builders.moe import build_routed_and_shared, sigmoid_topk_config
from pdserve.models.builders.weights import WeightLoader

WITH_SPARSE_ATTENTION = ("deepseek_v32", "glm_moe_dsa")


def build(config: SimpleNamespace, weights: WeightLoader) -> Decoder:
    has_sparse_attention = config.model_type in WITH_SPARSE_ATTENTION
    is_glm5 = config.model_type == "glm_moe_dsa"
    require(config, "hidden_act", "silu", "swish")
    require(config, "moe_layer_freq", 1)
    require(config, "mlp_bias", False)
    if has_sparse_attention:
        require(config, "rope_interleave", True)
        require(config, "indexer_rope_interleave", is_glm5)
        # transformers 5.17 has the second name for the same layer.
        _layer_kinds(config, "layer_types", "indexed_attention", "deepseek_sparse_attention")
        indexer_types = _indexer_types(config) if is_glm5 else ["full"] * config.num_hidden_layers
    else:
        indexer_types = []
    if config.model_type == "deepseek_v2":
        _check_v2(config)
    is_dense = _dense_layers(config)
    rope = _build_rope(config, weights)

    def build_layer(index: int) -> list[ResidualBlock]:
        has_indexer = has_sparse_attention and indexer_types[index] == "full"
        return _build_layer(config, weights, f"layers.{index}", rope, is_dense=is_dense[index], has_indexer=has_indexer)

    def build_final_norm() -> Norm:
        return weights.norm("norm", config.hidden_size, config.rms_norm_eps)

    decoder = assemble_decoder(config, weights, build_layer, build_final_norm, rope.max_positions)
    shared_topk = {layer: config.index_topk for layer, kind in enumerate(indexer_types) if kind == "shared"}
    return replace(decoder, shared_topk=shared_topk)


def build_mtp_layer(config: SimpleNamespace, weights: WeightLoader, prefix: str) -> list[ResidualBlock]:
    """The layer for multi-token prediction, which always has experts, and in sparse attention an indexer of its own."""
    has_indexer = config.model_type in WITH_SPARSE_ATTENTION
    return _build_layer(config, weights, prefix, _build_rope(config, weights), is_dense=False, has_indexer=has_indexer)


def _build_rope(config: SimpleNamespace, weights: WeightLoader) -> RotaryEmbedding:
    return RotaryEmbedding(
        weights.kernels, config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings
    )


def _build_layer(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    rope: RotaryEmbedding,
    *,
    is_dense: bool,
    has_indexer: bool,
) -> list[ResidualBlock]:
    hidden_size = config.hidden_size
    is_v2 = config.model_type == "deepseek_v2"
    is_glm5 = config.model_type == "glm_moe_dsa"
    interleaved = config.model_type in WITH_SPARSE_ATTENTION or is_v2 or bool(config.rope_interleave)

    def norm(name: str) -> Norm:
        return weights.norm(name, hidden_size, config.rms_norm_eps)

    def feed_forward(module: str) -> tuple[Sublayer, ...]:
        if is_dense:
            return (build_mlp(weights, module, hidden_size, config.intermediate_size),)
        topk_config = _v2_topk_config(config) if is_v2 else sigmoid_topk_config(config, weights, module)
        return build_routed_and_shared(config, weights, module, topk_config)

    indexer = None
    if has_indexer:
        indexer = build_indexer(config, weights, f"{prefix}.self_attn.indexer", interleaved=is_glm5)
    attention = build_mla(config, weights, f"{prefix}.self_attn", rope, interleaved, indexer)
    return [
        ResidualBlock(norm(f"{prefix}.input_layernorm"), (attention,)),
        ResidualBlock(norm(f"{prefix}.post_attention_layernorm"), feed_forward(f"{prefix}.mlp")),
    ]


def _check_v2(config: SimpleNamespace) -> None:
    """Besides what is not implemented, this refuses what transformers and DeepSeek's own code compute differently."""
    require(config, "rope_interleave", True)
    require(config, "scoring_func", "softmax")
    require(config, "use_mla", True)
    require(config, "rswa_window", None)  # a window that only vLLM applies
    require(config, "topk_method", "greedy", "group_limited_greedy")
    require(config, "norm_topk_prob", False, None)  # transformers ignores it

    # Given only one of the two, DeepSeek takes mscale as 1 or mscale_all_dim as 0, and transformers does that to both.
    rope = config.rope_parameters
    mscales = (rope.get("mscale"), rope.get("mscale_all_dim"))
    if rope["rope_type"] == "yarn" and not all(mscales) and (mscales[0] not in (None, 1) or mscales[1]):
        raise StartupError("YaRN's mscale and mscale_all_dim must be given together for deepseek_v2")


def _v2_topk_config(config: SimpleNamespace) -> TopKConfig:
    """Softmax scores. In group-limited routing, a group's score is that of its best expert."""
    greedy = TopKConfig(config.num_experts_per_tok, renormalize=False, scale=config.routed_scaling_factor)
    if config.topk_method == "greedy":
        return greedy
    if not config.n_group or not config.topk_group:
        raise StartupError("the topk_method group_limited_greedy needs n_group and topk_group")
    return replace(greedy, num_groups=config.n_group, topk_groups=config.topk_group, group_score_terms=1)


def _dense_layers(config: SimpleNamespace) -> list[bool]:
    """For each layer, whether it has an MLP in place of experts."""
    if config.model_type in ("deepseek_v2", "deepseek_v3"):
        return [index < (config.first_k_dense_replace or 0) for index in range(config.num_hidden_layers)]
    return [kind == "dense" for kind in _layer_kinds(config, "mlp_layer_types", "dense", "sparse")]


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
