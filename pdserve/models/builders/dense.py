"""Builds attention, MLPs and the decoder around them, from the tensor names that Llama and most others use."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import QueryScale
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, ResidualBlock
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.layers.mlp import MLP
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.hf_config import head_dim
from pdserve.models.builders.weights import OutputShard, WeightAndBias, WeightLoader, head_range, scaled, shifted
from pdserve.state.layout import StateSpec
from pdserve.system.processes import trim_heap


def build_rope(config: SimpleNamespace, weights: WeightLoader, *, partial: bool = False) -> RotaryEmbedding:
    """The RoPE that all of a model's layers share. With `partial`, its `partial_rotary_factor` applies."""
    return RotaryEmbedding(
        weights.kernels, config.rope_parameters, head_dim(config), config.max_position_embeddings, partial=partial
    )


def weightless_norm(weights: WeightLoader, size: int, eps: float, gain: float = 1.0) -> Norm:
    """An RMS norm that has no tensor in the checkpoint."""
    return Norm(torch.full((size,), gain, device=weights.kernels.device), eps)


def build_attention(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    rope: RotaryEmbedding | None,
    *,
    input_size: int | None = None,
    scale: float | None = None,
    query_scale: QueryScale | None = None,
    window: int | None = None,
    chunked: bool = False,
    bias: bool = False,
    out_bias: bool = False,
    qk_norms: tuple[Norm, Norm] | None = None,
    qk_norm_over_heads: bool = False,
    value_norm: Norm | None = None,
    sinks: bool = False,
    softcap: float | None = None,
    gated: bool = False,
    fused: bool = False,
    keys_as_values: bool = False,
    interleaved_rope: bool = False,
    input_scale: float = 1.0,
    key_scale: float = 1.0,
    out_scale: float = 1.0,
) -> Attention:
    """This rank's heads of an attention module, with q_proj, k_proj and v_proj fused into one matmul.

    `scale` is that of the scores, and defaults to 1 / sqrt(head_dim). `bias` is for those three projections, and
    `out_bias` for o_proj. `input_size` is the width of their input, and defaults to the hidden size.
    `Attention` describes the options that it shares. The others say how the weights are stored:

    - `qk_norm_over_heads`: q_norm and k_norm have a weight for each output of their projection, and are read here.
    - `gated`: each head of q_proj is a query and then a gate for that head's output.
    - `fused`: the three projections are one module, qkv_proj.
    - `keys_as_values`: k_proj stands in for v_proj.
    - `interleaved_rope`: RoPE turns neighbouring dimensions of the whole head. Any `qk_norms` must be weightless.
    """
    hidden_size = config.hidden_size
    input_size = input_size or hidden_size
    dim = head_dim(config)
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads
    if num_kv_heads < 1 or num_heads % num_kv_heads:
        raise StartupError(
            f"num_attention_heads ({num_heads}) must be a multiple of num_key_value_heads ({num_kv_heads})"
        )
    if window is not None and window < 1:
        raise StartupError(f"sliding_window must be at least 1, not {window}")
    heads = weights.parallel.local_heads(num_heads, "attention heads")
    kv_heads = weights.parallel.local_heads(num_kv_heads, "KV heads", replicate=True)
    q_rows = head_range(heads, dim)
    kv_rows = head_range(kv_heads, dim)
    rows_per_head = 2 * dim if gated else dim

    def q_shards(offset: int) -> list[OutputShard]:
        """The queries of this rank's heads, or with an `offset` of `dim` their gates."""
        runs = [shifted(range(dim), head * rows_per_head + offset) for head in heads] if gated else [q_rows]
        return [OutputShard(f"{prefix}.q_proj", num_heads * rows_per_head, run) for run in runs]

    def project(shards: list[OutputShard], scales: float | Tensor = 1.0) -> PackedWeight:
        return weights.column_parallel(shards, input_size, bias=bias, scale=scales, input_scale=input_scale)

    def norm_over_heads(module: str, count: int, rows: range) -> Norm:
        return Norm(weights.read_float32(f"{prefix}.{module}.weight", (count * dim,), rows), config.rms_norm_eps)

    kv_modules = ("k_proj", "k_proj" if keys_as_values else "v_proj")
    qkv_shards = q_shards(0) + [OutputShard(f"{prefix}.{module}", num_kv_heads * dim, kv_rows) for module in kv_modules]
    if fused:
        qkv_shards = _within(f"{prefix}.qkv_proj", qkv_shards)
    qkv_scales = _row_scales((1.0, len(q_rows)), (key_scale, len(kv_rows)), (1.0, len(kv_rows)))
    if interleaved_rope:
        qkv_weight, qkv_bias = _read_deinterleaved(weights, qkv_shards, input_size, dim, bias)
        qkv_proj = weights.pack(qkv_weight, qkv_bias, scale=qkv_scales, input_scale=input_scale)
    else:
        qkv_proj = project(qkv_shards, qkv_scales)
    if qk_norm_over_heads:
        qk_norms = (norm_over_heads("q_norm", num_heads, q_rows), norm_over_heads("k_norm", num_kv_heads, kv_rows))
    return Attention(
        state_spec=StateSpec("window" if window else "attention", num_kv_heads, 2, dim, window),
        qkv_proj=qkv_proj,
        o_proj=weights.row_parallel(
            f"{prefix}.o_proj", hidden_size, num_heads * dim, q_rows, bias=out_bias, scale=out_scale
        ),
        scale=dim**-0.5 if scale is None else scale,
        rope=rope,
        qk_norms=qk_norms,
        sinks=weights.read_float32(f"{prefix}.sinks", (num_heads,), heads) if sinks else None,
        softcap=softcap,
        gate_proj=project(q_shards(dim)) if gated else None,
        kv_scales=weights.checkpoint.kv_scales(prefix),
        qk_norm_over_heads=qk_norm_over_heads,
        value_norm=value_norm,
        query_scale=query_scale,
        chunked=chunked,
    )


def build_shared_kv_attention(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    source: Attention,
    source_layer: int,
    q_norm: Norm,
    *,
    bias: bool = False,
) -> Attention:
    """Attention with its own q_proj, q_norm and o_proj, over the KV cache of `source`, which it is otherwise like.

    `source` is the attention of the layer `source_layer`, on the same pipeline stage.
    """
    hidden_size = config.hidden_size
    dim = source.state_spec.dim
    q_width = config.num_attention_heads * dim
    q_rows = head_range(weights.parallel.local_heads(config.num_attention_heads, "attention heads"), dim)
    return replace(
        source,
        qkv_proj=weights.column_parallel([OutputShard(f"{prefix}.q_proj", q_width, q_rows)], hidden_size, bias=bias),
        o_proj=weights.row_parallel(f"{prefix}.o_proj", hidden_size, q_width, q_rows, bias=bias),
        qk_norms=(q_norm, q_norm),  # it has no keys to norm
        value_norm=None,
        kv_layer=source_layer,
    )


def build_mlp(
    weights: WeightLoader,
    prefix: str,
    hidden_size: int,
    intermediate_size: int,
    activation: Activation = Activation.SWIGLU,
    *,
    bias: bool = False,
    fused: bool = False,
    gate_scale: float = 1.0,
    out_scale: float = 1.0,
) -> MLP:
    """This rank's shard of an MLP, with any gate_proj fused into up_proj.

    With `fused`, the checkpoint has the two as one module, gate_up_proj. `gate_scale` precedes the activation.
    """
    shard = weights.mlp_shard(f"{prefix}.down_proj", intermediate_size)
    modules = {"gate_proj": gate_scale, "up_proj": 1.0} if activation.gated else {"up_proj": 1.0}
    shards = [OutputShard(f"{prefix}.{module}", intermediate_size, shard) for module in modules]
    if fused:
        shards = _within(f"{prefix}.gate_up_proj", shards)
    scales = _row_scales(*((scale, len(shard)) for scale in modules.values()))
    return MLP(
        up_proj=weights.column_parallel(shards, hidden_size, bias=bias, activation=activation, scale=scales),
        down_proj=weights.row_parallel(
            f"{prefix}.down_proj", hidden_size, intermediate_size, shard, bias=bias, scale=out_scale
        ),
    )


def assemble_decoder(
    config: SimpleNamespace,
    weights: WeightLoader,
    build_layer: Callable[[int], list[ResidualBlock]],
    build_final_norm: Callable[[], Norm],
    max_positions: int,
    *,
    embedding_name: str = "embed_tokens",
    position_embedding_name: str | None = None,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
    logit_softcap: float | None = None,
    local_layers: range | None = None,
) -> Decoder:
    """Puts this rank's pipeline stage together. The two callbacks are called only for what the stage holds.

    `local_layers` are the stage's layers, for a model that cannot be cut into equal parts.
    """
    hidden_size = config.hidden_size
    vocab_size = config.vocab_size
    if local_layers is None:
        local_layers = weights.parallel.local_layers(config.num_hidden_layers)

    # The largest weights go first: packing one briefly holds it three times, which then fits in what is yet to load.
    embedding = None
    if local_layers.start == 0:
        positions = None
        if position_embedding_name is not None:
            positions = weights.vocab_parallel(position_embedding_name, max_positions, hidden_size)
        tokens = weights.vocab_parallel(embedding_name, vocab_size, hidden_size)
        embedding = Embedding(tokens, embedding_scale, positions)

    lm_head = None
    if local_layers.stop == config.num_hidden_layers:
        weight = weights.kernels.as_lm_head(_lm_head_weight(config, weights, embedding_name, embedding))
        if logit_scale != 1:
            weight = scaled(weight, _row_scales((logit_scale, weight.out_features)))
        if logit_softcap:
            weight = replace(weight, activation=Activation.SOFTCAP, limit=logit_softcap)
        lm_head = LMHead(build_final_norm(), weight, vocab_size)

    layers = {}
    for index in local_layers:
        layers[index] = build_layer(index)
        trim_heap()  # or the holes that unpacked weights leave can add up to a second copy of the model
    decoder = Decoder(
        weights.kernels, weights.parallel, embedding, layers, lm_head, hidden_size, vocab_size, max_positions
    )
    attentions = [sublayer for _, sublayer in decoder.sublayers() if isinstance(sublayer, Attention)]
    windows = {each.state_spec.window for each in attentions if each.state_spec.window}
    if len(windows) > 1:
        raise StartupError(f"windows of different sizes in one model are not supported: {sorted(windows)}")
    return decoder


def _lm_head_weight(
    config: SimpleNamespace, weights: WeightLoader, embedding_name: str, embedding: Embedding | None
) -> PackedWeight:
    """The LM head's weight, which is the embedding's own tensor where the two are tied and on the same stage."""
    # As in transformers, a head that is on disk and differs from the embedding wins over the config.
    only_embedding = config.tie_word_embeddings and "lm_head.weight" not in weights.checkpoint
    if embedding and only_embedding:
        return embedding.tokens.weight
    name = embedding_name if only_embedding else "lm_head"
    head = weights.vocab_parallel(name, config.vocab_size, config.hidden_size).weight
    if embedding and config.tie_word_embeddings and are_equal(head, embedding.tokens.weight):
        return embedding.tokens.weight
    return head


def are_equal(one: PackedWeight, other: PackedWeight) -> bool:
    """Whether the two have the same bits, in their scales too."""

    def is_same(first: object, second: object) -> bool:
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))
        return type(first) is type(second) and first == second

    return all(map(is_same, vars(one).values(), vars(other).values()))


def _within(fused_module: str, shards: list[OutputShard]) -> list[OutputShard]:
    """The same rows, where the shards' modules are stored one after another as `fused_module`."""
    *starts, total = accumulate((shard.out_features for shard in shards), initial=0)
    return [
        OutputShard(fused_module, total, shifted(shard.rows, start))
        for shard, start in zip(shards, starts, strict=True)
    ]


def _read_deinterleaved(
    weights: WeightLoader, qkv_shards: list[OutputShard], hidden_size: int, dim: int, bias: bool
) -> WeightAndBias:
    """The QKV projection, with each query and key head's even rows before its odd ones, as the kernels pair them.

    Scores do not depend on an order that queries and keys share.
    """
    parts = [weights.read_weight(f"{module}.weight", (size, hidden_size), rows) for module, size, rows in qkv_shards]
    weight = weights.join(" and ".join(shard.module for shard in qkv_shards), parts)
    order = torch.arange(len(weight), device=weights.kernels.device)
    qk_width = len(weight) - len(qkv_shards[-1].rows)
    order = torch.cat([order[:qk_width].view(-1, dim // 2, 2).mT.flatten(), order[qk_width:]])
    if not bias:
        return weight[order], None
    biases = torch.cat([weights.read(f"{module}.bias", (size,), rows) for module, size, rows in qkv_shards])
    return weight[order], biases[order]


def _row_scales(*runs: tuple[float, int]) -> Tensor:
    """A scale for each row of a fused weight, from runs of (scale, number of rows)."""
    return torch.cat([torch.full((count,), float(scale)) for scale, count in runs])
