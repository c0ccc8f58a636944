"""The matmuls of an 8B Llama's MLP with quantized weights: against the 16-bit ones, and against memory bandwidth."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bench.gpu.model import StepWorkload
from bench.gpu.timing import graph_timer, peaks
from bench.harness.figures import Figure
from pdserve.kernels.choice import gpu_kernels
from pdserve.kernels.interface import Kernels
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType, Weight
from pdserve.kernels.weights import Activation, InputRounding, PackedWeight

DTYPE = torch.bfloat16
TURNS = 5
SHORT_PREFILL = 320  # rows, which is near the fewest that a library is given


class BenchFormat(NamedTuple):
    scheme: QuantScheme
    group_scale_dtype: torch.dtype | None = None
    has_zeros: bool = False
    has_row_scales: bool = False


FORMATS = {
    "FP8 by row": BenchFormat(QuantScheme(ValueType.FP8_E4M3), has_row_scales=True),
    "FP8 by block": BenchFormat(QuantScheme(ValueType.FP8_E4M3, 128), torch.float32),
    "int8 by row": BenchFormat(QuantScheme(ValueType.INT8), has_row_scales=True),
    "int8 in groups": BenchFormat(QuantScheme(ValueType.INT8, 32), torch.float16),
    "AWQ": BenchFormat(QuantScheme(ValueType.INT4, 128), torch.float16, has_zeros=True),
    "MXFP4": BenchFormat(QuantScheme(ValueType.FP4_E2M1, 32), torch.float8_e8m0fnu),
    "NVFP4": BenchFormat(QuantScheme(ValueType.FP4_E2M1, 16), torch.float8_e4m3fn, has_row_scales=True),
}


class MlpStack:
    """Several MLPs, so many that their weights do not stay in the cache."""

    def __init__(self, kernels: Kernels, bench_format: BenchFormat | None, workload: StepWorkload) -> None:
        layers, hidden, inner = workload.shape[:3]
        self._kernels = kernels
        self._mlps: list[tuple[PackedWeight, PackedWeight]] = []
        for _ in range(min(layers, 4)):
            up = kernels.pack(_random(bench_format, 2 * inner, hidden, kernels.device), DTYPE, None, Activation.SWIGLU)
            down = kernels.pack(_random(bench_format, hidden, inner, kernels.device), DTYPE)
            self._mlps.append((up, down))
        self.nbytes = sum(weight.nbytes for mlp in self._mlps for weight in mlp)
        self.input_rounding: InputRounding = up.input_rounding

    def timer(self, rows: int, *, triton_only: bool = False) -> Callable[[], float]:
        kernels = self._kernels
        linear = self._triton_linear if triton_only else kernels.linear
        x = torch.randn(rows, self._mlps[0][0].in_features, dtype=DTYPE, device=kernels.device)
        residual = torch.zeros_like(x, dtype=torch.float32)

        def run() -> None:
            for up, down in self._mlps:
                linear(linear(x, up), down, residual)

        return graph_timer(run, kernels.device)

    def _triton_linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        """Our own quantized matmul, even where the kernel set prefers a library's."""
        from pdserve.kernels.cuda.quantized.matmul import quantized_linear  # which needs Triton
        from pdserve.kernels.cuda.target import GpuTarget

        dtype = DTYPE if residual is None else torch.float32
        return quantized_linear(GpuTarget.from_device(x.device), x, packed, residual, dtype)


def _random(bench_format: BenchFormat | None, rows: int, columns: int, device: torch.device) -> Weight:
    """Random values, since a GPU multiplies zeros with less power, and so at a higher clock."""
    if bench_format is None:
        return torch.randn(rows, columns, dtype=DTYPE, device=device) / math.sqrt(columns)
    value_type, group_size = bench_format.scheme
    values = torch.randint(256, (rows, columns // value_type.per_byte), dtype=torch.uint8, device=device)
    if value_type is ValueType.FP8_E4M3:
        values &= 0b1111_1110  # which leaves no NaN
    scale = 1 / (value_type.largest * columns**0.5)
    groups = (rows, math.ceil(columns / (group_size or columns)))
    group_scales = torch.full(groups, 1.0 if bench_format.has_row_scales else scale, device=device)
    return QuantizedWeight(
        bench_format.scheme,
        columns,
        values,
        group_scales=group_scales.to(bench_format.group_scale_dtype) if group_size else None,
        zeros=torch.full(groups, 8, dtype=torch.int8, device=device) if bench_format.has_zeros else None,
        row_scales=torch.full((rows,), scale, device=device) if bench_format.has_row_scales else None,
    )


def figures(workload: StepWorkload) -> Iterator[Figure]:
    kernels = gpu_kernels("triton", DTYPE, torch.device(workload.device))
    bandwidth, _ = peaks(workload.device)
    counts = (*workload.decode_batches, workload.prefill_lengths[0])
    unquantized = MlpStack(kernels, None, workload)
    baselines = {rows: unquantized.timer(rows) for rows in counts}
    for name, bench_format in FORMATS.items():
        layers = MlpStack(kernels, bench_format, workload)
        for rows in counts:
            ours, theirs = _median_seconds(layers.timer(rows), baselines[rows])
            # Dequantizing saves no arithmetic, so in prefill it can only come near the 16-bit matmul.
            is_faster = rows in workload.decode_batches or layers.input_rounding.dtype.itemsize == 1
            detail = f"{ours * 1e6:,.0f} against {theirs * 1e6:,.0f} µs"
            yield Figure(
                f"{name}, {rows:,} rows, against 16 bits", theirs / ours, 1.0 if is_faster else 0.5, None, detail
            )
            if rows == 1:
                yield Figure(f"{name}, 1 row, of memory bandwidth", layers.nbytes / ours / bandwidth, 0.5)
        if bench_format.scheme.value_type is ValueType.FP8_E4M3:
            yield from _against_triton(name, layers, workload)


def flashinfer_figures(workload: StepWorkload) -> Iterator[Figure]:
    kernels = gpu_kernels("flashinfer", DTYPE, torch.device(workload.device))
    layers = MlpStack(kernels, FORMATS["FP8 by block"], workload)
    yield from _against_triton("FP8 by block with FlashInfer", layers, workload)


def _against_triton(name: str, layers: MlpStack, workload: StepWorkload) -> Iterator[Figure]:
    """Whether the libraries' matmuls earn their place. Where the GPU has none, both sides are the same."""
    longest = workload.prefill_lengths[0]
    for rows in sorted({min(SHORT_PREFILL, longest), longest}):
        chosen, ours = _median_seconds(layers.timer(rows), layers.timer(rows, triton_only=True))
        detail = f"{chosen * 1e6:,.0f} against {ours * 1e6:,.0f} µs"
        yield Figure(f"{name}, {rows:,} rows, against Triton alone", ours / chosen, 0.97, None, detail)


def _median_seconds(one: Callable[[], float], other: Callable[[], float]) -> tuple[float, float]:
    """They take turns, so that a change of clock speed affects both."""
    turns = [(one(), other()) for _ in range(TURNS)]
    return statistics.median(first for first, _ in turns), statistics.median(second for _, second in turns)
