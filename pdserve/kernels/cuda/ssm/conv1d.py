"""The short causal convolution before a recurrence."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, find_block, release_next, sigmoid
from pdserve.kernels.cuda.ssm.decode import PER_SEQUENCE
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.interface import ForwardBatch
from pdserve.kernels.ssm import ConvWeight


def causal_conv1d(
    target: GpuTarget, x: Tensor, taps: ConvWeight, tails: Tensor, batch: ForwardBatch, out: Tensor
) -> None:
    (tokens, width), sequences, earlier = x.shape, len(batch.state_pages), len(taps.weight) - 1
    _, heads, sides, _, _ = tails.shape
    if tokens == sequences:
        rows, columns, count = 1, min(next_power_of_2(width), 512), sequences
    else:
        rows, columns = 32, min(next_power_of_2(width), 128)
        count = tokens // rows + sequences
    _convolve[count, cdiv(width, columns)](
        *(x, taps.weight, taps.bias, tails, out),
        *(batch.query_start_loc, batch.state_pages, batch.snapshot_pages, batch.snapshot_rows, sequences),
        HEADS=heads,
        SIDES=sides,
        DIM=width // (heads * sides),
        EARLIER=earlier,
        TAIL=next_power_of_2(earlier),
        ROWS=rows,
        COLUMNS=columns,
        **target.pdl_options,
    )


@triton.jit
def _inputs(x: Pointer, tail: Pointer, rows: Value, mask: Value, WIDTH: constexpr, DIM: constexpr) -> Value:
    """A sequence's rows. Those before its first are in the tail, and `tail` points just past that."""
    new = tl.load(x + rows.to(tl.int64) * WIDTH, mask & (rows >= 0), 0.0).to(tl.float32)
    if tail is not None:
        new = tl.where(rows >= 0, new, tl.load(tail + rows * DIM, mask & (rows < 0), 0.0))
    return new


@triton.jit
def _filter(
    x: Pointer,
    tail: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Value,
    columns: Value,
    live: Value,
    WIDTH: constexpr,
    DIM: constexpr,
    EARLIER: constexpr,
) -> Value:
    total, inside = 0.0, columns < WIDTH
    for tap in tl.static_range(EARLIER + 1):
        inputs = _inputs(x, tail, rows + (tap - EARLIER), live & inside, WIDTH, DIM)
        total += inputs * tl.load(weight + tap * WIDTH + columns, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    return total * sigmoid(total)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=PER_SEQUENCE)
def _convolve(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    tails: Pointer,
    out: Pointer,
    starts: Pointer,
    states: Pointer,
    snapshots: Pointer,
    snapshot_rows: Pointer,
    sequences: Value,
    HEADS: constexpr,
    SIDES: constexpr,
    DIM: constexpr,
    EARLIER: constexpr,
    TAIL: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    EARLY: constexpr,
) -> None:
    """A sequence's first block has all the rows that reach back into the tail. It also replaces it, so none races."""
    WIDTH: constexpr = SIDES * HEADS * DIM
    if ROWS == 1:
        sequence, first = tl.program_id(0), 0
        start, count = sequence, 1
    else:
        sequence, first = find_block(starts, sequences, tl.program_id(0), ROWS)
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
    page, snapshot = tl.load(states + sequence).to(tl.int64), tl.load(snapshots + sequence).to(tl.int64)
    await_inputs(EARLY)
    release_next(EARLY)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    origin, inside = start.to(tl.int64) * WIDTH + columns, columns < WIDTH
    if ROWS > 1:
        if tl.maximum(first, EARLIER) < count:
            rows = first + tl.arange(0, ROWS)[:, None]
            live = (rows >= EARLIER) & (rows < count)
            body = _filter(x + origin, None, weight, bias, rows, columns, live, WIDTH, DIM, EARLIER)
            tl.store(out + origin + rows.to(tl.int64) * WIDTH, downcast(body, out), live & inside)
    if first == 0:
        side, head = columns // (HEADS * DIM), columns // DIM % HEADS
        ends = tails + (head * SIDES + side + 1) * (EARLIER * DIM) + columns % DIM
        tail, leading = ends + page * (EARLIER * WIDTH), tl.arange(0, 1 if ROWS == 1 else TAIL)[:, None]
        due = leading < tl.minimum(count, EARLIER)
        opening = _filter(x + origin, tail, weight, bias, leading, columns, due & (page >= 0), WIDTH, DIM, EARLIER)
        back = tl.arange(0, TAIL)[:, None] - EARLIER
        kept = (back < 0) & inside & (page >= 0)
        latest = _inputs(x + origin, tail, count + back, kept, WIDTH, DIM)
        if snapshot >= 0:
            taken = _inputs(x + origin, tail, tl.load(snapshot_rows + sequence) + back, kept, WIDTH, DIM)
            tl.store(ends + snapshot * (EARLIER * WIDTH) + back * DIM, taken, kept)
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(tail + back * DIM, latest, kept)
        tl.store(out + origin + leading * WIDTH, downcast(opening, out), due & inside)
