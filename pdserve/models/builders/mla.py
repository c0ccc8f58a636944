"""Builds multi-head latent attention (MLA) and its sparse indexer, from DeepSeek's tensor names."""

import math
from types import SimpleNamespace

import torch

from pdserve.errors import StartupError
from pdserve.layers.mla import Indexer, MLAttention
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.weights import OutputShard, WeightLoader, head_range
from pdserve.state.layout import StateSpec

EPS = 1e-6  # of the norms in here, whatever the config's is


def build_mla(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    rope: RotaryEmbedding,
    interleaved: bool,
    indexer: Indexer | None,
) -> MLAttention:
    """This rank's heads of an MLA module. Every rank holds the projections into the latent spaces whole."""
    _check_sizes(config)
    hidden_size = config.hidden_size
    num_heads = config.num_attention_heads
    bias = config.attention_bias
    nope_dim = config.qk_nope_head_dim
    v_dim = config.v_head_dim
    qk_dim = nope_dim + config.qk_rope_head_dim
    cached_dim = config.kv_lora_rank + config.qk_rope_head_dim
    heads = weights.parallel.local_heads(num_heads, "attention heads")

    q_lora = None
    q_module = f"{prefix}.q_proj"
    if config.q_lora_rank:
        q_a_proj = weights.replicated(f"{prefix}.q_a_proj", config.q_lora_rank, hidden_size, bias=bias)
        q_lora = (q_a_proj, weights.norm(f"{prefix}.q_a_layernorm", config.q_lora_rank, EPS))
        q_module = f"{prefix}.q_b_proj"
    q_shard = OutputShard(q_module, num_heads * qk_dim, head_range(heads, qk_dim))

    # kv_b_proj has each head's key rows and then its value rows. The first are absorbed into the query, transposed.
    # Its groups would then run down the columns, so it is never kept quantized.
    kv_b_shape = (num_heads * (nope_dim + v_dim), config.kv_lora_rank)
    kv_b_proj = weights.read(f"{prefix}.kv_b_proj.weight", kv_b_shape, head_range(heads, nope_dim + v_dim))
    w_uk, w_uv = kv_b_proj.unflatten(0, (len(heads), -1)).split([nope_dim, v_dim], dim=1)
    return MLAttention(
        state_spec=StateSpec("latent", 1, 1, cached_dim),
        q_lora=q_lora,
        q_proj=weights.column_parallel([q_shard], config.q_lora_rank or hidden_size),
        kv_a_proj=weights.replicated(f"{prefix}.kv_a_proj_with_mqa", cached_dim, hidden_size, bias=bias),
        kv_a_norm=weights.norm(f"{prefix}.kv_a_layernorm", config.kv_lora_rank, EPS),
        w_uk=weights.kernels.moe.stack_weights(map(weights.pack, w_uk.mT), len(heads)),
        w_uv=weights.kernels.moe.stack_weights(map(weights.pack, w_uv), len(heads)),
        o_proj=weights.row_parallel(
            f"{prefix}.o_proj", hidden_size, num_heads * v_dim, head_range(heads, v_dim), bias=bias
        ),
        scale=_yarn_mscale(config) ** 2 / math.sqrt(qk_dim),
        rope=rope,
        interleaved=interleaved,
        indexer=indexer,
        kv_scales=weights.checkpoint.kv_scales(prefix),
    )


def build_indexer(config: SimpleNamespace, weights: WeightLoader, prefix: str, interleaved: bool) -> Indexer:
    """The indexer of sparse attention. It leaves out the scores' positive factors, which change no choice."""
    hidden_size = config.hidden_size
    num_heads = config.index_n_heads
    dim = config.index_head_dim
    if dim < config.qk_rope_head_dim:
        raise StartupError(f"index_head_dim ({dim}) must be at least qk_rope_head_dim ({config.qk_rope_head_dim})")
    if min(num_heads, config.index_topk, config.q_lora_rank or 0) < 1:
        raise StartupError("sparse attention needs index_n_heads, index_topk and q_lora_rank of at least 1")
    return Indexer(
        state_spec=StateSpec("index", 1, 1, dim),
        q_proj=weights.replicated(f"{prefix}.wq_b", num_heads * dim, config.q_lora_rank),
        k_proj=weights.replicated(f"{prefix}.wk", dim, hidden_size),
        k_norm=weights.norm(f"{prefix}.k_norm", dim, EPS, center=True),
        weights_proj=weights.kernels.pack(
            weights.read(f"{prefix}.weights_proj.weight", (num_heads, hidden_size)), torch.float32
        ),
        interleaved=interleaved,
        top_k=config.index_topk,
    )


def _check_sizes(config: SimpleNamespace) -> None:
    num_heads = config.num_attention_heads
    if config.num_key_value_heads != num_heads:
        raise StartupError(f"num_key_value_heads must equal num_attention_heads ({num_heads}) in latent attention")
    for field in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
        if not vars(config)[field]:
            raise StartupError(f"{field} {vars(config)[field]} is not supported; it must be at least 1")
    if config.qk_rope_head_dim % 2:
        raise StartupError(f"qk_rope_head_dim must be even, not {config.qk_rope_head_dim}")


def _yarn_mscale(config: SimpleNamespace) -> float:
    """The factor that a scaled RoPE puts on whole queries and keys, and not only on the part that it rotates."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    if not rope.get("factor"):
        raise StartupError("mscale_all_dim needs a factor beside it")
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"])))
