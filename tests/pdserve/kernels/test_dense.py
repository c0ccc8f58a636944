"""Each C++ kernel against its reference kernel, and against itself in other batches."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdserve.kernels.cpu.check import first_disagreement
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.cpu.library import ISA_VARIANTS
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import QueryScale
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Activation, Norm
from tests.support.isa_variants import variants

reference = ReferenceKernels()
weight_types = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
pool_types = st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])


def assert_same_state(pool, expected):
    """Two sums that differ in their last bit may round to neighbouring numbers of the pool's type."""
    one_step = max(1e-3, torch.finfo(pool.dtype).eps)
    smallest_step = 2**-9 if pool.dtype is torch.float8_e4m3fn else 1e-5
    assert pool.dtype is expected.dtype
    torch.testing.assert_close(pool.float(), expected.float(), atol=smallest_step, rtol=one_step, equal_nan=True)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def reference_of(kernels):
    return ReferenceKernels(kernels.rounds_inputs, rounds_attention=kernels.rounds_attention)


def chained(kernels, dtype):
    """The tolerance for a product of computed values, which the references may round to neighbouring bfloat16 ones."""
    return 1e-2 if kernels.rounds_inputs and dtype is torch.bfloat16 else 1e-4


def batch_of(spans, tables, page_size):
    """Sequences given as (start, stop), with their page tables."""
    positions = [at for start, stop in spans for at in range(start, stop)]
    slots = [
        t[at // page_size] * page_size + at % page_size for s, t in zip(spans, tables, strict=True) for at in range(*s)
    ]
    starts = itertools.accumulate((stop - start for start, stop in spans), initial=0)
    page_starts = list(itertools.accumulate(map(len, tables), initial=0))[:-1]
    columns = (
        positions,
        positions,
        slots,
        starts,
        (stop for _, stop in spans),
        page_starts,
        itertools.chain(*tables),
        (),
    )
    return ForwardBatch(*map(ints, columns), *[ints(())] * (len(ForwardBatch._fields) - len(columns)))


def only_windows(pool, spans, tables, window, chunked=False):
    """Makes NaN of every token before the windows, and gives a batch without their pages."""
    page_size = pool.shape[3]
    firsts = [start - start % window if chunked else max(0, start - window + 1) for start, _ in spans]
    slots = batch_of([(0, first) for first in firsts], tables, page_size).slot_mapping
    pool[slots // page_size, :, :, slots % page_size] = torch.nan
    kept = [table[first // page_size :] for table, first in zip(tables, firsts, strict=True)]
    ends = itertools.accumulate(map(len, kept))
    page_starts = ints(end - len(table) for end, table in zip(ends, tables, strict=True))
    return batch_of(spans, tables, page_size)._replace(
        page_table_starts=page_starts, page_table=ints(itertools.chain(*kept))
    )


def dirty_pool(lengths, kv_heads, dim, page_size, dtype):
    """Scattered pages with random state, and NaN wherever there is no token."""
    counts = [-(-length // page_size) for length in lengths]
    order = iter(torch.randperm(sum(counts) + 2).tolist())
    tables = [list(itertools.islice(order, count)) for count in counts]
    pool = torch.full((sum(counts) + 2, kv_heads, 2, page_size, dim), torch.nan, dtype=dtype)
    slots = batch_of([(0, length) for length in lengths], tables, page_size).slot_mapping
    pool[slots // page_size, :, :, slots % page_size] = torch.randn(len(slots), kv_heads, 2, dim).to(dtype)
    return pool, tables


@given(
    st.integers(1, 140),
    st.integers(1, 200),
    st.integers(1, 300),
    weight_types,
    st.sampled_from(Activation),
    st.booleans(),
)
def test_products_match_and_no_row_depends_on_the_others(kernels, rows, depth, width, dtype, activation, extras):
    torch.manual_seed(rows)
    weight = torch.randn(width * (2 if activation.gated else 1), depth) / depth**0.5
    bias, residual = (torch.randn(len(weight)), torch.randn(rows, width)) if extras else (None, None)
    finish = {"scale": torch.randn(len(weight)) if rows % 2 else None, "limit": 0.8, "alpha": 1.7}
    x, packed = torch.randn(rows, depth), replace(kernels.pack(weight, dtype, bias, activation), **finish)
    out = kernels.linear(x, packed, residual)
    close(
        out,
        reference_of(kernels).linear(x, replace(reference.pack(weight, dtype, bias, activation), **finish), residual),
    )
    for count in (1, 2, 3, 7):
        assert torch.equal(kernels.linear(x[-count:], packed, residual[-count:] if extras else None), out[-count:])


@given(st.integers(1, 100), st.integers(1, 80), weight_types)
def test_embedding_reads_every_row_of_a_packed_weight(kernels, vocab, depth, dtype):
    weight = torch.arange(vocab * depth).view(vocab, depth) / 7
    assert torch.equal(kernels.embed(ints(range(vocab)), kernels.pack(weight, dtype)), weight.to(dtype).float())


def test_a_part_of_an_embedding_is_scaled_and_adds_nothing_for_other_tokens(kernels):
    weight, residual = torch.randn(37, 9), torch.randn(80, 9)
    expected = residual.clone()
    expected[20:57] += weight * 1.5
    for each in (kernels, reference):
        assert torch.equal(each.embed(ints(range(80)), each.pack(weight, torch.float32), residual, 20, 1.5), expected)


@given(st.integers(1, 300), st.integers(2, 200), st.booleans())
def test_norms_match(kernels, rows, width, center):
    torch.manual_seed(width)
    x, norm = (
        3 + torch.randn(rows, width),
        Norm(torch.randn(width), 1e-3, torch.randn(width) if center else None, center),
    )
    close(kernels.norm(x, norm), reference.norm(x, norm))
    close(kernels.norm(x, norm, x.flip(0)), reference.norm(x, norm) + x.flip(0))
    close(kernels.norm(x, norm, x.flip(0), 0.3), 0.3 * (reference.norm(x, norm) + x.flip(0)))
    assert torch.equal(kernels.multiply(x, x.flip(0)), x * x.flip(0))


def test_rotation_matches_at_far_positions(kernels):
    positions, frequencies = ints([0, 1, 4095, 131071]), 1e4 ** -(torch.arange(24) / 24)
    close(kernels.rope_cos_sin(positions, frequencies, 1.2), reference.rope_cos_sin(positions, frequencies, 1.2), 1e-6)


@given(
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 70),
    st.integers(1, 20),
    pool_types,
    st.booleans(),
    st.booleans(),
)
def test_writing_state_matches_and_touches_only_its_slots(
    kernels, group, kv_heads, pairs, page_size, dtype, rope, norm
):
    torch.manual_seed(pairs)
    dim = 2 * pairs
    pool, tables = dirty_pool([50, 9], kv_heads, dim, page_size, dtype)
    batch, expected = batch_of([(13, 50), (8, 9)], tables, page_size), pool.clone()
    qkv, rotation = (
        torch.randn(38, (group + 2) * kv_heads * dim),
        torch.randn(38, 2 * max(1, pairs // group)) if rope else None,
    )
    norms = (Norm(torch.randn(dim), 1e-5), Norm(torch.randn(dim), 1e-5)) if norm else None
    close(
        kernels.write_kv(qkv, pool, batch, rotation, norms), reference.write_kv(qkv, expected, batch, rotation, norms)
    )
    assert_same_state(pool, expected)


WRITE_OPTIONS = ["value norm", "query scale", "norm over heads", "queries alone"]


def write_with(option, dtype):
    """The arguments of `write_kv` with one of `WRITE_OPTIONS`, for 5 query heads and 2 KV heads of size 20."""
    torch.manual_seed(0)
    pool, tables = dirty_pool([9, 1], 2, 20, 4, torch.float32)
    pool = pool.nan_to_num().to(dtype)[:, : 0 if option == "queries alone" else 2]
    qkv = torch.randn(5, (5 + 2 * pool.shape[1]) * 20)
    value_norm = None
    if option == "value norm":
        value_norm = Norm(torch.randn(20), 0.3)
        qkv[0, -1] = 1e6  # which fits any cache once it is normed
    over_heads = option == "norm over heads"
    qk_norms = tuple(Norm(torch.randn(20 * heads if over_heads else 20), 0.1) for heads in (5, 2))
    query_scale = QueryScale(0.5, 3, 1) if option == "query scale" else None
    mean_squares = torch.rand(5, 2) + 1 if over_heads else None
    batch = batch_of([(5, 9), (0, 1)], tables, 4)
    return qkv, pool, batch, torch.randn(5, 12), qk_norms, value_norm, query_scale, mean_squares


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("option", WRITE_OPTIONS)
def test_each_option_of_writing_state_matches(kernels, option, dtype):
    ours, theirs = write_with(option, dtype), write_with(option, dtype)
    close(kernels.write_kv(*ours), reference.write_kv(*theirs))
    assert_same_state(ours[1], theirs[1])
    assert ours[1].float().isfinite().all()


def test_mean_squares_match(kernels):
    qkv = torch.randn(3, 130) * torch.arange(130)
    close(kernels.qk_mean_squares(qkv, 70, 30, 0.25), reference.qk_mean_squares(qkv, 70, 30, 0.25))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, (0, 0x7C00)), (torch.bfloat16, (0x80, 0x7F80))], ids=str)
def test_sixteen_bit_state_rounds_as_torch_does(kernels, dtype, bits):
    exact = torch.arange(*bits, dtype=torch.int16).view(dtype).float()
    halfway = exact[1:] / 2 + exact[:-1] / 2
    values = torch.cat([exact, -halfway, halfway * 1.0001])
    pool = torch.zeros(1, 1, 2, 1, len(values), dtype=dtype)
    kernels.write_kv(values.repeat(1, 3), pool, batch_of([(0, 1)], [[0]], 1), None, None)
    assert torch.equal(pool[0, 0, 1, 0], values.to(dtype))


def test_fp8_state_rounds_as_torch_does(kernels):
    exact = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    halfway = exact[1:] / 2 + exact[:-1] / 2
    sizes = torch.cat([exact, halfway, halfway.nextafter(exact[1:]), halfway.nextafter(exact[:-1])])
    values = torch.cat([sizes, -sizes])
    pool = torch.zeros(1, 1, 2, 1, len(values), dtype=torch.float8_e4m3fn)
    kernels.write_kv(values.repeat(1, 3), pool, batch_of([(0, 1)], [[0]], 1), None, None)
    assert torch.equal(pool.view(torch.uint8).view(2, -1), values.to(pool.dtype).view(torch.uint8).expand(2, -1))


def test_attention_reads_every_fp8_number_exactly(kernels):
    pool = torch.zeros(1, 1, 2, 1, 256 + 11, dtype=torch.float8_e4m3fn)
    pool.view(torch.uint8)[0, 0, 1, 0] = torch.arange(256 + 11) % 256
    out = kernels.attention(torch.zeros(1, 256 + 11), pool, batch_of([(0, 1)], [[0]], 1), 1.0, None)
    torch.testing.assert_close(out, pool[0, 0, 1].float(), rtol=0, atol=0, equal_nan=True)


attention_cases = (
    st.lists(st.tuples(st.integers(0, 400), st.sampled_from([1, 1, 2, 37, 210])), min_size=1, max_size=3),
    st.integers(1, 9),
    st.integers(1, 2),
    st.sampled_from([2, 12, 16, 40, 64, 80, 128, 257]),
    st.sampled_from([1, 5, 16, 200]),
    pool_types,
    st.sampled_from([None, None, 1, 8, 150]),
    st.sets(st.sampled_from(["sinks", "softcap", "gate", "chunked"])),
)


@given(st.tuples(*attention_cases))
def test_attention_matches_and_ignores_the_chunk_and_batch(kernels, case):
    check_attention(kernels, *case)


@pytest.mark.parametrize("variant", variants("avx512bf16", "amx"), indirect=True)
@given(case=st.tuples(*attention_cases))
def test_so_does_attention_that_rounds_to_bfloat16(variant, case):
    kernels = CpuKernels(variant, 3, torch.bfloat16)
    assert kernels.rounds_attention
    check_attention(kernels, *case)


@pytest.mark.parametrize("window", [None, 1100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_long_context_that_threads_share_gives_the_bits_of_a_long_chunk(variant, window, dtype):
    """The chunk's first and last tokens are also decoded alone, and then each head's keys are split among threads."""
    kernels = CpuKernels(variant, 3, torch.bfloat16)
    check_attention(kernels, [(1520, 37), (1030, 1)], 3, 2, 40, 16, dtype, window, {"sinks", "gate"})


@pytest.mark.parametrize(("dim", "window"), [(40, 150), (40, 1540), (512, None)])
def test_chunks_and_wide_heads_match_in_prefill_and_decode(variant, dim, window):
    """The prefill crosses the end of a chunk of 1,540, and the decodes are the last and first of a chunk of 150."""
    kernels = CpuKernels(variant, 3, torch.bfloat16)
    check_attention(kernels, [(1520, 37), (299, 1), (300, 1)], 3, 1, dim, 16, torch.bfloat16, window, {"chunked"})


def check_attention(kernels, runs, group, kv_heads, dim, page_size, dtype, window, extras):
    torch.manual_seed(dim)
    spans = [(past, past + new) for past, new in runs]
    pool, tables = dirty_pool([stop for _, stop in spans], kv_heads, dim, page_size, dtype)
    batch = batch_of(spans, tables, page_size)
    q = 2 * torch.randn(len(batch.input_ids), group * kv_heads * dim)
    sinks = 4 * torch.randn(group * kv_heads) if "sinks" in extras else None
    gate = torch.randn_like(q) if "gate" in extras else None

    def attend(each, batch, rows=slice(None)):
        softcap, own_gate = 3.0 if "softcap" in extras else None, None if gate is None else gate[rows]
        return each.attention(q[rows], pool, batch, dim**-0.5, window, sinks, softcap, own_gate, "chunked" in extras)

    out = attend(kernels, batch)
    if window:
        batch = only_windows(pool, spans, tables, window, "chunked" in extras)
        assert torch.equal(attend(kernels, batch), out)
    # The reference does not round the weights of values, each of which may then be off by one part in 256.
    rounded = kernels.rounds_attention and dtype is not torch.float32
    close(out, attend(reference_of(kernels), batch), 1e-2 if rounded else 1e-4)
    start, stop = spans[0]
    for first, last in {(start, start + 1), (stop - 1, stop), ((start + stop) // 2, stop)}:
        rows, alone = slice(first - start, last - start), batch_of([(first, last)], tables[:1], page_size)
        assert torch.equal(attend(kernels, alone, rows), out[rows])


@given(
    st.sampled_from([1, 7, 259, 5000]),
    st.sampled_from([0, 0.01, 0.7, 1, 1e30]),
    st.sampled_from([0, 2, 50, 10**9]),
    st.sampled_from([1, 0.9, 0.33, 1e-9]),
    st.sampled_from([0, 0.1, 1]),
)
def test_sampling_matches(kernels, vocab, temperature, top_k, top_p, min_p):
    torch.manual_seed(vocab)
    logits = 3 * torch.randn(12, vocab)
    logits[:, 1::3] = -torch.inf
    params = torch.tensor([[temperature, top_k, top_p, min_p, 0]] * 12, dtype=torch.float64)
    params[:, 4] = torch.rand(12)
    if temperature > 100:  # the weights tie in float32, so only the masked tokens can be told apart
        assert (kernels.sample(logits, params) % 3 != 1).all()
    else:
        assert kernels.sample(logits, params).tolist() == reference.sample(logits, params).tolist()


@pytest.mark.parametrize("vocab", [5, 32, 259, 1000])
def test_a_mask_bars_exactly_the_tokens_whose_bits_are_zero(kernels, vocab):
    torch.manual_seed(vocab)
    logits, allowed = 3 * torch.randn(8, vocab), torch.rand(8, vocab) < 0.3
    allowed[0], allowed[0, -1] = False, True
    bits = np.packbits(np.pad(allowed.numpy(), ((0, 0), (0, -vocab % 32)), constant_values=True), 1, "little")
    params = torch.tensor([[row % 2, 3 * (row > 4), 1, 0, row / 8] for row in range(8)], dtype=torch.float64)
    expected = reference.sample(logits.masked_fill(~allowed, -torch.inf), params).tolist()
    for each in (kernels, reference):
        assert each.sample(logits, params, torch.from_numpy(bits).view(torch.int32)).tolist() == expected


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(kernels, bad):
    logits, params = torch.zeros(3, 100), torch.tensor([[0, 0, 1, 0, 0.5], [1, 0, 1, 0, 0.5]] * 2, dtype=torch.float64)
    logits[:2, 57], logits[2] = bad, -torch.inf
    assert kernels.sample(logits, params[:3]).tolist() == reference.sample(logits, params[:3]).tolist() == [-1] * 3


def test_the_number_of_threads_changes_no_bit(variant, kernels):
    torch.manual_seed(0)
    x, weight, single = torch.randn(300, 700), torch.randn(900, 700), CpuKernels(variant, threads=1)
    packed = kernels.pack(weight, torch.bfloat16)
    for rows in (1, 16, 300):
        assert torch.equal(single.linear(x[:rows], packed), kernels.linear(x[:rows], packed))


@pytest.mark.parametrize("variant", variants(*ISA_VARIANTS), indirect=True)
@pytest.mark.parametrize("pool_type", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_start_up_check_passes(variant, pool_type):
    assert first_disagreement(CpuKernels(variant, 3, torch.bfloat16), torch.bfloat16, pool_type) is None
