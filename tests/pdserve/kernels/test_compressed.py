"""The C++ kernels of compressed attention against their references, and against themselves in other batches."""

import pytest
import torch

from pdserve.kernels.compressed import WindowAttention
from pdserve.kernels.reference.kernels import ReferenceKernels
from tests.support.compressed import FP8, Paging, copy_of, rotation, selection, whole_numbers
from tests.support.needs import cases

REFERENCE = ReferenceKernels().compressed
SPANS = [(395, 440), (0, 9), (255, 256), (0, 1)]
LAYOUTS = {  # ratio, overlap, entry width, RoPE pairs, page size, the cache's type
    "overlapping": (4, True, 42, 5, 5, torch.float32),
    "sparse in fp8": (4, True, 64, 8, 16, FP8),
    "long blocks": (128, False, 256, 32, 16, torch.bfloat16),
    "blocks longer than an entry": (50, False, 24, 12, 1, torch.float16),
    "pairs": (2, True, 17, 1, 200, torch.bfloat16),
    "published": (4, True, 512, 32, 64, torch.bfloat16),
}
layouts = pytest.mark.parametrize("layout", cases("overlapping", rest=list(LAYOUTS)[1:]))


def prepare(layout, spans=SPANS):
    torch.manual_seed(0)
    ratio, overlaps, dim, pairs, page_size, dtype = LAYOUTS[layout]
    paging = Paging([stop for _, stop in spans], page_size)
    return paging, paging.entries(ratio, overlaps, dim, pairs, dtype, spare_columns=int(dim == 42)), paging.batch(spans)


def pieces(paging):
    """Some rows of the first sequence, each with a batch that holds only them."""
    start = SPANS[0][0]
    for first, stop in ((0, 1), (4, 5), (13, 45)):
        yield slice(first, stop), paging.batch([(start + first, start + stop)])


def assert_same_cache(actual, expected):
    step = max(1e-5, torch.finfo(actual.dtype).eps)  # a last bit may round to a neighbouring number
    torch.testing.assert_close(actual.float(), expected.float(), rtol=step, atol=1e-3 * step + 1e-5, equal_nan=True)


@layouts
def test_compressing_matches_and_ignores_the_chunk_and_batch(kernels, layout):
    paging, entries, batch = prepare(layout)
    x = 2 * torch.randn(len(batch.input_ids), entries.inputs.shape[4])
    expected, chunked = copy_of(entries), copy_of(entries)
    kernels.compressed.compress(x, entries, batch)
    REFERENCE.compress(x, expected, batch)
    assert_same_cache(entries.inputs, expected.inputs)
    assert_same_cache(entries.slices, expected.slices)

    for start, stop in ((395, 396), (396, 400), (400, 401), (401, 440)):
        kernels.compressed.compress(x[start - 395 : stop - 395], chunked, paging.batch([(start, stop)]))
    for prefix, whole, in_chunks in zip(("window_", ""), entries[1:], chunked[1:], strict=True):
        pages = paging.tables[prefix][0]
        assert torch.equal(whole.float()[pages], in_chunks.float()[pages])


@layouts
@pytest.mark.parametrize("top_k", [1, 100])
def test_selections_match_and_ignore_the_chunk_and_batch(kernels, layout, top_k):
    paging, entries, batch = prepare(layout)
    entries = whole_numbers(entries)
    widths = (35 * entries.compressor.dim, 35, 2 * len(entries.compressor.inv_freq))
    q, weights, cos_sin = (torch.randn(len(batch.input_ids), width).round() for width in widths)
    out = kernels.compressed.select_entries(q, weights, entries, batch, cos_sin, top_k)
    assert torch.equal(out, REFERENCE.select_entries(q, weights, entries, batch, cos_sin, top_k))
    for rows, alone in pieces(paging):
        part = kernels.compressed.select_entries(q[rows], weights[rows], entries, alone, cos_sin[rows], top_k)
        assert torch.equal(part, out[rows])


@layouts
@pytest.mark.parametrize(("heads", "sees"), [(3, "window"), (70, "all"), (20, "some")])
def test_attention_matches_and_ignores_the_chunk_and_batch(kernels, layout, heads, sees):
    paging, entries, batch = prepare(layout)
    compressor = entries.compressor
    window_cache = paging.cache(compressor.dim, entries.slices.dtype)
    q = 3 * torch.randn(len(batch.input_ids), heads * compressor.dim)
    cos_sin = rotation(len(q), len(compressor.inv_freq))
    settings = WindowAttention(100 if sees == "window" else 7, compressor.dim**-0.5, 2 * torch.randn(heads), 0.5)
    chosen = selection(batch.positions, compressor.ratio, 300 // compressor.ratio) if sees == "some" else None

    def attend(using, rows, batch):
        seen = (None if sees == "window" else entries, None if chosen is None else chosen[rows])
        return using.attention(q[rows], window_cache, batch, cos_sin[rows], settings, *seen)

    out = attend(kernels.compressed, slice(None), batch)
    torch.testing.assert_close(out, attend(REFERENCE, slice(None), batch), rtol=1e-4, atol=2e-5)
    for rows, alone in pieces(paging):
        assert torch.equal(attend(kernels.compressed, rows, alone), out[rows])


@pytest.mark.parametrize("is_reference", [False, True])
def test_an_input_that_overflows_spoils_the_rows_that_see_its_entry_and_no_earlier_one(kernels, is_reference):
    using = REFERENCE if is_reference else kernels.compressed
    paging = Paging([24], 16)
    entries, batch = paging.entries(4, False, 16, 2, torch.float16), paging.batch([(0, 24)])
    x = torch.randn(24, 32)
    x[9, 3] = 1e5
    using.compress(x, entries, batch)
    settings = WindowAttention(4, 0.25, torch.zeros(1), 1e-6)
    out = using.attention(
        torch.randn(24, 16), paging.cache(16, torch.float16), batch, rotation(24, 2), settings, entries
    )
    assert out.isnan().any(1).tolist() == [False] * 11 + [True] * 13


def test_the_grouped_projection_gives_each_part_the_bits_of_its_own_linear_layer(kernels):
    packed = [kernels.pack(torch.randn(37, 50), torch.bfloat16) for _ in range(3)]
    x = torch.randn(11, 3, 50)
    expected = torch.cat([kernels.linear(x[:, group].contiguous(), packed[group]) for group in range(3)], dim=1)
    assert torch.equal(kernels.compressed.grouped_linear(x.flatten(1), kernels.moe.stack_weights(packed, 3)), expected)
