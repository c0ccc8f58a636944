"""The transfer kernels against their references, and the checksum against its definition."""

import numpy as np
import pytest
import torch

from pdserve.kernels.cuda.transfer import TILE_BYTES, TritonTransfers, copy
from pdserve.kernels.reference.transfer import HostTransfers, TorchTransfers
from pdserve.kernels.transfer import ROW_BYTES, ROW_WORDS, ChecksumSpans, first_row, key
from tests.support.gpu import DEVICE, ON_GPU

FP8 = "float8_e4m3fn"
LAYERS, BASES = np.array([0, 5]), np.array([300_000, 64])
PIECES = {
    "aligned": [(4096, 16), (16_000, TILE_BYTES + ROW_BYTES + 32), (0, 4096)],
    "ragged": [(7, 1), (101, 130), (4096, 13), (16_000, TILE_BYTES + 3), (9000, 2)],
}


def noise(nbytes):
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def checksum(kernels, memory, *runs, layers=LAYERS, bases=BASES):
    total, position = memory.new_zeros(1, dtype=torch.int64), 0
    for offsets, lengths in (np.array(run).T for run in runs):
        kernels.checksum(memory, ChecksumSpans(layers, bases, offsets, lengths, position), total)
        position += int(lengths.sum())
    return total.item()


def by_definition(memory, pieces):
    total = 0
    for row, base in zip(first_row(LAYERS), BASES, strict=True):
        stream = b"".join(memory.numpy()[base + offset :][:length].tobytes() for offset, length in pieces)
        words = np.frombuffer(stream + bytes(-len(stream) % 4), "<u4").tolist()
        rows, columns = np.divmod(np.arange(len(words)), ROW_WORDS)
        total += sum(
            w * r * c for w, r, c in zip(words, key(row + rows).tolist(), key(columns + 1).tolist(), strict=True)
        )
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("shape", PIECES)
@pytest.mark.parametrize("kind", [TritonTransfers, TorchTransfers, HostTransfers])
def test_the_checksum_is_of_the_bytes_in_order_however_they_are_cut(kind, shape):
    kernels, pieces, memory = kind(), PIECES[shape], noise(400_000)
    kernels.portion_bytes, expected = 2 * ROW_BYTES, by_definition(memory, pieces)
    memory = memory.to("cpu" if kind is HostTransfers else DEVICE)
    (offset, length), rest = pieces[1], pieces[2:]
    assert checksum(kernels, memory, pieces) == expected
    assert checksum(kernels, memory, [pieces[0], (offset, 17)], [(offset + 17, length - 17), *rest]) == expected


def test_the_checksum_changes_with_any_bit_and_with_the_order_of_words_pages_or_layers():
    memory, pages = noise(400_000), [(0, ROW_BYTES), (ROW_BYTES, ROW_BYTES), (50_000, 64), (60_000, 64)]

    def after(*flips, order=(0, 1, 2, 3), bases=BASES):
        changed = memory.clone()
        for bit in flips:
            changed[64 + bit // 8] ^= 1 << bit % 8
        return checksum(HostTransfers(), changed, [pages[index] for index in order], bases=bases)

    sums = [after(), after(order=(1, 0, 2, 3)), after(order=(0, 1, 3, 2)), after(bases=BASES[::-1])]
    sums += [after(bit) for bit in range(128)]
    sums += [after(31, 32 * word + 31) for word in (1, 2, ROW_WORDS, ROW_WORDS + 1)]  # where a plain sum is weakest
    assert len(set(sums)) == len(sums)


@pytest.mark.parametrize("shape", PIECES)
def test_pieces_are_copied_and_nothing_else(shape):
    source, (offsets, lengths) = noise(100_000).to(DEVICE), np.array(PIECES[shape]).T
    target, expected = torch.zeros((2, 100_000), dtype=torch.uint8, device=DEVICE)
    places = np.cumsum(lengths + 16) - lengths
    copy(source.device, target.data_ptr() + places, source.data_ptr() + offsets, lengths)
    for place, offset, length in zip(places, offsets, lengths, strict=True):
        expected[place : place + length] = source[offset : offset + length]
    assert torch.equal(target, expected)


def width(dim, wire):
    return dim + 2 if wire == "int8" else dim * getattr(torch, wire).itemsize


def state(dtype, *shape):
    """Rows of every size, with some beyond FP8's range."""
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-12, 10, (*shape[:-1], 1), generator=generator)
    rows = torch.randn(shape, generator=generator) * sizes
    return (rows.clamp(-448, 448) if dtype == FP8 else rows).to(getattr(torch, dtype))


def assert_same_bytes(ours, theirs, wire):
    """FP8 has two codes for NaN, which differ in their sign."""
    if wire == FP8:
        ours, theirs = (codes.where(codes != 0xFF, 0x7F) for codes in (ours, theirs))
    assert torch.equal(ours, theirs)


WIRES = [("float16", "int8"), ("float32", "int8"), ("float32", "float16"), ("float16", FP8), ("float32", FP8)]
WIRES += [("bfloat16", "int8"), ("bfloat16", FP8), ("float32", "bfloat16"), ("float16", "bfloat16")]
DIMS = [24, 128, 576] if ON_GPU else [24]


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("dtype", "wire"), [*WIRES, ("float16", "float16"), (FP8, FP8)])
def test_packing_gives_the_references_bytes(dtype, wire, dim):
    rows, numbers = state(dtype, 300, dim), torch.randperm(300, generator=torch.Generator().manual_seed(0))[:131]
    rows.view(torch.uint8)[numbers[0]] = 0
    ours, theirs = (torch.ones(131 * width(dim, wire) + 64, dtype=torch.uint8, device=on) for on in (DEVICE, "cpu"))
    TritonTransfers().pack(rows.to(DEVICE), numbers, wire, ours[:-64])
    HostTransfers().pack(rows, numbers, wire, theirs[:-64])
    assert_same_bytes(ours.cpu(), theirs, wire)


@pytest.mark.parametrize(("page_rows", "dim"), [(150, 24), *[(1024, 128), (64, 576)] * ON_GPU])
@pytest.mark.parametrize(("dtype", "wire"), WIRES)
def test_unpacking_in_place_gives_the_references_pages_and_leaves_the_others(dtype, wire, page_rows, dim):
    layers = 16 if ON_GPU else 2
    theirs, pages, size = state(dtype, layers, 4, page_rows, dim), torch.tensor([3, 1]), page_rows * width(dim, wire)
    for page in (layer[number] for layer in theirs for number in pages):
        HostTransfers().pack(page.clone(), torch.arange(page_rows), wire, page.view(torch.uint8).flatten()[:size])
    ours = theirs.to(DEVICE, copy=True)
    TritonTransfers().unpack(ours, pages, wire)
    HostTransfers().unpack(theirs, pages, wire)
    torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [TritonTransfers, TorchTransfers])
@pytest.mark.parametrize("wire", ["int8", "bfloat16", "float16", FP8])
def test_what_fits_the_wire_and_the_pool_stays_finite_and_the_rest_becomes_nan(kind, wire):
    largest = {FP8: 448, "bfloat16": 65280}.get(wire, 65504)
    rows = torch.ones((4, 24), device=DEVICE)
    rows[:, 0] = torch.tensor([largest, -largest, largest * 1.05, torch.nan])
    landed = torch.zeros((1, 1, 4, 24), dtype=torch.float16, device=DEVICE)
    kind().pack(rows, torch.arange(4), wire, landed.view(torch.uint8).flatten()[: 4 * width(24, wire)])
    kind().unpack(landed, torch.tensor([0]), wire)
    expected = torch.tensor([largest, -largest, torch.nan, torch.nan])
    torch.testing.assert_close(landed[0, 0, :, 0].float().cpu(), expected, rtol=1 / 127, atol=0, equal_nan=True)


@pytest.mark.skipif(not ON_GPU, reason="it takes 9 GB")
def test_state_beyond_2_to_the_32_values_is_packed_copied_summed_and_unpacked():
    pool = torch.zeros((2, 17_000, 1024, 128), dtype=torch.float16, device=DEVICE)
    memory, rows, kernels = pool.view(torch.uint8).flatten(), state("float16", 1024, 128), TritonTransfers()
    pool[1, -2], size, last = rows, 1024 * 130, len(memory) - 1024 * 256
    packed, expected = memory.new_empty(size), torch.empty((1, 1, 1024, 128), dtype=torch.float16)
    kernels.pack(pool.flatten(0, 2), torch.arange(1024) + (34_000 - 2) * 1024, "int8", packed)
    copy(pool.device, *np.array([[memory.data_ptr() + last], [packed.data_ptr()], [size]]))
    HostTransfers().pack(rows, torch.arange(1024), "int8", front := expected.view(torch.uint8).flatten()[:size])
    sums = [(kernels, memory, last), (HostTransfers(), front, 0)]
    assert len({checksum(k, m, [(0, size)], layers=LAYERS[:1], bases=np.array([at])) for k, m, at in sums}) == 1
    kernels.unpack(pool, torch.tensor([16_999]), "int8")
    HostTransfers().unpack(expected, torch.tensor([0]), "int8")
    assert torch.equal(pool[1, -1].cpu(), expected[0, 0])
