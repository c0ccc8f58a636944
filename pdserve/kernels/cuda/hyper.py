"""The kernels of hyper-connections in Triton. They compute in float32, whatever the weights' type is."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, dot, release_next, sigmoid
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.hyper import HyperConnection, HyperKernels

ROWS = constexpr(16)  # of a tile of the projection
STEP = constexpr(64)  # the columns that it takes at once
SPLIT_COLUMNS = constexpr(512)  # it has few results, so programs split its depth
MAX_COLUMNS = 1024  # of a stream, for one program that mixes streams


class TritonHyper(HyperKernels):
    def __init__(self, target: GpuTarget) -> None:
        self._target = target

    def expand(self, x: Tensor, num_streams: int) -> Tensor:
        return x.float().repeat(1, num_streams)

    def gates(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        rows = len(streams)
        num_gates, width = connection.weight.shape
        count = connection.num_streams
        splits = cdiv(width, SPLIT_COLUMNS.value)
        out = streams.new_empty(rows, num_gates)
        if not rows:
            return out
        options = self._target.pdl_options
        products = streams.new_empty(rows, splits, num_gates)
        squares = streams.new_empty(rows, splits)
        _project[(cdiv(rows, ROWS.value), splits)](
            *(streams, connection.weight, products, squares, rows),
            *(width, splits, num_gates, next_power_of_2(num_gates, 16)),
            **options,
        )
        _activate[(rows,)](
            *(products, squares, connection.scale, connection.bias, out),
            *(float(connection.norm_eps), float(connection.eps), width, splits, next_power_of_2(splits)),
            *(num_gates, count, next_power_of_2(count), connection.sinkhorn_iters),
            num_warps=1,
            **options,
        )
        return out

    def collapse(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        out = streams.new_empty(len(streams), streams.shape[1] // num_streams)
        self._mix(None, streams, gates, out, num_streams)
        return out

    def combine(self, x: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
        out = torch.empty_like(streams)
        self._mix(x, streams, gates, out, streams.shape[1] // x.shape[1])
        return out

    def _mix(self, x: Tensor | None, streams: Tensor, gates: Tensor, out: Tensor, count: int) -> None:
        hidden = streams.shape[1] // count
        columns = min(MAX_COLUMNS, next_power_of_2(hidden))
        if len(streams):
            _mix[(len(streams), cdiv(hidden, columns))](
                *(x, streams, gates, out, hidden, gates.shape[1], count, next_power_of_2(count), columns),
                **self._target.pdl_options,
            )


@triton.jit(do_not_specialize=["rows"])
def _project(
    streams: Pointer,
    weight: Pointer,
    products: Pointer,
    squares: Pointer,
    rows: Value,
    WIDTH: constexpr,
    SPLITS: constexpr,
    GATES: constexpr,
    GATE_SIDE: constexpr,
    PDL: constexpr,
) -> None:
    """For a tile of rows and one split of their columns: the products with the weight, and the sum of squares."""
    release_next(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    gate = tl.arange(0, GATE_SIDE)[None, :]
    total = tl.zeros((ROWS, GATE_SIDE), tl.float32)
    squared = tl.zeros((ROWS, STEP), tl.float32)
    first = tl.program_id(1) * SPLIT_COLUMNS
    await_inputs(PDL)
    for start in range(first, tl.minimum(first + SPLIT_COLUMNS, WIDTH), STEP):
        along = start + tl.arange(0, STEP)
        a = tl.load(streams + row * WIDTH + along[None, :], (row < rows) & (along[None, :] < WIDTH), 0.0)
        b = tl.load(weight + gate * WIDTH + along[:, None], (gate < GATES) & (along[:, None] < WIDTH), 0.0)
        total = dot(a, b, total)
        squared += a * a
    part = row * SPLITS + tl.program_id(1)
    tl.store(products + part * GATES + gate, total, (row < rows) & (gate < GATES))
    tl.store(squares + part, tl.sum(squared, 1)[:, None], row < rows)


@triton.jit
def _logits(
    products: Pointer,
    gain: Value,
    scale: Pointer,
    bias: Pointer,
    gate: Value,
    inside: Value,
    SPLITS: constexpr,
    SPLIT_SIDE: constexpr,
    GATES: constexpr,
) -> Value:
    """A matrix of a row's logits, from its splits' products."""
    split = tl.arange(0, SPLIT_SIDE)[:, None, None]
    parts = tl.load(products + split * GATES + gate[None, :, :], (split < SPLITS) & inside[None, :, :], 0.0)
    return tl.sum(parts, 0) * gain * tl.load(scale + gate, inside, 0.0) + tl.load(bias + gate, inside, 0.0)


@triton.jit
def _balanced(comb: Value, inside: Value, eps: Value, AXIS: constexpr) -> Value:
    return comb / tl.where(inside, tl.sum(comb, AXIS, keep_dims=True) + eps, 1.0)


@triton.jit
def _activate(
    products: Pointer,
    squares: Pointer,
    scale: Pointer,
    bias: Pointer,
    out: Pointer,
    norm_eps: Value,
    eps: Value,
    WIDTH: constexpr,
    SPLITS: constexpr,
    SPLIT_SIDE: constexpr,
    GATES: constexpr,
    COUNT: constexpr,
    SIDE: constexpr,
    ITERATIONS: constexpr,
    PDL: constexpr,
) -> None:
    """Turns a row's products into its gates."""
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLIT_SIDE)
    own = products + row * SPLITS * GATES
    target = tl.arange(0, SIDE)[None, :]
    await_inputs(PDL)
    gain = tl.rsqrt(tl.sum(tl.load(squares + row * SPLITS + split, split < SPLITS, 0.0), 0) / WIDTH + norm_eps)

    is_post = tl.arange(0, 2)[:, None]
    vectors = is_post * COUNT + target
    wanted = (target < COUNT) & (vectors < GATES)
    opened = sigmoid(_logits(own, gain, scale, bias, vectors, wanted, SPLITS, SPLIT_SIDE, GATES))
    tl.store(out + row * GATES + vectors, tl.where(is_post == 1, 2 * opened, opened + eps), wanted)

    if GATES > COUNT:
        source = tl.arange(0, SIDE)[:, None]
        matrix = (2 + source) * COUNT + target
        inside = (source < COUNT) & (target < COUNT)
        logits = _logits(own, gain, scale, bias, matrix, inside, SPLITS, SPLIT_SIDE, GATES)
        logits = tl.where(target < COUNT, logits, -float("inf"))
        comb = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        comb = tl.where(inside, comb / tl.sum(comb, 1, keep_dims=True) + eps, 0.0)
        comb = _balanced(comb, inside, eps, 0)
        for _ in range(ITERATIONS - 1):
            comb = _balanced(_balanced(comb, inside, eps, 1), inside, eps, 0)
        tl.store(out + row * GATES + matrix, comb, inside)


@triton.jit
def _mix(
    x: Pointer,
    streams: Pointer,
    gates: Pointer,
    out: Pointer,
    HIDDEN: constexpr,
    GATES: constexpr,
    COUNT: constexpr,
    SIDE: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """For some columns of a row, `combine`, or `collapse` if `x` is None."""
    TARGETS: constexpr = 1 if x is None else COUNT
    release_next(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    target = tl.arange(0, 1 if x is None else SIDE)[:, None]
    weights = gates + row * GATES + target
    await_inputs(PDL)
    if x is None:
        total = tl.zeros((1, COLUMNS), tl.float32)
    else:
        result = tl.load(x + row * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        total = tl.load(weights + COUNT, target < TARGETS, 0.0) * result
        weights += 2 * COUNT
    for source in tl.static_range(COUNT):
        stream = tl.load(streams + (row * COUNT + source) * HIDDEN + column, column < HIDDEN, 0.0)
        total += tl.load(weights + source * TARGETS, target < TARGETS, 0.0) * stream
    tl.store(out + (row * TARGETS + target) * HIDDEN + column, total, (target < TARGETS) & (column < HIDDEN))
