"""Builds latent attention and its indexer, from DeepSeek's names."""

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
    at: str,
    rope: RotaryEmbedding,
    interleaved: bool,
    indexer: Indexer | None,
) -> MLAttention:
    hidden, count, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
    rank, plain, turned, value = (
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
    )
    if config.num_key_value_heads != count:
        raise StartupError(f"num_key_value_heads must equal num_attention_heads ({count}) in latent attention")
    for field in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"):
        if not vars(config)[field]:
            raise StartupError(f"{field} {vars(config)[field]} is not supported; it must be at least 1")
    if turned % 2:
        raise StartupError(f"qk_rope_head_dim must be even, not {turned}")
    heads, compress, q = weights.parallel.local_heads(count, "attention heads"), None, "q_proj"
    if low := config.q_lora_rank:
        compress = (
            weights.replicated(f"{at}.q_a_proj", low, hidden, bias=bias),
            weights.norm(f"{at}.q_a_layernorm", low, EPS),
        )
        q = "q_b_proj"
    both = weights.read(f"{at}.kv_b_proj.weight", (count * (plain + value), rank), head_range(heads, plain + value))
    keys, values = both.unflatten(0, (len(heads), -1)).split([plain, value], dim=1)
    return MLAttention(
        StateSpec("latent", 1, 1, rank + turned),
        compress,
        weights.column_parallel(
            [OutputShard(f"{at}.{q}", count * (plain + turned), head_range(heads, plain + turned))], low or hidden
        ),
        weights.replicated(f"{at}.kv_a_proj_with_mqa", rank + turned, hidden, bias=bias),
        weights.norm(f"{at}.kv_a_layernorm", rank, EPS),
        weights.kernels.moe.stack_weights(map(weights.pack, keys.mT), len(heads)),
        weights.kernels.moe.stack_weights(map(weights.pack, values), len(heads)),
        weights.row_parallel(f"{at}.o_proj", hidden, count * value, head_range(heads, value), bias=bias),
        _gain(config) ** 2 / math.sqrt(plain + turned),
        rope,
        interleaved,
        indexer,
    )


def build_indexer(config: SimpleNamespace, weights: WeightLoader, at: str, interleaved: bool) -> Indexer:
    """It leaves out the scores' positive factors, which change no selection."""
    hidden, heads, dim = config.hidden_size, config.index_n_heads, config.index_head_dim
    if dim < config.qk_rope_head_dim:
        raise StartupError(f"index_head_dim ({dim}) must be at least qk_rope_head_dim ({config.qk_rope_head_dim})")
    if min(heads, config.index_topk, config.q_lora_rank or 0) < 1:
        raise StartupError("sparse attention needs index_n_heads, index_topk and q_lora_rank of at least 1")
    return Indexer(
        StateSpec("index", 1, 1, dim),
        weights.replicated(f"{at}.wq_b", heads * dim, config.q_lora_rank),
        weights.replicated(f"{at}.wk", dim, hidden),
        weights.norm(f"{at}.k_norm", dim, EPS, center=True),
        weights.kernels.pack(weights.read(f"{at}.weights_proj.weight", (heads, hidden)), torch.float32),
        interleaved,
        config.index_topk,
    )


def _gain(config: SimpleNamespace) -> float:
    """What a stretched RoPE asks of whole queries and keys, beyond the part that it turns."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    if not rope.get("factor"):
        raise StartupError("mscale_all_dim needs a factor beside it")
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"])))
