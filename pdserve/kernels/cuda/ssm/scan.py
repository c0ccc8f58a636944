"""Mamba-2 and the gated delta net, for sequences of several tokens: a scan over chunks, on tensor cores.

One kernel works out, for all chunks at once, whatever does not depend on the matrix. A second walks each sequence with
the matrix in registers, in float32, and is left with only products:

    updates = values                                         for Mamba
    updates = solver @ (values - probed * (keys @ matrix))   for the delta net
    out     = asked * (queries @ matrix) + mixer @ updates
    matrix  = carried[last] * matrix + keys.T @ (added * updates)

A snapshot cuts its sequence into two parts. Each has chunks of its own, so that a snapshot is the matrix between them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, dot, downcast, find_block, sigmoid
from pdserve.kernels.cuda.ssm.decode import PER_SEQUENCE, SSMInputs, inverse_length, step_size, takes_scan
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch

CARRIED, ADDED, ASKED, PROBED = (constexpr(index) for index in range(4))


def chunked_scan(target: GpuTarget, ssm: SSMInputs, batch: ForwardBatch, out: Tensor) -> None:
    """Advances the sequences that have several new tokens and no drafts, and leaves the others alone."""
    heads, groups, key, value = sizes = ssm.sizes
    tokens = len(out)
    num_seqs = len(batch.state_pages)
    delta = ssm.skip is None
    values = ssm.values.to(out.dtype)
    keys = ssm.keys.to(out.dtype)
    if out.dtype is torch.float32 and target.capability:  # no tensor cores, and products are unrolled
        chunk = 16
        depth = next_power_of_2(key, 16)
        columns = 16
        stages = 1
    else:
        chunk = 64
        depth = next_power_of_2(key, 64)
        columns = 64 if depth <= 128 and value % 64 == 0 and 2 * heads * value // 64 > target.num_sms else 32
        loaded = 2 * chunk * (2 * depth + 2 * chunk + columns)
        held = 4 * depth * columns
        stages = max(1, min(3, (target.shared_bytes - held) // loaded))
    mixers = out.new_empty(tokens, heads, chunk)
    # A solver's entries are within 1, and cancel where keys are alike: it needs float16's digits, and no more range.
    solvers = (
        torch.empty_like(mixers, dtype=torch.float32 if out.dtype is torch.float32 else torch.float16)
        if delta
        else None
    )
    factors = out.new_empty(heads, 4, tokens, dtype=torch.float32)
    shared = (
        mixers,
        solvers,
        factors,
        batch.query_start_loc,
        batch.state_pages,
        batch.snapshot_pages,
        batch.snapshot_rows,
        batch.draft_state_pages,
        tokens,
        num_seqs,
        *sizes,
    )

    most = 1 if delta and target.capability else 8  # an inversion leaves no registers for what heads share
    span = max(count for count in range(1, most + 1) if heads // groups % count == 0)
    _prepare[tokens // chunk + num_seqs, heads // span](
        keys,
        *ssm.dt_arguments,
        ssm.skip,
        *shared,
        chunk,
        depth,
        span,
        chunk.bit_length() - 1,
        num_stages=1,
    )
    # Programs take sequences in turns: most of a mixed batch's have one token, and are not worth a program.
    programs = heads * cdiv(value, columns)
    _walk[programs, min(num_seqs, cdiv(8 * target.num_sms, programs))](
        values, keys, ssm.state, out, *shared, chunk, depth, columns, num_stages=stages
    )


@triton.jit
def _column_sizes(x: Value) -> Value:
    """The largest number of each column, rounded down to a power of two, so that dividing by it is exact."""
    largest = tl.maximum(tl.max(tl.abs(x), 0, keep_dims=True), 2.0**-100)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _parts(
    query_start_loc: Pointer, snapshot_pages: Pointer, snapshot_rows: Pointer, sequence: Value
) -> tuple[Value, Value, Value]:
    """A sequence's first row, the first after its snapshot, and its end. With no snapshot the first part is empty."""
    start = tl.load(query_start_loc + sequence)
    taken = tl.where(tl.load(snapshot_pages + sequence) >= 0, tl.load(snapshot_rows + sequence), 0)
    return start, start + taken, tl.load(query_start_loc + sequence + 1)


@triton.jit
def _decays(logs: Value, causal: Value) -> tuple[Value, Value, Value]:
    """What is left at each token of the matrix and of each earlier update, and of each update at the chunk's end.

    The difference of two running sums would lose a weak decay that follows a strong one. So each logarithm is split
    into a multiple of 1/256, whose sums are exact, and a remainder, whose sums stay small.
    """
    logs = tl.where(logs < -128, -128.0, logs)  # float32 has nothing left there
    coarse = tl.ceil(logs * 256) * (1 / 256)
    fine = logs - coarse
    big = tl.cumsum(coarse, 0)
    small = tl.cumsum(fine, 0)
    between = (big[:, None] - big[None, :]) + (small[:, None] - small[None, :])
    after = (tl.sum(coarse, 0) - big) + (tl.sum(fine, 0) - small)
    return tl.exp(big + small), tl.exp(tl.where(causal, between, -float("inf"))), tl.exp(after)


@triton.jit
def _invert(lower: Value, index: Value, LEVELS: constexpr, OPERAND: constexpr) -> Value:
    """(identity + lower) ** -1, from the inverses of ever larger blocks on the diagonal.

    No entry exceeds 1 on the way. The powers of a series would grow, and cancel, where keys are alike.
    """
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        known = inverse.to(OPERAND)
        corners = tl.where(apart >> level == 1, -lower, 0.0).to(OPERAND)
        inverse = dot(dot(known, corners).to(OPERAND), known, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens", "num_seqs"], do_not_specialize_on_alignment=PER_SEQUENCE)
def _prepare(
    keys: Pointer,
    dt: Pointer,
    rates: Pointer,
    biases: Pointer,
    low: Value,
    high: Value,
    skip: Pointer,
    mixers: Pointer,
    solvers: Pointer,
    factors: Pointer,
    query_start_loc: Pointer,
    state_pages: Pointer,
    snapshot_pages: Pointer,
    snapshot_rows: Pointer,
    draft_state_pages: Pointer,
    tokens: Value,
    num_seqs: Value,
    HEADS: constexpr,
    GROUPS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    CHUNK: constexpr,
    DEPTH: constexpr,
    SPAN: constexpr,
    LEVELS: constexpr,
) -> None:
    """A program has the same chunk of both parts of a sequence, for SPAN heads of one group."""
    sequence, offset = find_block(query_start_loc, num_seqs, tl.program_id(0), CHUNK)
    start, cut, stop = _parts(query_start_loc, snapshot_pages, snapshot_rows, sequence)
    if not takes_scan(query_start_loc, state_pages, draft_state_pages, sequence):
        return
    index = tl.arange(0, CHUNK)
    depth = tl.arange(0, DEPTH)[None, :]
    lead = tl.program_id(1) * SPAN
    causal = index[:, None] >= index[None, :]
    diagonal = index[:, None] == index[None, :]
    for part in range(2):
        first = tl.where(part == 0, start, cut) + offset
        end = tl.where(part == 0, cut, stop)
        if first < end:
            rows = (first + index).to(tl.int64)
            live = first + index < end
            own = keys + (rows[:, None] * (2 * GROUPS) + lead // (HEADS // GROUPS)) * KEY + depth
            in_key = live[:, None] & (depth < KEY)
            k = tl.load(own, in_key, 0.0)
            q = tl.load(own + GROUPS * KEY, in_key, 0.0)
            scores = dot(q, tl.trans(k))
            if skip is None:
                k_scale = inverse_length(k)
                q_scale = inverse_length(q) * KEY**-0.5
                scores *= q_scale[:, None] * k_scale[None, :]
                overlaps = tl.where(diagonal, 0.0, dot(k, tl.trans(k)) * (k_scale[:, None] * k_scale[None, :]))
            for member in range(SPAN):
                head = lead + member
                inputs = dt + rows * (2 * HEADS if skip is None else HEADS) + head
                step = step_size(tl.load(inputs, live, 0.0).to(tl.float32) + tl.load(biases + head), low, high)
                carried, left, added = _decays(tl.where(live, -tl.load(rates + head) * step, 0.0), causal)
                cells = (rows[:, None] * HEADS + head) * CHUNK + index[None, :]
                lines = factors + head.to(tl.int64) * 4 * tokens + rows
                if skip is None:
                    tl.store(mixers + cells, downcast(left * scores, mixers), live[:, None])
                    beta = sigmoid(tl.load(inputs + HEADS, live, 0.0).to(tl.float32))
                    inverse = _invert(beta[:, None] * left * overlaps, index, LEVELS, solvers.dtype.element_ty)
                    tl.store(solvers + cells, downcast(inverse * beta[None, :], solvers), live[:, None])
                    tl.store(lines + ADDED * tokens, added * k_scale, live)
                    tl.store(lines + ASKED * tokens, carried * q_scale, live)
                    tl.store(lines + PROBED * tokens, carried * k_scale, live)
                else:
                    mixer = left * scores * step[None, :] + tl.where(diagonal, tl.load(skip + head), 0.0)
                    tl.store(mixers + cells, downcast(mixer, mixers), live[:, None])
                    tl.store(lines + ADDED * tokens, added * step, live)
                    tl.store(lines + ASKED * tokens, carried, live)
                tl.store(lines + CARRIED * tokens, carried, live)


@triton.jit(do_not_specialize=["tokens", "num_seqs"], do_not_specialize_on_alignment=PER_SEQUENCE)
def _walk(
    values: Pointer,
    keys: Pointer,
    state: Pointer,
    out: Pointer,
    mixers: Pointer,
    solvers: Pointer,
    factors: Pointer,
    query_start_loc: Pointer,
    state_pages: Pointer,
    snapshot_pages: Pointer,
    snapshot_rows: Pointer,
    draft_state_pages: Pointer,
    tokens: Value,
    num_seqs: Value,
    HEADS: constexpr,
    GROUPS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    CHUNK: constexpr,
    DEPTH: constexpr,
    COLUMNS: constexpr,
) -> None:
    """A program has some columns of one head's matrix."""
    TILES: constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head = tl.program_id(0) // TILES
    index = tl.arange(0, CHUNK)
    depth = tl.arange(0, DEPTH)
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = (head * KEY + depth[:, None]) * VALUE + columns
    kept = (depth[:, None] < KEY) & (columns < VALUE)
    factors += head.to(tl.int64) * 4 * tokens
    for sequence in range(tl.program_id(1), num_seqs, tl.num_programs(1)):
        start, cut, stop = _parts(query_start_loc, snapshot_pages, snapshot_rows, sequence)
        if takes_scan(query_start_loc, state_pages, draft_state_pages, sequence):
            page = tl.load(state_pages + sequence).to(tl.int64)
            snapshot = tl.load(snapshot_pages + sequence).to(tl.int64)
            matrix = tl.load(state + page * (HEADS * KEY * VALUE) + cells, kept, 0.0)
            tl.debug_barrier()  # other threads read what this one will overwrite
            for part in range(2):
                end = tl.where(part == 0, cut, stop)
                for first in range(tl.where(part == 0, start, cut), end, CHUNK):
                    rows = (first + index).to(tl.int64)[:, None]
                    live = (first + index < end)[:, None]
                    own = keys + (rows * (2 * GROUPS) + head // (HEADS // GROUPS)) * KEY + depth[None, :]
                    in_key = live & (depth[None, :] < KEY)
                    in_value = live & (columns < VALUE)
                    k = tl.load(own, in_key, 0.0)
                    q = tl.load(own + GROUPS * KEY, in_key, 0.0)
                    place = (rows * HEADS + head) * VALUE + columns
                    square = (rows * HEADS + head) * CHUNK + index
                    carried = tl.load(factors + CARRIED * tokens + tl.minimum(first + CHUNK, end) - 1)
                    updates = tl.load(values + place, in_value, 0.0)
                    operand = downcast(matrix, out)
                    if solvers is not None:
                        found = tl.load(factors + PROBED * tokens + rows, live, 0.0) * dot(k, operand)
                        wanted = updates.to(tl.float32) - found
                        size = _column_sizes(wanted)  # values may have any range, and a solver's type has little
                        wide = dot(tl.load(solvers + square, live, 0.0), downcast(wanted * (1 / size), solvers)) * size
                        updates = downcast(wide, out)
                    else:
                        wide = updates.to(tl.float32)
                    read = tl.load(factors + ASKED * tokens + rows, live, 0.0) * dot(q, operand)
                    read = dot(tl.load(mixers + square, live, 0.0), updates, read)
                    tl.store(out + place, downcast(read, out), in_value)
                    added = downcast(tl.load(factors + ADDED * tokens + rows, live, 0.0) * wide, out)
                    matrix = dot(tl.trans(k), added, carried * matrix)
                to = tl.where(part == 0, snapshot, page)
                if to >= 0:
                    tl.store(state + to * (HEADS * KEY * VALUE) + cells, matrix, kept)
