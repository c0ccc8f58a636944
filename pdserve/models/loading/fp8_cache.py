"""Prepares a model for an FP8 KV cache: applies the checkpoint's KV scales, and checks that the numbers are not tiny.

The cache holds each key or value divided by its layer's scale. No kernel knows of that, because the scales are folded
into the float32 row scales, biases and norm weights around the cache: keys shrink as queries grow, and values shrink
as o_proj grows. Each scale is a power of two, so the folding rounds nothing.

A wider cache holds the numbers themselves. `handover/data/wire.py` scales them on the way to or from an FP8 one.
"""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.errors import StartupError
from pdserve.kernels.interface import Kernels
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.attention import Attention
from pdserve.layers.compressed_attention import CompressedAttention
from pdserve.layers.decoder import Decoder, Sublayer
from pdserve.layers.mla import MLAttention
from pdserve.state.layout import StateSpec

log = logging.getLogger(__name__)

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max

HEADROOM = 8
"""How far a number may pass the largest that calibration saw, at least. A checkpoint's scale puts that one at FP8_MAX.

Both sides of a hand-over must choose the same scales, so increment `PROTOCOL_VERSION` with any change to that choice.
"""

# FP8's smallest step is 2**-9. These are root mean squares of a layer's cached numbers.
COARSE_SIZE = 2.0**-7  # rounding errors are 7% of them, where they are 2.7% of larger ones
VANISHING_SIZE = 2.0**-11  # 95% of them round to zero
PROBE_ROWS = 8


def fp8_scales(decoder: Decoder) -> dict[tuple[StateSpec, int], tuple[float, ...]]:
    """What FP8 divides each side of a layer's KV cache by, for the layers that do not yet apply that themselves."""
    scales: dict[tuple[StateSpec, int], tuple[float, ...]] = {}
    for layer, sublayer in decoder.sublayers():
        if isinstance(sublayer, Attention) and sublayer.kv_scales and sublayer.kv_layer is None:
            scales[sublayer.state_spec, layer] = tuple(map(_with_headroom, sublayer.kv_scales))
        elif isinstance(sublayer, MLAttention) and sublayer.kv_scales:
            scales[sublayer.state_spec, layer] = (_latent_scale(sublayer.kv_scales, sublayer.kv_a_norm),)
    return scales


def with_fp8_cache(decoder: Decoder) -> Decoder:
    """The decoder with its KV scales folded in. It is refused if an FP8 cache would round its numbers to zero."""
    scales = fp8_scales(decoder)
    if scales:
        log.info("the FP8 KV cache uses the checkpoint's scales in %d layers", len(scales))

    def folded(layer: int, sublayer: Sublayer) -> Sublayer:
        if isinstance(sublayer, Attention) and sublayer.kv_scales:
            kv_layer = layer if sublayer.kv_layer is None else sublayer.kv_layer
            return _fold_attention(sublayer, *scales[sublayer.state_spec, kv_layer])
        if isinstance(sublayer, MLAttention) and sublayer.kv_scales:
            return _fold_mla(sublayer, *scales[sublayer.state_spec, layer])
        return sublayer

    layers = {
        layer: [replace(block, sublayers=tuple(folded(layer, each) for each in block.sublayers)) for block in blocks]
        for layer, blocks in decoder.layers.items()
    }
    decoder = replace(decoder, layers=layers)
    _check_underflow(decoder)
    return decoder


# Choosing the scales.


def _with_headroom(scale: float) -> float:
    """A checkpoint's scale as a power of two. A scale of 1 is no measurement: ModelOpt writes it for any below that."""
    return 1.0 if scale == 1 else _power_of_two_above(scale * HEADROOM)


def _latent_scale(kv_scales: tuple[float, float], norm: Norm) -> float:
    """MLA caches one vector. The scales may have been measured on the expanded keys, so its norm sets a floor."""
    largest_latent = float(norm.weight.abs().max()) * math.sqrt(len(norm.weight))
    scale = max(map(_with_headroom, kv_scales))
    return _power_of_two_above(max(scale, largest_latent / FP8_MAX))


def _power_of_two_above(number: float) -> float:
    return 2.0 ** math.ceil(math.log2(number))


# Folding them in.


def _fold_attention(attention: Attention, key_scale: float, value_scale: float) -> Attention:
    """Queries take the key's scale, rather than the softmax, so that they too are of a size that float16 holds."""
    qk_norms = attention.qk_norms
    value_norm = attention.value_norm
    qk_factors = [key_scale, 1 / key_scale]
    value_factor = 1 / value_scale

    # A norm would undo a scale of its inputs, and so takes the scale itself.
    if qk_norms is not None:
        qk_norms = (_scaled_norm(qk_norms[0], key_scale), _scaled_norm(qk_norms[1], 1 / key_scale))
        qk_factors = [1.0, 1.0]
    if value_norm is not None:
        value_norm = _scaled_norm(value_norm, value_factor)
        value_factor = 1.0
    return replace(
        attention,
        qkv_proj=_scaled_outputs(attention.qkv_proj, [*qk_factors, value_factor], attention.qkv_widths),
        qk_norms=qk_norms,
        value_norm=value_norm,
        o_proj=_scaled_weight(attention.o_proj, value_scale),
        kv_scales=None,
    )


def _fold_mla(mla: MLAttention, scale: float) -> MLAttention:
    """The cached vector is both key and value. Its norm scales the latent, and kv_a_proj the part that RoPE turns."""
    return replace(
        mla,
        kv_a_proj=_scaled_outputs(mla.kv_a_proj, [1.0, 1 / scale], _kv_a_widths(mla)),
        kv_a_norm=_scaled_norm(mla.kv_a_norm, 1 / scale),
        q_proj=_scaled_outputs(mla.q_proj, [scale], [mla.q_proj.out_features]),
        o_proj=_scaled_weight(mla.o_proj, scale),
        kv_scales=None,
    )


def _kv_a_widths(mla: MLAttention) -> list[int]:
    rank = len(mla.kv_a_norm.weight)
    return [rank, mla.kv_a_proj.out_features - rank]


def _scaled_outputs(packed: PackedWeight, factors: list[float], widths: list[int]) -> PackedWeight:
    """The linear layer with each run of its outputs, of these widths, multiplied by its factor."""
    row_factors = torch.tensor(factors).repeat_interleave(torch.tensor(widths)).to(packed.weight.device)
    if packed.bias is not None:
        bias = packed.bias.clone()
        bias.view(-1)[: len(row_factors)] *= row_factors
        packed = replace(packed, bias=bias)
    return _scaled_weight(packed, row_factors)


def _scaled_weight(packed: PackedWeight, factor: float | Tensor) -> PackedWeight:
    """The linear layer with its weight, but not its bias, multiplied by one factor or by one for each row."""
    scale = torch.ones(packed.out_features, device=packed.weight.device) if packed.scale is None else packed.scale
    return replace(packed, scale=scale * factor)


def _scaled_norm(norm: Norm, factor: float) -> Norm:
    return replace(norm, weight=norm.weight * factor, bias=None if norm.bias is None else norm.bias * factor)


# Underflow. It cannot be caught as a number is stored, since sound models cache some tiny ones, as in dead heads.


def _check_underflow(decoder: Decoder) -> None:
    """Refuses a model in which a layer's cached numbers vanish as a whole, and warns where they lose digits."""
    sizes = [
        (size, f"in layer {layer}, the {name} have a size of about {size:.2g}")
        for layer, blocks in decoder.layers.items()
        for block in blocks
        if block.norm is not None
        for sublayer in block.sublayers
        for name, shard_size in _cached_sizes(decoder.kernels, block.norm, sublayer).items()
        if 0 < (size := _size_over_ranks(decoder, shard_size)) < COARSE_SIZE
    ]
    if not sizes:
        return
    smallest, problem = min(sizes)
    way_out = "Use --kv-cache-dtype bfloat16, or a checkpoint with calibrated KV scales."
    if smallest < VANISHING_SIZE:
        raise StartupError(f"a KV cache in FP8 lacks the range for this model: {problem}. {way_out}")
    log.warning("an FP8 KV cache loses digits of this model's numbers: %s. %s", problem, way_out)


def _size_over_ranks(decoder: Decoder, shard_size: float) -> float:
    """The root mean square over all of a layer's heads, since this rank may hold only a dead one."""
    ranks = decoder.parallel.tp_group
    sizes = torch.zeros(1, ranks.size, device=decoder.kernels.device)
    sizes[0, ranks.rank] = shard_size
    return _root_mean_square(ranks.all_reduce(decoder.kernels, sizes))


def _cached_sizes(kernels: Kernels, input_norm: Norm, sublayer: Sublayer) -> dict[str, float]:
    """The root mean square of each thing that a sublayer caches, for random hidden states."""

    def project(packed: PackedWeight, widths: list[int]) -> tuple[Tensor, ...]:
        hidden = torch.randn(PROBE_ROWS, packed.in_features, generator=torch.Generator().manual_seed(0))
        normed = kernels.norm(hidden.to(kernels.device), input_norm)
        return kernels.linear(normed, packed).split_with_sizes(widths, dim=1)

    # What leaves a norm has the size of that norm's weights.
    cached = {}
    if isinstance(sublayer, Attention) and sublayer.kv_layer is None:
        _, keys, values = project(sublayer.qkv_proj, sublayer.qkv_widths)
        cached = {
            "keys": sublayer.qk_norms[1].weight if sublayer.qk_norms else keys,
            "values": sublayer.value_norm.weight if sublayer.value_norm else values,
        }
    elif isinstance(sublayer, MLAttention):
        _, rope_keys = project(sublayer.kv_a_proj, _kv_a_widths(sublayer))
        cached = {"latents": sublayer.kv_a_norm.weight, "RoPE keys": rope_keys}
        if sublayer.indexer is not None:
            cached["index keys"] = sublayer.indexer.k_norm.weight
    elif isinstance(sublayer, CompressedAttention):
        cached = {"window's keys": sublayer.kv_norm.weight}
        for compressor in sublayer.compressors:
            cached[compressor.slices_spec.name.replace("_", " ")] = compressor.pooling.norm.weight
    return {name: _root_mean_square(numbers) for name, numbers in cached.items()}


def _root_mean_square(numbers: Tensor) -> float:
    return float(numbers.cpu().double().square().mean().sqrt())
