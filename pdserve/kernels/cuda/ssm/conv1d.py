"""The short causal convolution before a recurrence. A *tail* is a sequence's conv state: its last few inputs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, find_block, release_next, sigmoid
from pdserve.kernels.cuda.ssm.decode import PER_SEQUENCE
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import ConvWeight


def causal_conv1d(
    target: GpuTarget, x: Tensor, conv: ConvWeight, conv_state: Tensor, batch: ForwardBatch, out: Tensor
) -> None:
    """`SSMKernels.causal_conv1d`, into `out`."""
    tokens, width = x.shape
    num_seqs = len(batch.state_pages)
    earlier = len(conv.weight) - 1
    _, heads, sides, _, _ = conv_state.shape
    if tokens == num_seqs:
        rows = 1
        columns = min(next_power_of_2(width), 512)
        count = num_seqs
    else:
        rows = 32
        columns = min(next_power_of_2(width), 128)
        count = tokens // rows + num_seqs
    _convolve[count, cdiv(width, columns)](
        *(x, conv.weight, conv.bias, conv_state, out),
        *(batch.query_start_loc, batch.state_pages, batch.snapshot_pages, batch.snapshot_rows),
        *(batch.draft_state_pages, num_seqs),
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
    """SiLU of the convolution at these rows and columns."""
    total = 0.0
    inside = columns < WIDTH
    for tap in tl.static_range(EARLIER + 1):
        inputs = _inputs(x, tail, rows + (tap - EARLIER), live & inside, WIDTH, DIM)
        total += inputs * tl.load(weight + tap * WIDTH + columns, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    return total * sigmoid(total)


@triton.jit(do_not_specialize=["num_seqs"], do_not_specialize_on_alignment=PER_SEQUENCE)
def _convolve(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    conv_state: Pointer,
    out: Pointer,
    query_start_loc: Pointer,
    state_pages: Pointer,
    snapshot_pages: Pointer,
    snapshot_rows: Pointer,
    draft_state_pages: Pointer,
    num_seqs: Value,
    HEADS: constexpr,
    SIDES: constexpr,
    DIM: constexpr,
    EARLIER: constexpr,
    TAIL: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """A sequence's first block has all the rows that reach back into the tail. It also replaces it, so none races."""
    WIDTH: constexpr = SIDES * HEADS * DIM
    if ROWS == 1:
        sequence = tl.program_id(0)
        first = 0
        start = sequence
        count = 1
    else:
        sequence, first = find_block(query_start_loc, num_seqs, tl.program_id(0), ROWS)
        start = tl.load(query_start_loc + sequence)
        count = tl.load(query_start_loc + sequence + 1) - start
    page = tl.load(state_pages + sequence).to(tl.int64)
    snapshot = tl.load(snapshot_pages + sequence).to(tl.int64)
    await_inputs(PDL)
    release_next(PDL)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    origin = start.to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    if ROWS > 1:
        if tl.maximum(first, EARLIER) < count:
            rows = first + tl.arange(0, ROWS)[:, None]
            live = (rows >= EARLIER) & (rows < count)
            body = _filter(x + origin, None, weight, bias, rows, columns, live, WIDTH, DIM, EARLIER)
            tl.store(out + origin + rows.to(tl.int64) * WIDTH, downcast(body, out), live & inside)
    if first == 0:
        side = columns // (HEADS * DIM)
        head = columns // DIM % HEADS
        ends = conv_state + (head * SIDES + side + 1) * (EARLIER * DIM) + columns % DIM
        tail = ends + page * (EARLIER * WIDTH)
        leading = tl.arange(0, 1 if ROWS == 1 else TAIL)[:, None]
        due = leading < tl.minimum(count, EARLIER)
        opening = _filter(x + origin, tail, weight, bias, leading, columns, due & (page >= 0), WIDTH, DIM, EARLIER)
        back = tl.arange(0, TAIL)[:, None] - EARLIER
        kept = (back < 0) & inside & (page >= 0)
        own_rows = count  # after which the sequence's own page gets the tail
        if ROWS > 1:
            if tl.load(draft_state_pages + start + count - 1, count > 1, -1) >= 0:
                for row in range(1, count):
                    draft_page = tl.load(draft_state_pages + start + row).to(tl.int64)
                    drafted = _inputs(x + origin, tail, row + 1 + back, kept, WIDTH, DIM)
                    tl.store(ends + draft_page * (EARLIER * WIDTH) + back * DIM, drafted, kept)
                own_rows = 1
        latest = _inputs(x + origin, tail, own_rows + back, kept, WIDTH, DIM)
        if snapshot >= 0:
            taken = _inputs(x + origin, tail, tl.load(snapshot_rows + sequence) + back, kept, WIDTH, DIM)
            tl.store(ends + snapshot * (EARLIER * WIDTH) + back * DIM, taken, kept)
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(tail + back * DIM, latest, kept)
        tl.store(out + origin + leading * WIDTH, downcast(opening, out), due & inside)
