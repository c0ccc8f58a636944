"""The latent kernels against their references, and against themselves in other batches."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.weights import Norm
from tests.pdserve.kernels.test_dense import (
    assert_same_state,
    batch_of,
    chained,
    close,
    dirty_pool,
    pool_types,
    reference,
    reference_of,
    weight_types,
)

runs = st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 37, 110])), min_size=1, max_size=3)
page_sizes = st.sampled_from([1, 5, 16, 200])


def prepare(runs, dim, page_size, dtype):
    torch.manual_seed(dim)
    spans = [(past, past + new) for past, new in runs]
    pool, tables = dirty_pool([stop for _, stop in spans], 1, dim, page_size, dtype)
    return pool[:, :, :1].contiguous(), tables, batch_of(spans, tables, page_size)


def pieces(runs, tables, page_size):
    """Some rows of the first sequence, each with a batch that holds only them."""
    for past, new in runs[:1]:
        for first, last in {(0, 1), (new - 1, new), (new // 2, new)}:
            yield slice(first, last), batch_of([(past + first, past + last)], tables[:1], page_size)


@settings(max_examples=20)
@given(st.integers(2, 70), st.integers(1, 20), page_sizes, pool_types, st.booleans(), st.booleans())
def test_writing_matches_and_touches_only_its_slots(kernels, rest, pairs, page_size, dtype, interleaved, index):
    dim = rest + 2 * pairs
    pool, _, batch = prepare([(13, 37), (8, 1)], dim, page_size, dtype)
    norm = Norm(torch.randn(dim), 1e-5, torch.randn(dim), center=True) if index else Norm(torch.randn(rest), 1e-5)
    x, expected = 1 + torch.randn(38, dim), pool.clone()
    rope = RopeSlice(torch.randn(38, 2 * pairs), 0 if index else rest, interleaved)
    kernels.mla.write(x, pool, batch, norm, rope)
    reference.mla.write(x, expected, batch, norm, rope)
    assert_same_state(pool, expected)


@settings(max_examples=20)
@given(
    runs, st.integers(1, 70), st.integers(4, 40), st.sampled_from([1, 8, 100]), page_sizes, pool_types, st.booleans()
)
@example([(6500, 2), (3071, 2)], 33, 20, 2048, 16, torch.float16, True)
@example([], 3, 8, 8, 16, torch.float16, True)
def test_selections_match_and_ignore_the_chunk_and_batch(
    kernels, runs, heads, dim, top_k, page_size, dtype, interleaved
):
    """Whole numbers keep the scores exact in any order, and make many of them tie."""
    pool, tables, batch = prepare(runs, dim, page_size, dtype)
    q, weights, rotation = (torch.randn(len(batch.input_ids), width).round() for width in (heads * dim, heads, 4))
    pool, rope = pool.float().round().to(dtype), RopeSlice(rotation, 0, interleaved)
    out = kernels.mla.select_tokens(q, weights, pool, batch, rope, top_k)
    assert torch.equal(out, reference.mla.select_tokens(q, weights, pool, batch, rope, top_k))
    for rows, alone in pieces(runs, tables, page_size):
        part = rope._replace(cos_sin=rotation[rows])
        assert torch.equal(kernels.mla.select_tokens(q[rows], weights[rows], pool, alone, part, top_k), out[rows])


@settings(max_examples=25)
@given(
    runs,
    st.sampled_from([1, 3, 8, 16, 35]),
    st.sampled_from([(3, 1, 2, 5), (20, 10, 8, 14), (64, 32, 16, 32), (77, 9, 6, 40)]),
    st.sampled_from([None, None, 1, 8, 150]),
    page_sizes,
    pool_types,
    weight_types,
    st.booleans(),
)
@example([(190, 5), (0, 3)], 128, (512, 16, 64, 16), 193, 16, torch.float16, torch.bfloat16, True)
@example([], 3, (20, 10, 8, 14), 8, 16, torch.float16, torch.float32, True)
def test_attention_matches_and_ignores_the_chunk_and_batch(
    kernels, runs, heads, dims, top_k, page_size, pool_type, dtype, interleaved
):
    rank, nope_dim, rope_dim, value = dims
    pool, tables, batch = prepare(runs, rank + rope_dim, page_size, pool_type)
    weights = [torch.randn(heads, width, depth) / depth**0.5 for width, depth in ((rank, nope_dim), (value, rank))]
    ours, theirs = (
        [each.moe.stack_weights((each.pack(head, dtype) for head in weight), heads) for weight in weights]
        for each in (kernels, reference)
    )
    q, rotation = (torch.randn(len(batch.input_ids), width) for width in (heads * (nope_dim + rope_dim), rope_dim))
    rope, scale, selection = RopeSlice(rotation, nope_dim, interleaved), 2 * (rank + rope_dim) ** -0.5, None
    if top_k:
        selection = torch.full((len(q), top_k), -1.0)
        for row, position in zip(selection, batch.positions.tolist(), strict=True):
            row[: position + 1] = torch.randperm(position + 1)[:top_k].sort().values
    out = kernels.mla.attention(q, pool, batch, rope, *ours, scale, selection)
    expected = reference_of(kernels).mla.attention(q, pool, batch, rope, *theirs, scale, selection)
    close(out, expected, chained(kernels, dtype))
    for rows, alone in pieces(runs, tables, page_size):
        part, chosen = rope._replace(cos_sin=rotation[rows]), selection[rows] if top_k else None
        assert torch.equal(kernels.mla.attention(q[rows], pool, alone, part, *ours, scale, chosen), out[rows])


def test_tokens_that_were_not_selected_are_not_read(kernels):
    pool, _, batch = prepare([(299, 1)], 12, 300, torch.float16)
    stacks = [kernels.moe.stack_weights([kernels.pack(torch.randn(8, 8), torch.float32)], 1)] * 2
    arguments = (torch.randn(1, 12), pool, batch, RopeSlice(torch.randn(1, 4), 8, False), *stacks, 0.3)
    selection = torch.arange(1.0, 300, 2)[None]
    before = kernels.mla.attention(*arguments, selection)
    pool[:, :, :, ::2] = torch.nan
    assert torch.equal(kernels.mla.attention(*arguments, selection), before)
