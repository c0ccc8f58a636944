"""The dense Triton kernels against their reference kernels."""

import itertools
from dataclasses import replace

import pytest
import torch

from pdserve.kernels.cuda.attention import paged
from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.weights import Activation, Norm
from tests.pdserve.kernels.test_dense import (
    WRITE_OPTIONS,
    batch_of,
    dirty_pool,
    ints,
    only_windows,
    reference,
    write_with,
)
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.needs import cases
from tests.support.to_device import copy_to_device

F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
TOLERANCE = {F32: 2e-5, F16: 2e-3, BF16: 1e-2}


def kernels_for(dtype):
    torch.manual_seed(0)
    return TritonKernels(GpuTarget.from_device(torch.device(DEVICE)), dtype)


def assert_near(ours, theirs, dtype, slack=1):
    """Row by row, so that one wrong token shows."""
    errors = (ours.cpu().float() - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-6)
    assert ours.shape == theirs.shape
    assert errors.max() < slack * TOLERANCE[dtype], f"row {errors.nan_to_num(torch.inf).argmax()}"


@pytest.mark.parametrize("dtype", cases(F32, BF16, rest=[F16]), ids=str)
def test_products_match_with_every_epilogue(dtype):
    kernels = kernels_for(dtype)
    for activation, rows in itertools.product(Activation, (1, 3)):
        extras = bool(activation % 2) == (rows == 1)
        packed = reference.pack(torch.randn(270, 75) / 8, dtype, torch.randn(270) if extras else None, activation)
        packed = replace(packed, scale=torch.randn(270) if extras else None, limit=1.5, alpha=1.7)
        x, residual = (
            torch.randn(rows, 75).to(dtype),
            torch.randn(rows, packed.out_features) if activation < 2 else None,
        )
        out = kernels.linear(*copy_to_device((x, packed, residual)))
        assert out.dtype is (dtype if residual is None else F32)
        assert_near(out, reference.linear(x.float(), packed, residual), dtype)


@pytest.mark.parametrize("shape", [(70, 300), *[(4096, 14336), (50257, 768), (5760, 2880)] * ON_GPU], ids=str)
def test_logits_and_the_residual_stream_are_not_rounded(shape):
    """Tensor cores cut their long sums, by far less than bfloat16 would."""
    kernels, packed = kernels_for(BF16), reference.pack(torch.randn(shape), BF16)
    for rows in (1, 5):
        x, residual = torch.randn(rows, shape[1]).bfloat16(), torch.randn(rows, shape[0])
        assert_near(
            kernels.linear(*copy_to_device((x, replace(packed, float32_output=True)))),
            reference.linear(x.float(), packed),
            F32,
            5,
        )
        assert_near(
            kernels.linear(*copy_to_device((x, packed, residual))),
            reference.linear(x.float(), packed, residual),
            F32,
            5,
        )


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_lookups_norms_and_angles_match(dtype):
    kernels, width = kernels_for(dtype), 1100
    x, residual, table = torch.randn(5, width) + 1, torch.randn(5, width), reference.pack(torch.randn(9, width), dtype)
    for arguments in ((ints([4, 5, 13, 14, -1]), table, residual, 5, 1.5), (ints([8, 0]), table)):
        assert_near(kernels.embed(*copy_to_device(arguments)), reference.embed(*arguments), F32)
    assert torch.equal(kernels.select_rows(*copy_to_device((x, ints([4, 0])))).cpu(), x[[4, 0]])
    for norm, onto in ((Norm(x[0], 1e-5), None), (Norm(x[0], 0.1, x[1], center=True), residual)):
        assert_near(
            kernels.norm(*copy_to_device((x, norm, onto))),
            reference.norm(x, norm, onto),
            dtype if onto is None else F32,
        )
    scaled = (x, Norm(x[0], 1e-5), residual, 0.3)
    assert_near(kernels.norm(*copy_to_device(scaled)), reference.norm(*scaled), F32)
    assert_near(kernels.multiply(*copy_to_device((x, residual))), x * residual, dtype)
    widths = (x * torch.arange(width), 700, 200, 0.25)
    assert_near(kernels.qk_mean_squares(*copy_to_device(widths)), reference.qk_mean_squares(*widths), F32)
    arguments = ints([0, 7, 131071]), torch.rand(20), 1.5
    assert_near(kernels.rope_cos_sin(*copy_to_device(arguments)), reference.rope_cos_sin(*arguments), F32)


@pytest.mark.parametrize(
    ("pool_type", "dim", "pairs", "normed"),
    [(F32, 20, 6, True), (BF16, 24, 12, True), (F16, 128, 64, False), (FP8, 64, 0, True)],
    ids=str,
)
def test_queries_and_stored_state_match_and_padding_writes_nothing(pool_type, dim, pairs, normed):
    kernels, spans = kernels_for(F32), [(5, 9), (0, 1)]
    pool, tables = dirty_pool([9, 1], 3, dim, 4, F32)
    pool, batch, qkv = pool.nan_to_num().to(pool_type), batch_of(spans, tables, 4), torch.randn(6, 12 * dim)
    qkv[0, -1] = qkv[1, 6 * dim] = 1e6  # a value and a key that a narrow pool cannot hold
    rotation = torch.randn(6, 2 * pairs) if pairs else None
    norms = (Norm(torch.randn(dim), 1e-5), Norm(torch.randn(dim), 0.5)) if normed else None
    ours, with_padding = copy_to_device(pool), batch._replace(slot_mapping=ints([*batch.slot_mapping, -1]))
    q = kernels.write_kv(copy_to_device(qkv), ours, *copy_to_device((with_padding, rotation, norms)))
    expected = reference.write_kv(qkv[:5], pool, batch, None if rotation is None else rotation[:5], norms)
    assert_near(q[:5], expected, F16 if pool_type is FP8 else pool_type)
    rtol = {F32: 1e-5, BF16: 8e-3}.get(pool_type, 1e-3)
    torch.testing.assert_close(ours.cpu().float(), pool.float(), atol=1e-5, rtol=rtol, equal_nan=True)


@pytest.mark.parametrize("pool_type", cases(F16, rest=[F32, FP8]), ids=str)
@pytest.mark.parametrize("option", WRITE_OPTIONS)
def test_each_option_of_writing_state_matches(option, pool_type):
    ours, theirs = copy_to_device(write_with(option, pool_type)), write_with(option, pool_type)
    assert_near(kernels_for(F32).write_kv(*ours), reference.write_kv(*theirs), F32 if pool_type is F32 else F16)
    torch.testing.assert_close(ours[1].cpu().float(), theirs[1].float(), atol=1e-5, rtol=1e-3)


def case(pool, kv_heads, group, dim, page, window=None, extras=False, spans=((130, 200), (40, 41), (0, 2), (0, 1))):
    return pool, kv_heads, group, dim, page, window, extras, spans


LONG = ((1000, 2100), (3000, 3001), (0, 700), (63, 64), (64, 65))
ATTENTION = cases(
    case(F32, 1, 2, 16, 4, window=70, extras=True),
    case(BF16, 1, 4, 128, 64),
    case(FP8, 1, 7, 64, 16, window=9, spans=((200, 201), (8, 9))),
    rest=[
        case(F32, 2, 3, 20, 7),
        case(F16, 1, 4, 128, 64),
        case(F16, 1, 1, 80, 1, window=1),
        case(BF16, 1, 8, 512, 16, spans=((20, 37), (40, 41))),
        case(F16, 1, 130, 16, 128, spans=((56, 73),)),
    ],
) + ON_GPU * [
    case(BF16, 8, 4, 128, 64, spans=LONG),
    case(BF16, 8, 8, 64, 64, window=128, extras=True, spans=LONG),
    case(F16, 8, 4, 128, 64, spans=LONG),
    case(F16, 4, 7, 128, 16, spans=LONG),
    case(F16, 8, 8, 64, 64, window=128, extras=True, spans=LONG),
    case(F16, 2, 2, 256, 64, window=1024, spans=LONG),
    case(FP8, 8, 4, 128, 64, spans=LONG),
    case(BF16, 2, 8, 512, 64, spans=LONG),
    case(F16, 2, 4, 128, 256, spans=[(at, at + 1) for at in range(0, 1500, 7)]),
]


DRAFTS = ((190, 206), (40, 41), (0, 2), (62, 67))
SHORT_QUERIES = cases(
    case(F32, 1, 3, 16, 4, window=70, extras=True, spans=DRAFTS),
    rest=[
        case(BF16, 2, 8, 128, 64, spans=DRAFTS),
        case(FP8, 1, 7, 64, 16, window=9, spans=DRAFTS),
        case(F16, 1, 130, 16, 128, spans=((70, 73),)),
    ],
) + ON_GPU * [
    case(BF16, 8, 4, 128, 64, spans=((9000, 9016), *DRAFTS)),
    case(F16, 8, 8, 64, 64, window=128, extras=True, spans=((9000, 9016), *DRAFTS)),
    case(BF16, 2, 8, 256, 64, spans=[(at, at + 1 + at % 16) for at in range(0, 1500, 7)]),
]


@pytest.mark.parametrize("shapes", SHORT_QUERIES, ids=lambda shapes: " ".join(map(str, shapes[:7])))
def test_short_queries_are_split_over_their_keys_and_match(shapes, monkeypatch):
    monkeypatch.delattr(paged, "_prefill")
    test_attention_matches_and_reads_nothing_that_it_should_not(shapes)


@pytest.mark.parametrize("shapes", ATTENTION, ids=lambda shapes: " ".join(map(str, shapes[:7])))
def test_attention_matches_and_reads_nothing_that_it_should_not(shapes):
    pool_type, kv_heads, group, dim, page, window, extras, spans = shapes
    kernels, kind = kernels_for(F32), F16 if pool_type is FP8 else pool_type
    pool, tables = dirty_pool([stop for _, stop in spans], kv_heads, dim, page, F32)
    batch = only_windows(pool, spans, tables, window) if window else batch_of(spans, tables, page)
    q = torch.randn(len(batch.input_ids), kv_heads * group * dim).to(kind).float()
    arguments = (q, pool.to(pool_type), batch, dim**-0.5, window)
    arguments += (torch.randn(kv_heads * group), 2.0, torch.randn_like(q)) * extras
    kernels.plan(batch, int(batch.seq_lens.max()), graph=False)
    assert_near(kernels.attention(*copy_to_device(arguments)), reference.attention(*arguments), kind)


@pytest.mark.parametrize("sizes", cases((150, 7, 70), (150, 7, 5), rest=[(128, 64, 70), (5, 4, 70), (5, 4, 7)]))
def test_chunked_attention_matches_and_reads_nothing_before_the_chunk(sizes):
    chunk, page, beyond = sizes
    kernels, spans = kernels_for(F32), [(2 * chunk - 9, 2 * chunk + beyond), (chunk - 1, chunk), (chunk, chunk + 1)]
    pool, tables = dirty_pool([stop for _, stop in spans], 1, 16, page, F16)
    batch = only_windows(pool, spans, tables, chunk, chunked=True)
    q = torch.randn(len(batch.input_ids), 4 * 16).half().float()
    arguments = (q, pool, batch, 0.25, chunk, None, None, None, True)
    kernels.plan(batch, int(batch.seq_lens.max()), graph=False)
    assert_near(kernels.attention(*copy_to_device(arguments)), reference.attention(*arguments), F16)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_padding_sequence_attends_to_nothing(chunked):
    pool = torch.full((1, 1, 2, 4, 16), torch.nan)
    batch = batch_of([(0, 1), (0, 1)], [[0], [0]], 4)._replace(seq_lens=ints([0, 0]))
    arguments = torch.ones(2, 32), pool, batch, 1.0, 3, torch.ones(2), None, None, chunked
    assert not kernels_for(F32).attention(*copy_to_device(arguments)).any()


@pytest.mark.parametrize("vocab", [*cases(259, rest=[1, 20000]), *[128256] * ON_GPU])
def test_sampling_matches(vocab):
    kernels, settings = kernels_for(F32), itertools.product([0.01, 0.8], [0, 5, 10**9], [1, 0.8, 1e-9], [0, 0.1, 1])
    rows = [(0, 0, 1, 0), (1e-300, 0, 1, 0), *list(settings)[:: 1 if ON_GPU else 4]]
    params = torch.cat([torch.tensor(rows, dtype=torch.float64), torch.rand(len(rows), 1)], dim=1)
    logits = (12 * torch.randn(len(rows), vocab)).round() / 4  # with ties
    logits[:, 1::3] = -torch.inf
    assert kernels.sample(copy_to_device(logits), params).tolist() == reference.sample(logits, params).tolist()
    masks = torch.randint(-(2**31), 2**31, (len(rows), -(-vocab // 32)), dtype=torch.int32)
    assert (
        kernels.sample(copy_to_device(logits), params, copy_to_device(masks)).tolist()
        == reference.sample(logits, params, masks).tolist()
    )


def test_logits_that_are_not_finite_give_no_token():
    logits, params = torch.zeros(3, 259), torch.tensor([[0, 0, 1, 0, 0.5], [1, 0, 1, 0, 0.5]] * 2, dtype=torch.float64)
    logits[0, 57], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    assert kernels_for(F32).sample(copy_to_device(logits), params[:3]).tolist() == [-1] * 3
