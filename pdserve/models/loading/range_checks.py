"""Start-up checks that a model keeps its answers where its weights or its KV cache are narrowed to float16 or FP8.

float16 reaches 65,504, and its smallest step is 2**-24. Trained models have many numbers below that step, and losing
them is harmless unless something large multiplies them later. So these checks look for large weights, and for tensors
that are tiny as a whole. What depends on the prompt is checked as it is computed: see `kernels/ranges.py`.
"""

import math

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import PackedWeight
from pdserve.kernels.overflow import NARROW_KV_DTYPES
from pdserve.layers.attention import Attention
from pdserve.layers.decoder import Decoder, Sublayer
from pdserve.layers.mla import Indexer, MLAttention

MAX_GAIN = 2.0**8
"""The largest weight of a matrix. It turns float16's rounding of a tiny number into an error of at most 2**-17."""
MAX_NORM_GAIN = 2.0**12
"""The same for a norm, whose weights are near 1 where a matrix's are near 0.02."""
SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def float16_problem(name: str, tensor: Tensor) -> str | None:
    """Why a checkpoint's tensor keeps the model from being narrowed to float16, if it does.

    Vectors stay in float32, but a norm's weights multiply what a narrowed matrix gives or takes.
    """
    is_matrix = tensor.ndim > 1
    is_norm = tensor.ndim == 1 and name.endswith("weight")
    if tensor.dtype is torch.float16 or not (is_matrix or is_norm):
        return None
    size = _largest(tensor)
    if size > (MAX_GAIN if is_matrix else MAX_NORM_GAIN):
        return f"the tensor {name} has numbers as large as {size:.3g}"
    if is_matrix and 0 < size < SMALLEST_NORMAL:
        return f"the tensor {name} has no number larger than {size:.3g}"
    return None


def check_pool_range(decoder: Decoder, pool_dtype: torch.dtype) -> None:
    """Refuses a narrow pool for a model that would magnify what the pool loses of small numbers."""
    if pool_dtype not in NARROW_KV_DTYPES:
        return
    for layer, blocks in decoder.layers.items():
        for part in (part for block in blocks for part in block.sublayers):
            if problem := _pool_problem(part, pool_dtype):
                raise StartupError(
                    f"a KV cache in {str(pool_dtype).removeprefix('torch.')} lacks the range for this model: "
                    f"in layer {layer}, {problem}. Use --kv-cache-dtype bfloat16."
                )


def _pool_problem(part: Sublayer, pool_dtype: torch.dtype) -> str | None:
    if isinstance(part, Attention):
        gain = _gain(part.o_proj)
    elif isinstance(part, MLAttention):
        gain = _gain(part.w_uv) * _gain(part.o_proj)
        if part.indexer is not None and (problem := _index_problem(part.indexer, pool_dtype)):
            return problem
    else:
        return None
    return f"the cached values are multiplied by up to {gain:.3g}" if gain > MAX_GAIN else None


def _index_problem(indexer: Indexer, pool_dtype: torch.dtype) -> str | None:
    """A selection does not change with the scale of its keys or queries, so nothing large need go with tiny ones."""
    norm = indexer.k_norm
    key_size = _largest(norm.weight) + (0 if norm.bias is None else _largest(norm.bias))
    largest_key = key_size * math.sqrt(2 * len(norm.weight))  # after the norm and RoPE
    if key_size < SMALLEST_NORMAL or largest_key > torch.finfo(pool_dtype).max:
        return f"the index keys have a size of about {key_size:.3g}"
    query_gain = _gain(indexer.q_proj)
    if not SMALLEST_NORMAL <= query_gain <= MAX_GAIN:
        return f"the index queries have weights of up to {query_gain:.3g}"
    return None


def _gain(packed: PackedWeight) -> float:
    return _largest(packed.weight) * (1 if packed.scale is None else _largest(packed.scale))


def _largest(tensor: Tensor) -> float:
    """The largest magnitude, without a copy of the tensor."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))
