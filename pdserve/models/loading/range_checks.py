"""Start-up checks that a model keeps its answers where its weights or its KV cache are downcast to float16 or FP8.

float16 reaches 65,504, and its smallest step is 2**-24. Trained models have many numbers below that step, and losing
them is harmless unless something large multiplies them later. So these checks look for large weights, and for tensors
that are tiny as a whole. What depends on the prompt is checked as it is computed: see `kernels/overflow.py`.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Kernels
from pdserve.kernels.overflow import NARROW_KV_DTYPES
from pdserve.kernels.quantized import QuantizedWeight, Weight
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.compressed_attention import CompressedAttention
from pdserve.layers.decoder import Decoder, Sublayer
from pdserve.layers.mla import Indexer, MLAttention

MAX_GAIN = 2.0**8
"""The largest weight of a matrix. It turns float16's rounding of a tiny number into an error of at most 2**-17."""
MAX_NORM_GAIN = 2.0**12
"""The same for a norm, whose weights are near 1 where a matrix's are near 0.02."""
SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
ROWS_AT_ONCE = 256  # of a quantized weight, which is never dequantized whole


def float16_problem(name: str, weight: Weight) -> str | None:
    """Why a checkpoint's tensor keeps the model from being downcast to float16, if it does.

    Vectors stay in float32, but a norm's weights multiply what a downcast matrix gives or takes.
    """
    is_matrix = len(weight.shape) > 1
    is_norm = len(weight.shape) == 1 and name.endswith("weight")
    if isinstance(weight, QuantizedWeight):
        if _is_plainly_in_range(weight):
            return None
        starts = range(0, len(weight), ROWS_AT_ONCE)
        size = max((_largest(weight[start : start + ROWS_AT_ONCE].dequantize()) for start in starts), default=0.0)
    elif weight.dtype is not torch.float16 and (is_matrix or is_norm):
        size = _largest(weight)
    else:
        return None
    if size > (MAX_GAIN if is_matrix else MAX_NORM_GAIN):
        return f"the tensor {name} has numbers as large as {size:.3g}"
    if is_matrix and 0 < size < SMALLEST_NORMAL:
        return f"the tensor {name} has no number larger than {size:.3g}"
    return None


def check_pool_range(decoder: Decoder, pool_dtype: torch.dtype) -> None:
    """Refuses a float16 or FP8 KV cache for a model that would magnify what that loses of small numbers."""
    if pool_dtype not in NARROW_KV_DTYPES:
        return
    for layer, sublayer in decoder.sublayers():
        if problem := _pool_problem(decoder.kernels, sublayer, pool_dtype):
            raise StartupError(
                f"a KV cache in {str(pool_dtype).removeprefix('torch.')} lacks the range for this model: "
                f"in layer {layer}, {problem}. Use --kv-cache-dtype bfloat16."
            )


def _pool_problem(kernels: Kernels, sublayer: Sublayer, pool_dtype: torch.dtype) -> str | None:
    """Why this sublayer cannot keep its KV cache in `pool_dtype`, if it cannot."""
    if isinstance(sublayer, Attention):
        gain = _gain(kernels, sublayer.o_proj)
    elif isinstance(sublayer, MLAttention):
        gain = _gain(kernels, sublayer.w_uv) * _gain(kernels, sublayer.o_proj)
        if sublayer.indexer is not None and (problem := _index_problem(kernels, sublayer.indexer, pool_dtype)):
            return problem
    elif isinstance(sublayer, CompressedAttention):
        gain = _gain(kernels, sublayer.o_b_proj)
        if sublayer.o_a_proj.scheme is None:  # `_gain` cannot read a quantized stack
            gain *= _gain(kernels, sublayer.o_a_proj)
    else:
        return None
    return f"the cached values are multiplied by up to {gain:.3g}" if gain > MAX_GAIN else None


def _index_problem(kernels: Kernels, indexer: Indexer, pool_dtype: torch.dtype) -> str | None:
    """An indexer's choice ignores the scale of its keys and queries, so tiny ones need have no large weight."""
    norm = indexer.k_norm
    key_size = _largest(norm.weight) + (0 if norm.bias is None else _largest(norm.bias))
    largest_key = key_size * math.sqrt(2 * len(norm.weight))  # after the norm and RoPE
    if key_size < SMALLEST_NORMAL or largest_key > torch.finfo(pool_dtype).max:
        return f"the index keys have a size of about {key_size:.3g}"
    query_gain = _gain(kernels, indexer.q_proj)
    if not SMALLEST_NORMAL <= query_gain <= MAX_GAIN:
        return f"the index queries have weights of up to {query_gain:.3g}"
    return None


def _gain(kernels: Kernels, packed: PackedWeight) -> float:
    """The most that a linear layer multiplies any one input by."""
    if packed.scheme is None:
        return _largest_unquantized(kernels, packed) * (1 if packed.scale is None else _largest(packed.scale))
    return _largest_in_rows(kernels, packed)  # which come with all their scales


def _largest_unquantized(kernels: Kernels, packed: PackedWeight) -> float:
    """The largest magnitude in a weight or a stack of them, without its row scales."""
    if packed.escapes is None:
        return _largest(packed.weight)
    if packed.escapes.ndim == 2:
        return _largest_in_rows(kernels, packed)
    members = zip(packed.weight, packed.escapes, strict=True)
    return max(_largest_in_rows(kernels, replace(packed, weight=each, escapes=escapes)) for each, escapes in members)


def _largest_in_rows(kernels: Kernels, packed: PackedWeight) -> float:
    """Only its kernel set knows the layout of a quantized or compressed weight, so this reads it through `embed`."""
    rows = torch.arange(packed.out_features, dtype=torch.int32, device=kernels.device)
    return max(_largest(kernels.embed(some, packed)) for some in rows.split(ROWS_AT_ONCE))


def _is_plainly_in_range(weight: QuantizedWeight) -> bool:
    """Whether its scales rule out a large number, and its first row that all are tiny. That spares reading the rest."""
    scales = [each for each in (weight.group_scales, weight.row_scales) if each is not None]
    bound = weight.scheme.value_type.largest * math.prod(_largest(each.float()) for each in scales)
    return bound <= MAX_GAIN and _largest(weight[:1].dequantize()) >= SMALLEST_NORMAL


def _largest(tensor: Tensor) -> float:
    """The largest magnitude, without a copy of the tensor."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))
