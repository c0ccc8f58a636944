"""The hand-over's kernels. Offsets come in int64 tables, so that no count or alignment compiles a kernel anew."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from pdserve.kernels import transfer
from pdserve.kernels.cuda.common import FLOAT16_MAX, Pointer, Value, clamp, downcast, from_cache
from pdserve.kernels.cuda.target import cdiv, next_power_of_2
from pdserve.kernels.transfer import ChecksumSpans, Int64Array, TransferKernels, first_row

TILE_BYTES = 64 << 10  # of a piece, for one program
TILE_VALUES = 2048  # of the rows that a program converts at a time
WIRES = {"int8": 0, "float16": 1, "float8_e4m3fn": 2, "bfloat16": 3}
INT8, FLOAT16, BFLOAT16 = (constexpr(WIRES[name]) for name in ("int8", "float16", "bfloat16"))
INT8_MARGIN = constexpr(transfer.INT8_MARGIN)
LEAST_SCALE = constexpr(transfer.MIN_INT8_SCALE)
ROW_WORDS = constexpr(transfer.ROW_WORDS)
ROW_BYTES = constexpr(transfer.ROW_BYTES)
FIRST_MIXER, SECOND_MIXER = map(constexpr, transfer.MIXERS)


class TritonTransfers(TransferKernels):
    def checksum(self, memory: Tensor, spans: ChecksumSpans, total: Tensor) -> None:
        positions = spans.position + np.cumsum(spans.lengths) - spans.lengths
        tiles = _tiles(spans.offsets, positions, spans.lengths)
        table = _upload(np.concatenate([*tiles, spans.bases, first_row(spans.layers)]), memory.device)
        _checksum[len(tiles[0]), len(spans.layers)](memory, table, total)

    def pack(self, rows: Tensor, numbers: Tensor, wire: str, out: Tensor) -> None:
        shape = _shape(rows)
        index = numbers.to(rows.device, non_blocking=True)
        _pack[(cdiv(len(numbers), shape["ROWS"]),)](_plain(rows), index, out, len(numbers), WIRES[wire], **shape)

    def unpack(self, state: Tensor, pages: Tensor, wire: str) -> None:
        index = pages.to(state.device, non_blocking=True)
        layers, layer_pages, page_rows, _ = state.shape
        _unpack[len(pages), layers](state, index, layer_pages, page_rows, WIRES[wire], **_shape(state))


def copy(device: torch.device, targets: Int64Array, sources: Int64Array, lengths: Int64Array) -> None:
    """Copies pieces between any addresses that this GPU reaches: its own, a peer's, or the host's pinned memory."""
    tiles = _tiles(targets, sources, lengths)
    _copy[(len(tiles[0]),)](_upload(np.concatenate(tiles), device))


def _tiles(first: Int64Array, second: Int64Array, lengths: Int64Array) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Cuts long pieces, each of which starts at two places."""
    counts = (lengths + (TILE_BYTES - 1)) // TILE_BYTES
    piece = np.repeat(np.arange(len(lengths)), counts)
    skipped = (np.arange(len(piece)) - (np.cumsum(counts) - counts)[piece]) * TILE_BYTES
    return first[piece] + skipped, second[piece] + skipped, np.minimum(lengths[piece] - skipped, TILE_BYTES)


def _upload(table: Int64Array, device: torch.device) -> Tensor:
    """The driver has read pageable memory by the time that this returns."""
    return torch.from_numpy(table).to(device, non_blocking=True)


def _shape(rows: Tensor) -> dict[str, int]:
    width = next_power_of_2(rows.shape[-1])
    return {"DIM": rows.shape[-1], "WIDTH": width, "ROWS": max(1, TILE_VALUES // width)}


def _plain(rows: Tensor) -> Tensor:
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows


@triton.jit
def _copy(table: Pointer) -> None:
    tiles = tl.num_programs(0)
    entry = table + tl.program_id(0)
    target = tl.load(entry)
    source = tl.load(entry + tiles)
    length = tl.load(entry + 2 * tiles).to(tl.int32)
    if (target | source | length) & 15 == 0:
        _move(target, source, length // 16 * 4, tl.int32, 16)
    else:
        _move(target, source, length, tl.int8, 1)


@triton.jit
def _move(target: Value, source: Value, count: Value, KIND: constexpr, ALIGNMENT: constexpr) -> None:
    targets = tl.multiple_of(target.to(tl.pointer_type(KIND)), ALIGNMENT)
    sources = tl.multiple_of(source.to(tl.pointer_type(KIND)), ALIGNMENT)
    for start in range(0, count, ROW_WORDS):
        index = start + tl.arange(0, ROW_WORDS)
        tl.store(targets + index, tl.load(sources + index, index < count), index < count)


@triton.jit
def _key(number: Value) -> Value:
    number = number * FIRST_MIXER
    number = (number ^ number >> 32) * SECOND_MIXER
    number = (number ^ number >> 29) * FIRST_MIXER
    return number ^ number >> 32 | 1


@triton.jit
def _checksum(memory: Pointer, table: Pointer, total: Pointer) -> None:
    """A program walks the checksum's rows that its tile touches, so each lane keeps to one column."""
    tiles = tl.num_programs(0)
    entry = table + tl.program_id(0)
    layer = table + 3 * tiles + tl.program_id(1)
    position = tl.load(entry + tiles)
    low = (position % ROW_BYTES).to(tl.int32)
    high = low + tl.load(entry + 2 * tiles).to(tl.int32)
    origin = tl.load(layer) + tl.load(entry) - low
    row = tl.load(layer + tl.num_programs(1)) + position // ROW_BYTES
    if (origin | low | high) & 15 == 0:
        words = tl.multiple_of((memory + origin).to(tl.pointer_type(tl.uint32)), 16)
        term = _weigh(words, low // 16 * 4, high // 16 * 4, row, 1)
    else:
        term = _weigh(memory + origin, low, high, row, 4)
    tl.atomic_add(total, term, sem="relaxed")


@triton.jit
def _weigh(items: Pointer, low: Value, high: Value, row: Value, PARTS: constexpr) -> Value:
    """The checksum's term for the items from `low` to `high`, of which PARTS make a word."""
    columns = tl.arange(0, ROW_WORDS)
    sums = tl.zeros((ROW_WORDS,), tl.int64)
    for step in range((high + PARTS * ROW_WORDS - 1) // (PARTS * ROW_WORDS) * PARTS):
        index = (step // PARTS * ROW_WORDS + columns) * PARTS + step % PARTS
        weight = _key(row + step // PARTS) << 8 * (step % PARTS)
        sums += tl.load(items + index, (index >= low) & (index < high), 0).to(tl.int64) * weight
    return tl.sum(sums * _key(columns.to(tl.int64) + 1))


@triton.jit(do_not_specialize=["count", "wire"])
def _pack(
    rows: Pointer,
    numbers: Pointer,
    out: Pointer,
    count: Value,
    wire: Value,
    DIM: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < count) & (column < DIM)
    held = tl.load(rows + tl.load(numbers + row, row < count, 0) * DIM + column, inside, 0)
    if held.dtype == tl.uint8:  # FP8 crosses as it is
        tl.store(out + row * DIM + column, held, inside)
    elif wire == INT8:
        x = held.to(tl.float32)
        largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
        bits = tl.maximum(largest * (INT8_MARGIN / 127), LEAST_SCALE).to(tl.int32, bitcast=True)
        scale = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        steps = tl.div_rn(x, tl.broadcast_to((scale << 16).to(tl.float32, bitcast=True), ROWS, WIDTH))
        rounded = (tl.where(steps == steps, steps, 0.0) + 1.5 * 2**23).to(tl.int32, bitcast=True)  # in its low bits
        packed = out + row * (DIM + 2)
        tl.store(packed + column, rounded.to(tl.uint8), inside)
        tl.store(packed + DIM, scale.to(tl.uint8), row < count)
        tl.store(packed + DIM + 1, (scale >> 8).to(tl.uint8), row < count)
    elif wire == FLOAT16:
        halves = out.to(tl.pointer_type(tl.float16))
        tl.store(halves + row * DIM + column, downcast(held.to(tl.float32), halves), inside)
    elif wire == BFLOAT16:
        bfloats = out.to(tl.pointer_type(tl.bfloat16))
        tl.store(bfloats + row * DIM + column, downcast(held.to(tl.float32), bfloats), inside)
    else:
        tl.store(out + row * DIM + column, downcast(held.to(tl.float32), out), inside)


@triton.jit(do_not_specialize=["layer_pages", "page_rows", "wire"])
def _unpack(
    state: Pointer,
    pages: Pointer,
    layer_pages: Value,
    page_rows: Value,
    wire: Value,
    DIM: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
) -> None:
    """One program a page, from its last rows to its first: unpacked rows cover no packed ones before their own."""
    page = state + (tl.program_id(1).to(tl.int64) * layer_pages + tl.load(pages + tl.program_id(0))) * page_rows * DIM
    front = page.to(tl.pointer_type(tl.uint8))
    column = tl.arange(0, WIDTH)[None, :]
    steps = (page_rows + ROWS - 1) // ROWS
    for step in range(steps):
        row = (steps - 1 - step) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < page_rows) & (column < DIM)
        if wire == INT8:
            packed = front + row * (DIM + 2)
            low = tl.load(packed + DIM, row < page_rows, 0)
            high = tl.load(packed + DIM + 1, row < page_rows, 0)
            scale = (high.to(tl.int32) << 24 | low.to(tl.int32) << 16).to(tl.float32, bitcast=True)
            x = tl.load(packed + column, inside, 0).to(tl.int8, bitcast=True).to(tl.float32) * scale
            if state.dtype.element_ty == tl.float16:  # rounding may carry a number that did fit past the largest
                x = tl.where(tl.abs(x) <= FLOAT16_MAX * INT8_MARGIN, clamp(x, FLOAT16_MAX), x)
        elif wire == FLOAT16:
            x = tl.load(page.to(tl.pointer_type(tl.float16)) + row * DIM + column, inside, 0).to(tl.float32)
        elif wire == BFLOAT16:
            x = tl.load(page.to(tl.pointer_type(tl.bfloat16)) + row * DIM + column, inside, 0.0).to(tl.float32)
        else:
            x = from_cache(tl.load(front + row * DIM + column, inside, 0)).to(tl.float32)
        tl.debug_barrier()
        tl.store(page + row * DIM + column, downcast(x, state), inside)
