"""Mamba-2 and the gated delta net, a token at a time, in float32.

A matrix is read once. It stays in registers while a sequence's drafts pass, and is written once after each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels.cuda.common import Pointer, Value, await_inputs, downcast, release_next, sigmoid
from pdserve.kernels.cuda.target import GpuTarget, cdiv, next_power_of_2
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.ssm import DecayParams

PER_SEQUENCE = ("query_start_loc", "state_pages", "snapshot_pages", "snapshot_rows", "draft_state_pages")
"""A batch's vectors may be slices of one buffer, whose alignment changes from step to step."""


class SSMInputs(NamedTuple):
    """The arguments of `SSMKernels.mamba` or `gated_delta`."""

    values: Tensor
    keys: Tensor
    dt: Tensor
    decay: DecayParams
    skip: Tensor | None  # the delta net has none, and kernels know it by that
    state: Tensor

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The numbers of heads and of groups, and the dimensions of a key and of a value."""
        heads = self.state.shape[1]
        value = self.values.shape[1] // heads
        key = self.state.shape[4] // value
        return heads, self.keys.shape[1] // (2 * key), key, value

    @property
    def dt_arguments(self) -> tuple[Tensor, Tensor, Tensor, float, float]:
        low, high = self.decay.limits
        return self.dt, self.decay.rate, self.decay.bias, float(low), float(high)


def decode_step(target: GpuTarget, ssm: SSMInputs, batch: ForwardBatch, out: Tensor) -> None:
    """Advances the sequences that have one new token or have drafts, and leaves the others alone."""
    heads, groups, key, value = ssm.sizes
    depth = next_power_of_2(key)
    columns = min(next_power_of_2(value), 32)
    span = min(next_power_of_2(heads), cdiv(4096, depth * columns))
    _decode_step[cdiv(heads, span) * cdiv(value, columns), len(batch.state_pages)](
        *(ssm.values, ssm.keys, *ssm.dt_arguments, ssm.skip, ssm.state, out),
        *(batch.query_start_loc, batch.state_pages, batch.snapshot_pages, batch.snapshot_rows),
        batch.draft_state_pages,
        *(heads, groups, key, value),
        SPAN=span,
        DEPTH=depth,
        COLUMNS=columns,
        num_warps=8 if depth * columns > 4096 else 4,
        **target.pdl_options,
    )


@triton.jit
def takes_scan(query_start_loc: Pointer, state_pages: Pointer, draft_state_pages: Pointer, sequence: Value) -> Value:
    """Whether a sequence has several new tokens, and is neither padding nor has drafts."""
    stop = tl.load(query_start_loc + sequence + 1)
    has_several = stop - tl.load(query_start_loc + sequence) > 1
    has_no_drafts = tl.load(draft_state_pages + stop - 1, has_several, -1) < 0
    return has_several & has_no_drafts & (tl.load(state_pages + sequence) >= 0)


@triton.jit
def step_size(x: Value, low: Value, high: Value) -> Value:
    """softplus, within limits. A large rate may multiply a tiny step, so what 1 + small rounds away is put back."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    step = tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1)) / rounded)
    return tl.where(step < low, low, tl.where(step > high, high, step))


@triton.jit
def inverse_length(x: Value) -> Value:
    """1 / the L2 norm, along the second axis."""
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)


@triton.jit(do_not_specialize_on_alignment=PER_SEQUENCE)
def _decode_step(
    values: Pointer,
    keys: Pointer,
    dt: Pointer,
    rates: Pointer,
    biases: Pointer,
    low: Value,
    high: Value,
    skip: Pointer,
    state: Pointer,
    out: Pointer,
    query_start_loc: Pointer,
    state_pages: Pointer,
    snapshot_pages: Pointer,
    snapshot_rows: Pointer,
    draft_state_pages: Pointer,
    HEADS: constexpr,
    GROUPS: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    SPAN: constexpr,
    DEPTH: constexpr,
    COLUMNS: constexpr,
    PDL: constexpr,
) -> None:
    """A program has some columns of the matrices of SPAN heads. Tiles are (head, key, value)."""
    TILES: constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    sequence = tl.program_id(1)
    start = tl.load(query_start_loc + sequence)
    stop = tl.load(query_start_loc + sequence + 1)
    page = tl.load(state_pages + sequence).to(tl.int64)
    snapshot = tl.load(snapshot_pages + sequence).to(tl.int64)
    snapshot_row = start + tl.load(snapshot_rows + sequence) - 1
    is_scanned = takes_scan(query_start_loc, state_pages, draft_state_pages, sequence)
    await_inputs(PDL)
    release_next(PDL)
    if is_scanned:
        return
    head = tl.program_id(0) // TILES * SPAN + tl.arange(0, SPAN)[:, None]
    depth = tl.arange(0, DEPTH)[None, :]
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = head < HEADS
    in_key = real & (depth < KEY)
    in_value = real & (columns < VALUE)
    cells = state + (head * KEY + depth)[:, :, None] * VALUE + columns[:, None, :]
    kept = in_key[:, :, None] & in_value[:, None, :] & (page >= 0)
    matrix = tl.load(cells + page * (HEADS * KEY * VALUE), kept, 0.0)

    for token in range(stop - start):
        row = (start + token).to(tl.int64)
        own = keys + row * (2 * GROUPS * KEY) + head // (HEADS // GROUPS) * KEY + depth
        k = tl.load(own, in_key, 0.0).to(tl.float32)
        q = tl.load(own + GROUPS * KEY, in_key, 0.0).to(tl.float32)
        place = (row * HEADS + head) * VALUE + columns
        v = tl.load(values + place, in_value, 0.0).to(tl.float32)
        own_dt = dt + row * (2 * HEADS if skip is None else HEADS) + head
        step = step_size(tl.load(own_dt, real, 0.0).to(tl.float32) + tl.load(biases + head, real, 0.0), low, high)
        target_page = tl.where(token == 0, page, tl.load(draft_state_pages + row))
        matrix *= tl.exp(-tl.load(rates + head, real, 0.0) * step)[:, :, None]
        if skip is None:
            beta = sigmoid(tl.load(own_dt + HEADS, real, 0.0).to(tl.float32))
            k *= inverse_length(k)[:, None]
            q *= inverse_length(q)[:, None] * KEY**-0.5
            update = beta * (v - tl.sum(matrix * k[:, :, None], 1))
            passed = 0.0
        else:
            update = step * v
            passed = tl.load(skip + head, real, 0.0) * v
        matrix += k[:, :, None] * update[:, None, :]
        tl.debug_barrier()  # several threads hold each cell of a small tile
        tl.store(cells + target_page * (HEADS * KEY * VALUE), matrix, kept)
        if (snapshot >= 0) & (row == snapshot_row):
            tl.store(cells + snapshot * (HEADS * KEY * VALUE), matrix, kept)
        tl.store(out + place, downcast(tl.sum(matrix * q[:, :, None], 1) + passed, out), in_value)
