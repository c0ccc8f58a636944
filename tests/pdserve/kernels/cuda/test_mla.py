"""The latent Triton kernels against their references."""

from dataclasses import replace

import pytest
import torch

from pdserve.kernels.cuda.mla import indexer
from pdserve.kernels.cuda.mla.ops import TritonMLA
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.overflow import keys_or_poison
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from tests.pdserve.kernels.test_dense import batch_of, close, dirty_pool, ints, reference
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.to_device import to_device

TARGET = GpuTarget.from_device(torch.device(DEVICE))
ROOMY = TARGET if ON_GPU else replace(TARGET, num_sms=16, shared_bytes=227 << 10)  # splits, and has large tiles
FP8 = torch.float8_e4m3fn
ODD, REAL = (20, 10, 8, 14), (512, 128, 64, 128)  # latent, nope_dim, rope_dim, value
MIXED, DECODE = [(0, 7), (150, 1), (125, 6)], [(0, 1), (290, 1), (40, 1)]  # each sequence's past and new tokens


def run(kernel, *arguments):
    return kernel(*map(to_device, arguments)).cpu()


def prepare(runs, dim, page_size, dtype):
    torch.manual_seed(dim)
    spans = [(past, past + new) for past, new in runs]
    pool, tables = dirty_pool([stop for _, stop in spans], 1, dim, page_size, torch.float32)
    return pool[:, :, :1].contiguous().to(dtype), batch_of(spans, tables, page_size)


def rotation(rows, rope_dim):
    angles = 7 * torch.rand(rows, rope_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def with_padding(batch):
    """As for a graph: one more sequence, which is empty, and pages that nobody may look at."""
    more = {
        "input_ids": [0],
        "positions": [0],
        "slot_mapping": [-1],
        "query_start_loc": [len(batch.input_ids) + 1],
        "seq_lens": [0],
    }
    more |= {"page_table_starts": [len(batch.page_table)], "page_table": [2**30] * 50}
    return batch._replace(**{name: torch.cat([getattr(batch, name), ints(tail)]) for name, tail in more.items()})


def attention_inputs(runs, heads, dims, top_k, page_size, pool_type, dtype):
    rank, nope_dim, rope_dim, value = dims
    pool, batch = prepare(runs, rank + rope_dim, page_size, pool_type)
    stacks = [
        PackedWeight((torch.randn(heads, width, depth) / depth**0.5).to(dtype), None, depth, width, Activation.NONE)
        for width, depth in ((rank, nope_dim), (value, rank))
    ]
    q, selection = torch.randn(len(batch.input_ids), heads * (nope_dim + rope_dim)).to(dtype), None
    if top_k:
        selection = torch.full((len(q), top_k), -1.0)
        for row, position in zip(selection, batch.positions.tolist(), strict=True):
            row[: position + 1] = torch.randperm(position + 1)[:top_k].sort().values
    rope = RopeSlice(rotation(len(q), rope_dim), nope_dim, interleaved=page_size > 1)
    return q, pool, batch, rope, *stacks, 2 * (nope_dim + rope_dim) ** -0.5, selection


def check_attention(target, runs, heads, dims, top_k, page_size, pool_type, dtype):
    q, pool, *rest = attention_inputs(runs, heads, dims, top_k, page_size, pool_type, dtype)
    out = run(TritonMLA(target, dtype).attention, q, pool, *rest)
    tolerance = 3e-2 if dtype is torch.bfloat16 else 2e-5 if pool_type is torch.float32 else 8e-3
    assert out.dtype is dtype
    close(out.float(), reference.mla.attention(q.float(), pool.float(), *rest), tolerance)


def index_inputs(runs, heads, dim, top_k, page_size, pool_type, dtype=torch.float32):
    """Whole numbers keep the scores exact in any order, and make many of them tie."""
    pool, batch = prepare(runs, dim, page_size, torch.float32)
    q, weights, turns = (
        torch.randn(len(batch.input_ids), width).round() for width in (heads * dim, heads, dim // 4 * 2)
    )
    return (
        q.to(dtype),
        weights,
        pool.round().to(pool_type),
        batch,
        RopeSlice(turns, 0, interleaved=page_size > 1),
        top_k,
    )


def check_selection(q, weights, pool, *rest, longest=None):
    latent = TritonMLA(TARGET, q.dtype)
    latent.max_seq_len = longest
    assert torch.equal(
        run(latent.select_tokens, q, weights, pool, *rest), reference.mla.select_tokens(q.float(), weights, pool, *rest)
    )


@pytest.mark.parametrize(
    ("rest", "rope_dim", "page_size", "pool_type", "dtype", "index"),
    [
        (20, 8, 5, torch.float32, torch.float32, False),
        (5, 6, 1, torch.float32, torch.float32, True),
        (512, 64, 64, torch.float16, torch.bfloat16, False),
        (512, 64, 64, torch.bfloat16, torch.bfloat16, False),
        (64, 64, 64, FP8, torch.bfloat16, True),
    ],
)
def test_writing_matches_and_touches_only_its_slots(rest, rope_dim, page_size, pool_type, dtype, index):
    dim = rest + rope_dim
    pool, batch = prepare([(61, 6), (8, 1)], dim, page_size, pool_type)
    norm = Norm(torch.randn(dim), 1e-5, torch.randn(dim), center=True) if index else Norm(torch.randn(rest), 1e-5)
    x, rope = (1 + torch.randn(8, dim)).to(dtype), RopeSlice(rotation(8, rope_dim), 0 if index else rest, not index)
    x[0, -1] = 1e6  # more than a narrow pool holds
    ours, expected = to_device(pool), pool.float()
    TritonMLA(TARGET, dtype).write(to_device(x), ours, *map(to_device, (with_padding(batch), norm, rope)))
    reference.mla.write(x[:7].float(), expected, batch, norm, rope._replace(cos_sin=rope.cos_sin[:7]))
    kind = torch.finfo(pool_type)
    limits = {"atol": max(1e-5, kind.tiny * kind.eps), "rtol": max(1e-5, kind.eps / 1.9), "equal_nan": True}
    expected = keys_or_poison(expected, ~(expected.abs() > kind.max).any(-1, keepdim=True))
    torch.testing.assert_close(ours.cpu().float(), expected, **limits)


@pytest.mark.parametrize("runs", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("top_k", [None, 8])
def test_attention_of_odd_sizes_matches(runs, top_k):
    check_attention(TARGET, runs, 3, ODD, top_k, 5, torch.float32, torch.float32)


@pytest.mark.parametrize(
    ("runs", "heads", "top_k", "page_size", "pool_type", "dtype"),
    [
        pytest.param([(123, 9)], 3, None, 1, torch.float16, torch.bfloat16, marks=pytest.mark.matrix),
        ([(123, 9), (290, 1)], 3, None, 16, torch.bfloat16, torch.bfloat16),
        ([(290, 1), (3, 1)], 18, 150, 200, FP8, torch.float16),
        pytest.param(MIXED, 70, None, 16, torch.float16, torch.float32, marks=pytest.mark.matrix),
        pytest.param([(1100, 1)], 2, None, 64, FP8, torch.bfloat16, marks=pytest.mark.matrix),
    ],
)
def test_attention_with_narrow_types_and_split_keys_matches(runs, heads, top_k, page_size, pool_type, dtype):
    check_attention(ROOMY, runs, heads, (40, 9, 6, 70), top_k, page_size, pool_type, dtype)


@pytest.mark.parametrize("top_k", [None, 8])
def test_a_padded_sequence_attends_to_nothing(top_k):
    q, pool, batch, rope, *rest, selection = attention_inputs([(20, 1)], 3, ODD, top_k, 5, *[torch.float32] * 2)
    expected = reference.mla.attention(q, pool, batch, rope, *rest, selection)
    rope, selection = rope._replace(cos_sin=rope.cos_sin.repeat(2, 1)), selection.repeat(2, 1) if top_k else None
    attention = TritonMLA(TARGET, torch.float32).attention
    out = run(attention, q.repeat(2, 1), pool, with_padding(batch), rope, *rest, selection)
    close(out, torch.cat([expected, torch.zeros_like(expected)]), 2e-5)


def test_tokens_that_were_not_selected_are_not_read():
    q, pool, batch, *rest, selection = attention_inputs([(40, 1)], 3, ODD, 8, 5, torch.float32, torch.float32)
    expected = reference.mla.attention(q, pool, batch, *rest, selection)
    others = torch.tensor(sorted(set(range(41)) - set(selection[0].int().tolist())))
    pool[batch.page_table[others // 5], 0, 0, others % 5] = torch.nan
    close(run(TritonMLA(TARGET, torch.float32).attention, q, pool, batch, *rest, selection), expected, 2e-5)


@pytest.mark.parametrize(
    ("runs", "heads", "dim", "top_k", "page_size", "pool_type"),
    [
        ([(6, 4), (40, 1), (0, 2)], 36, 12, 8, 5, torch.float32),
        pytest.param([(600, 1), (3, 1), (280, 1)], 1, 4, 50, 1, torch.float16, marks=pytest.mark.matrix),
        ([(130, 2)], 3, 20, 1, 200, FP8),
    ],
)
def test_selections_match_and_of_equal_scores_the_first_wins(runs, heads, dim, top_k, page_size, pool_type):
    check_selection(*index_inputs(runs, heads, dim, top_k, page_size, pool_type))


def test_scores_that_differ_in_their_last_bits_are_told_apart():
    q, weights, pool, batch, rope, top_k = index_inputs([(59, 1), (59, 1)], 1, 4, 8, 5, torch.float32)
    q[:], weights[:], pool[..., 3] = torch.tensor([0, 0, 0, 1]), torch.tensor([[1], [-1]]), 1
    pool[..., 3] += torch.randint(40, pool.shape[:4]) * 2.0**-23
    check_selection(q, weights, pool, batch, rope, top_k)


def test_a_step_with_more_scores_than_are_held_is_selected_in_slabs(monkeypatch):
    monkeypatch.setattr(indexer, "MAX_SCORES", 128)
    check_selection(*index_inputs([(30, 3), (50, 2)], 36, 12, 8, 5, torch.float32), longest=52)


def test_a_padded_sequence_selects_nothing():
    q, weights, pool, batch, rope, top_k = index_inputs([(20, 1)], 36, 12, 8, 5, torch.float32)
    expected, rope = (
        reference.mla.select_tokens(q, weights, pool, batch, rope, top_k),
        rope._replace(cos_sin=rope.cos_sin.repeat(2, 1)),
    )
    latent = TritonMLA(TARGET, torch.float32)
    latent.max_seq_len = 100_000
    out = run(latent.select_tokens, q.repeat(2, 1), weights.repeat(2, 1), pool, with_padding(batch), rope, top_k)
    assert out.tolist() == [*expected.tolist(), [-1] * top_k]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_selects_real_tokens():
    q, *rest = index_inputs([(20, 1)], 36, 12, 8, 5, torch.float32)
    check_selection(q * torch.nan, *rest)


def test_a_step_may_have_no_rows():
    latent, inputs = TritonMLA(TARGET, torch.float32), attention_inputs([], 3, ODD, 8, 5, *[torch.float32] * 2)
    latent.write(*map(to_device, (torch.empty(0, 28), *inputs[1:3], Norm(torch.ones(20), 1e-5), inputs[3])))
    assert run(latent.attention, *inputs).shape == (0, 3 * 14)
    assert run(latent.select_tokens, *index_inputs([], 3, 12, 8, 5, torch.float32)).shape == (0, 8)


if ON_GPU:
    LONG = {"prefill": [(2900, 130), (0, 70), (500, 1)], "decode": [(9000, 1), (0, 1), (2500, 1)]}

    @pytest.mark.parametrize("step", LONG)
    @pytest.mark.parametrize(
        ("heads", "top_k", "pool_type"),
        [
            (16, None, torch.bfloat16),
            (128, 2048, torch.bfloat16),
            (16, None, torch.float16),
            (128, None, torch.float16),
            (128, 2048, torch.float16),
            (16, 2048, FP8),
            (64, None, FP8),
        ],
    )
    def test_attention_of_real_sizes_matches(step, heads, top_k, pool_type):
        check_attention(TARGET, LONG[step], heads, REAL, top_k, 64, pool_type, torch.bfloat16)

    @pytest.mark.parametrize("pool_type", [torch.float16, FP8], ids=str)
    def test_selections_of_real_sizes_match(pool_type):
        for runs in ([(2000, 130), (9000, 3)], [(40_000, 1), (0, 1), (2500, 1)]):
            check_selection(*index_inputs(runs, 64, 128, 2048, 64, pool_type, torch.bfloat16), longest=163_840)

    def test_pages_beyond_two_billion_elements_are_found():
        q, pool, batch, *rest = map(
            to_device, attention_inputs(DECODE, 16, REAL, None, 64, torch.float16, torch.bfloat16)
        )
        attention, far = TritonMLA(TARGET, torch.bfloat16).attention, 2**31 // pool[0].numel() + 1
        large = pool.new_empty(far + len(pool), *pool.shape[1:])
        large[far:] = pool
        shifted = batch._replace(page_table=batch.page_table + far)
        assert torch.equal(attention(q, large, shifted, *rest), attention(q, pool, batch, *rest))
