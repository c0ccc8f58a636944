"""Quantizes a 16-bit weight as it loads, for `--quantization int8`, `int4` and `fp8`. It needs no calibration data.

Each group of integers tries several scales, and keeps the one that rounds it with the least error.

Workers on different machines must get the same numbers. So every operation here is one that IEEE 754 rounds in only one
way. That rules out `sum`, whose order depends on the device, fused operations such as `addcmul`, and division by a
Python number, which a GPU turns into a multiplication.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType

SCHEMES = {
    "int8": QuantScheme(ValueType.INT8, 32),
    "int4": QuantScheme(ValueType.INT4, 32),  # with zeros
    "fp8": QuantScheme(ValueType.FP8_E4M3),
}
INT4_EMBEDDING_SCHEME = QuantScheme(ValueType.INT8, 64)
"""In 4 bits, a small model's LM head would add a third to the KL divergence of all its other weights."""

INT8_STEPS = (127, 126, 125, 124, 123, 122, 121, 120)
"""The scales that are tried, as the number of steps from 0 to a group's largest magnitude."""

INT4_STEPS = (14.5, 14.75, 15.0, 15.25, 15.5, 15.75, 16.0, 16.25)
"""The same, from a group's lowest number to its highest. With more than 15, the two ends are clipped."""

OUTLIER_IMPORTANCE = 8
"""In INT4, the error of w counts 1 + this * (w / its group's range)² times, since large weights meet large inputs."""

SMALLEST_SCALE = 2.0**-24
"""The least that float16 holds. It is added to each scale, so that none is 0, or is rounded far down."""

LARGEST_WEIGHT = 2.0**18
"""Up to this magnitude, every scale that is tried fits float16."""

CPU_PIECE, GPU_PIECE = 2**17, 2**23
"""How many numbers are in float32 at once: few enough for a core's cache, or enough to keep a GPU busy."""


def online_scheme(method: str, is_embedding: bool = False) -> QuantScheme:
    """The scheme that `quantize` gives a weight. `is_embedding` is true for the LM head too."""
    return INT4_EMBEDDING_SCHEME if is_embedding and method == "int4" else SCHEMES[method]


def bytes_per_weight(method: str, is_embedding: bool = False) -> float:
    """The bytes of one number, with its share of its group's scale and zero. Row scales are left out."""
    value_type, group_size = online_scheme(method, is_embedding)
    bytes_of_group = 3 if value_type is ValueType.INT4 else 2
    return 1 / value_type.per_byte + (bytes_of_group / group_size if group_size else 0)


def quantize(weight: Tensor, method: str, *, is_embedding: bool = False, name: str = "a weight") -> QuantizedWeight:
    """The matrix (out_features, in_features) in `online_scheme(method, is_embedding)`, on its own device.

    A group's result depends on no other group. `name` is for error messages.
    """
    scheme = online_scheme(method, is_embedding)
    result = _allocate(scheme, weight)
    if weight.is_meta or not weight.numel():
        return result

    rows_at_once = math.ceil((CPU_PIECE if weight.is_cpu else GPU_PIECE) / weight.shape[1])
    for start in range(0, len(weight), rows_at_once):
        rows = slice(start, start + rows_at_once)
        piece = weight[rows].float()
        _check_range(piece, method, name)
        quantized = _to_fp8(piece) if scheme.group_size is None else _to_integers(piece, scheme)
        for field, tensor in quantized.tensors.items():
            result.tensors[field][rows] = tensor
    return result


def _allocate(scheme: QuantScheme, weight: Tensor) -> QuantizedWeight:
    """The uninitialized result for this weight."""
    rows, width = weight.shape
    values = weight.new_empty((rows, math.ceil(width / scheme.value_type.per_byte)), dtype=torch.uint8)
    if scheme.group_size is None:
        return QuantizedWeight(scheme, width, values, row_scales=weight.new_empty(rows, dtype=torch.float32))
    scales = weight.new_empty((rows, math.ceil(width / scheme.group_size)), dtype=torch.float16)
    zeros = torch.empty_like(scales, dtype=torch.int8) if scheme.value_type is ValueType.INT4 else None
    return QuantizedWeight(scheme, width, values, scales, zeros)


def _check_range(piece: Tensor, method: str, name: str) -> None:
    largest = float(piece.abs().amax())
    if not math.isfinite(largest):
        raise StartupError(f"{name} holds {largest}, and so cannot be quantized; the checkpoint may be damaged")
    if largest > LARGEST_WEIGHT and method != "fp8":
        raise StartupError(
            f"{name} has numbers as large as {largest:.3g}, too large for the float16 scales of "
            f"--quantization {method}; use --quantization fp8, or none"
        )


def _to_fp8(piece: Tensor) -> QuantizedWeight:
    limit = ValueType.FP8_E4M3.largest
    scales = (piece.abs().amax(1) * (1 / limit)).clamp(min=torch.finfo(torch.float32).tiny)
    values = (piece / scales[:, None]).clamp(-limit, limit).to(torch.float8_e4m3fn)
    return QuantizedWeight(SCHEMES["fp8"], piece.shape[1], values.view(torch.uint8), row_scales=scales)


def _to_integers(piece: Tensor, scheme: QuantScheme) -> QuantizedWeight:
    assert scheme.group_size is not None
    rows, width = piece.shape
    padded = functional.pad(piece, (0, -width % scheme.group_size))
    groups = padded.reshape(-1, scheme.group_size).T.contiguous()  # a column each, so that a vector holds many groups

    if scheme.value_type is ValueType.INT8:
        scales = _search_int8(groups)
        values = (groups / scales).round_().to(torch.int8).T.reshape(rows, -1)
        return QuantizedWeight(scheme, width, values[:, :width].view(torch.uint8), scales.half().view(rows, -1))

    scales, zeros = _search_int4(groups)
    nibbles = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    values = (nibbles[0::2] | nibbles[1::2] << 4).T.reshape(rows, -1)[:, : math.ceil(width / 2)]
    return QuantizedWeight(scheme, width, values, scales.half().view(rows, -1), zeros.to(torch.int8).view(rows, -1))


def _search_int8(groups: Tensor) -> Tensor:
    """The best scale for each column. None of those that are tried clips a number."""
    scales = _candidate_scales(groups.abs().amax(0), INT8_STEPS)
    errors = []
    for scale in scales:
        exact = groups / scale
        error = exact.round().sub_(exact)
        errors.append(_sum_rows(error.mul_(error)))
    return scales.gather(0, _best_candidate(errors, scales))[0]


def _search_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The best scale and zero for each column. A scale's zero centers the 16 levels on the column's range."""
    low, high = groups.amin(0).clamp(max=0), groups.amax(0).clamp(min=0)
    scales = _candidate_scales(high - low, INT4_STEPS)
    zeros = (7.5 - (high + low) * 0.5 / scales).round().clamp(0, 15)
    relative = groups / (high - low + SMALLEST_SCALE)
    importance = relative.mul_(relative).mul_(OUTLIER_IMPORTANCE).add_(1)
    errors = []
    for scale, lowest, highest in zip(scales, -zeros, 15 - zeros, strict=True):
        exact = groups / scale
        error = exact.round().clamp_(lowest, highest).sub_(exact)
        errors.append(_sum_rows(error.mul_(error).mul_(importance)))
    best = _best_candidate(errors, scales)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _candidate_scales(extents: Tensor, steps: tuple[float, ...]) -> Tensor:
    """For each number of steps, a row of the scales that divide `extents` into so many, rounded to float16."""
    scales = torch.stack([extents * (1 / count) for count in steps])
    return (scales + SMALLEST_SCALE).half().float()


def _best_candidate(errors: list[Tensor], scales: Tensor) -> Tensor:
    """A row of the index of each column's least error, the first of equals. `errors` are in squared steps."""
    return (torch.stack(errors) * scales * scales).min(0, keepdim=True).indices


def _sum_rows(matrix: Tensor) -> Tensor:
    """The sum of a power of two of rows, in a fixed order."""
    while len(matrix) > 1:
        first_half, second_half = matrix.chunk(2)
        matrix = first_half + second_half
    return matrix[0]
