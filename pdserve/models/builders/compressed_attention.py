"""Builds DeepSeek-V4's attention, with its compressors and its indexer, and declares the state that they keep."""

import math
from types import SimpleNamespace

import torch

from pdserve.errors import StartupError
from pdserve.kernels.compressed import Compressor, WindowAttention
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.compressed_attention import CompressedAttention, EntryIndexer, KVCompressor
from pdserve.layers.rope import RotaryEmbedding
from pdserve.models.builders.weights import OutputShard, WeightAndBias, WeightLoader, head_range
from pdserve.state.layout import StateSpec, round_up

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
STATE_NAMES = {SPARSE: "csa", "heavily_compressed_attention": "hca"}
SLICE_MULTIPLE = 4  # so that a slice is whole 32-bit words in any type, and has room for int8's scale on the wire


def build_compressed_attention(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, layer_type: str, rope: RotaryEmbedding
) -> CompressedAttention:
    """This rank's heads of an attention module. Every rank holds whole what fills the cache."""
    hidden_size = config.hidden_size
    num_heads = config.num_attention_heads
    dim = config.head_dim
    eps = config.rms_norm_eps
    heads = weights.parallel.local_heads(num_heads, "attention heads")

    compressor = None
    indexer = None
    if layer_type != SLIDING:
        name = STATE_NAMES[layer_type]
        compressor = _build_compressor(config, weights, f"{prefix}.compressor", name, layer_type, dim, rope)
    if layer_type == SPARSE:
        indexer = _build_indexer(config, weights, f"{prefix}.compressor.indexer", rope)

    q_shard = OutputShard(f"{prefix}.q_b_proj", num_heads * dim, head_range(heads, dim))
    sinks = weights.read_float32(f"{prefix}.sinks", (num_heads,), heads)
    o_a_proj, o_b_proj = _output_projections(config, weights, prefix, heads)
    return CompressedAttention(
        window_spec=StateSpec("window", 1, 1, dim, config.sliding_window),
        q_a_proj=weights.replicated(f"{prefix}.q_a_proj", config.q_lora_rank, hidden_size),
        q_a_norm=weights.norm(f"{prefix}.q_a_norm", config.q_lora_rank, eps),
        q_b_proj=weights.column_parallel([q_shard], config.q_lora_rank),
        kv_proj=weights.replicated(f"{prefix}.kv_proj", dim, hidden_size),
        kv_norm=weights.norm(f"{prefix}.kv_norm", dim, eps),
        o_a_proj=o_a_proj,
        o_b_proj=o_b_proj,
        settings=WindowAttention(config.sliding_window, dim**-0.5, sinks, eps),
        rope=rope,
        compressor=compressor,
        indexer=indexer,
    )


def _build_compressor(
    config: SimpleNamespace,
    weights: WeightLoader,
    prefix: str,
    name: str,
    layer_type: str,
    dim: int,
    rope: RotaryEmbedding,
) -> KVCompressor:
    """A compressor with entries of `dim` numbers. `name` starts the names of its state."""
    ratio = config.compress_rates.get(layer_type)
    if not isinstance(ratio, int) or ratio < 2:
        raise StartupError(f"compress_rates must have a whole number of at least 2 for {layer_type}, not {ratio!r}")
    blocks_per_entry = 2 if layer_type == SPARSE else 1
    width = blocks_per_entry * dim
    window = max(blocks_per_entry * ratio, ratio + 1)  # the tokens that are pooled, or back to the last block's end

    # DeepSeek leaves these two unquantized, and so does --quantization.
    projections = [
        weights.read(f"{prefix}.{module}.weight", (width, config.hidden_size)) for module in ("kv_proj", "gate_proj")
    ]
    position_bias = weights.read_float32(f"{prefix}.position_bias", (ratio, width))
    norm = weights.norm(f"{prefix}.kv_norm", dim, config.rms_norm_eps)
    return KVCompressor(
        # The gates go into a softmax, which would turn FP8's rounding of one near 8 into an error of 60%.
        inputs_spec=StateSpec(f"{name}_inputs", 1, 1, 2 * width, window, precise=True),
        slices_spec=StateSpec(f"{name}_entries", 1, 1, round_up(math.ceil(dim / ratio), SLICE_MULTIPLE)),
        kv_gate_proj=weights.pack(torch.cat(projections)),
        pooling=Compressor(position_bias, norm, rope.inv_freq, rope.scale),
    )


def _build_indexer(config: SimpleNamespace, weights: WeightLoader, prefix: str, rope: RotaryEmbedding) -> EntryIndexer:
    """It leaves out the scores' positive factors, which change no choice."""
    num_heads = config.index_n_heads
    dim = config.index_head_dim
    rotary_dim = 2 * len(rope.inv_freq)
    if dim < rotary_dim:
        raise StartupError(f"index_head_dim ({dim}) must be at least qk_rope_head_dim ({rotary_dim})")
    head_weights = weights.read(f"{prefix}.scorer.weights_proj.weight", (num_heads, config.hidden_size))
    return EntryIndexer(
        compressor=_build_compressor(config, weights, prefix, "index", SPARSE, dim, rope),
        q_proj=weights.replicated(f"{prefix}.q_b_proj", num_heads * dim, config.q_lora_rank),
        weights_proj=weights.kernels.pack(head_weights, torch.float32),
        top_k=config.index_topk,
    )


def _output_projections(
    config: SimpleNamespace, weights: WeightLoader, prefix: str, heads: range
) -> tuple[PackedWeight, PackedWeight]:
    """o_a_proj, which takes each group of heads to a low rank, and o_b_proj, which joins the groups.

    Where ranks outnumber the groups, each has some columns of one group. Both are linear, so the all-reduce adds up.
    """
    num_groups = config.o_groups
    rank = config.o_lora_rank
    if config.num_attention_heads % num_groups:
        raise StartupError(
            f"num_attention_heads ({config.num_attention_heads}) must be a multiple of o_groups ({num_groups})"
        )
    heads_per_group = config.num_attention_heads // num_groups
    groups = weights.parallel.local_heads(num_groups, "output groups (o_groups)", replicate=True)
    first_in_group = heads.start % heads_per_group
    columns = head_range(range(first_in_group, first_in_group + min(len(heads), heads_per_group)), config.head_dim)
    name = f"{prefix}.o_a_proj.weight"
    shape = (num_groups * rank, heads_per_group * config.head_dim)

    def read_group(group: int) -> WeightAndBias:
        return weights.read_weight(name, shape, head_range(range(group, group + 1), rank), columns), None

    o_a_proj = weights.pack_stack(name, read_group, groups)
    o_b_proj = weights.row_parallel(
        f"{prefix}.o_b_proj", config.hidden_size, num_groups * rank, head_range(groups, rank)
    )
    return o_a_proj, o_b_proj
