"""Triton's recurrent kernels against their references."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch

from pdserve.kernels.cuda.ssm.ops import TritonSSM
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.reference.ssm import ReferenceSSM
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm
from tests.pdserve.kernels.test_ssm import assert_drafts_give_the_bits_of_decoding, batch_of, dirty_pages
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.needs import cases
from tests.support.to_device import copy_to_device

reference, target = ReferenceSSM(), GpuTarget.from_device(torch.device(DEVICE))
on_gpu = pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
both = pytest.mark.parametrize("kind", ["mamba", "gated_delta"])
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCE = {F32: 2e-5, F16: 3e-3, BF16: 2e-2}

# A sequence's new tokens, and after how many of them it wants a snapshot, if not 0.
MIXED = [(1, 1), (2, 1), (135, 67), (1, 0), (64, 64), (65, 0)]
SHORT = [(1, 1), (67, 2), (2, 0)]
DECODING = [(1, 0), (1, 1), (1, 0)]
LONG = [(1, 0), (8192, 8128), (1, 1), (300, 7)]


def ours(kind, dtype, *arguments, target=target):
    """The result, and the arguments as the kernel left them."""
    arguments = [copy_to_device(value) for value in arguments]
    return getattr(TritonSSM(target, dtype), kind)(*arguments).cpu(), arguments


def theirs(kind, *arguments):
    arguments = [value.to(F32, copy=True) if isinstance(value, torch.Tensor) else value for value in arguments]
    return getattr(reference, kind)(*arguments), arguments


def close(got, expected, dtype):
    """Errors count against the size of their own row, since sums cancel."""
    size = 4 * expected.square().mean(-1, keepdim=True).sqrt().nan_to_num(1) + 1e-6
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(got.cpu() / size, expected / size, atol=tolerance, rtol=tolerance, equal_nan=True)


def agree(kind, dtype, arguments, target=target):
    """Of a kernel whose last two arguments are pages and a batch. Pages that the reference leaves alone hold NaN."""
    (out, (*_, pages, _)), (expected, (*_, kept, _)) = (
        ours(kind, dtype, *arguments, target=target),
        theirs(kind, *arguments),
    )
    assert out.dtype is dtype
    close(out, expected, dtype)
    if kind == "causal_conv1d":
        torch.testing.assert_close(pages.cpu(), kept, atol=0, rtol=0, equal_nan=True)
    else:
        close(pages, kept, F32 if len(out) == len(arguments[-1].state_pages) else dtype)


@dataclass(frozen=True)
class Heads:
    count: int = 4
    groups: int = 2
    key: int = 20
    value: int = 12


def recurrence(kind, runs, dtype=F32, heads=Heads(), limits=(0.0, torch.inf)):
    torch.manual_seed(0)
    rows = sum(rows for rows, _ in runs)
    values, keys = torch.randn(rows, heads.count * heads.value), torch.randn(rows, 2 * heads.groups * heads.key)
    steps = 2 * torch.randn(rows, heads.count * (2 if kind == "gated_delta" else 1))
    decay = DecayParams(torch.logspace(-3, 1, heads.count), torch.randn(heads.count), limits)
    skip = [torch.randn(heads.count)] if kind == "mamba" else []
    pages = dirty_pages(runs, heads.count, 1, heads.key * heads.value)
    return [values.to(dtype), (keys * heads.key**-0.5).to(dtype), steps.to(dtype), decay, *skip, pages, batch_of(runs)]


def convolution(runs, dtype=F32, heads=3, sides=2, dim=25, taps=4, bias=True):
    torch.manual_seed(0)
    width = heads * sides * dim
    weights = ConvWeight(torch.randn(taps, width), torch.randn(width) if bias else None)
    x = torch.randn(sum(rows for rows, _ in runs), width).to(dtype)
    return [x, weights, dirty_pages(runs, heads, sides, (taps - 1) * dim), batch_of(runs)]


def inputs(kind, runs):
    return convolution(runs) if kind == "causal_conv1d" else recurrence(kind, runs)


@pytest.mark.parametrize("runs", cases(SHORT, DECODING, [], rest=[MIXED, [(1, 1)], [(3, 2)]]), ids=str)
@pytest.mark.parametrize("kind", ["causal_conv1d", "mamba", "gated_delta"])
def test_kernels_match_and_touch_only_their_pages(kind, runs):
    agree(kind, F32, inputs(kind, runs))


@pytest.mark.parametrize(("dtype", "given"), [(BF16, BF16), pytest.param(F16, F32, marks=pytest.mark.matrix)])
@pytest.mark.parametrize("kind", cases("mamba", rest=["gated_delta"]))
def test_scans_match_in_16_bits_with_limits_and_values_of_several_tiles(kind, dtype, given):
    agree(kind, dtype, recurrence(kind, [(70, 3), (1, 0)], given, Heads(3, 1, 11, 37), (0.3, 1.5)))


@pytest.mark.skipif(ON_GPU, reason="every float32 test has these tiles there")
@both
def test_scans_match_in_the_small_tiles_that_a_gpu_uses_for_float32(kind):
    agree(kind, F32, recurrence(kind, [(37, 18)], heads=Heads(1, 1, 20, 20)), replace(target, capability=80))


@both
def test_a_decay_to_nothing_loses_none_of_the_weak_ones_after_it(kind):
    values, _, steps, *_ = arguments = recurrence(kind, [(69, 5), (1, 0)])
    arguments[3] = DecayParams(torch.full((4,), 1e6), torch.zeros(4))
    steps[:, :4], steps[1::9, :4] = -16, 3
    if kind == "mamba":
        values *= torch.where(steps[:, :1] < 0, 1e7, 1)
        arguments[4].zero_()
    agree(kind, F32, arguments)


@pytest.mark.parametrize("power", cases(20, rest=[-30]))
def test_the_delta_net_takes_bfloat16_values_beyond_the_range_of_float16(power):
    values, *_, pages, _ = arguments = recurrence("gated_delta", [(70, 3)], BF16, Heads(3, 1, 11, 37))
    values *= 2.0**power
    pages *= 2.0**power
    (out, _), (expected, _) = ours("gated_delta", BF16, *arguments), theirs("gated_delta", *arguments)
    close(out.flatten() / 2.0**power, expected.flatten() / 2.0**power, BF16)


def test_the_delta_net_stays_accurate_where_keys_repeat_and_nothing_decays():
    _, keys, steps, *_ = arguments = recurrence("gated_delta", [(64, 0)], BF16, Heads(3, 1, 11, 37))
    keys[:] = keys[0] + keys / 8
    steps[:, :3], steps[:, 3:] = -20, 6
    (out, _), (expected, _) = ours("gated_delta", BF16, *arguments), theirs("gated_delta", *arguments)
    close(out.flatten(), expected.flatten(), BF16)


@pytest.mark.parametrize("kind", ["causal_conv1d", "mamba", "gated_delta"])
def test_padding_writes_no_page_and_gives_finite_rows(kind):
    *given, pages, batch = (copy_to_device(value) for value in inputs(kind, DECODING))
    batch.state_pages[::2] = -1
    pages = torch.cat([pages[1:2], pages])  # so that page -1 is in sight
    before = pages.clone()
    out = getattr(TritonSSM(target, F32), kind)(*given, pages[1:], batch)
    changed = (pages.view(torch.int32) != before.view(torch.int32)).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == [3, 4]
    assert out[::2].isfinite().all()


@pytest.mark.parametrize("kind", ["causal_conv1d", "mamba", "gated_delta"])
def test_padding_of_several_rows_or_none_writes_no_page_either(kind):
    *given, pages, batch = (copy_to_device(value) for value in inputs(kind, [(0, 0), (4, 0), (0, 0)]))
    batch.state_pages[:] = -1
    before = pages.clone()
    out = getattr(TritonSSM(target, F32), kind)(*given, pages[2:], batch)  # page -1 is the one with numbers
    assert torch.equal(pages.view(torch.int32), before.view(torch.int32))
    assert out.isfinite().all()


@pytest.mark.parametrize("kind", cases("causal_conv1d", "mamba", rest=["gated_delta"]))
def test_drafts_give_the_bits_of_decoding(kind):
    runs = [(4, 2), (1, 1), (2, 1), (2, 0)]
    *given, pages, _ = (copy_to_device(value) for value in inputs(kind, runs))
    num_by_row = 1 if kind == "causal_conv1d" else 3

    def run(rows, pages, batch):
        by_row = [tensor[rows] for tensor in given[:num_by_row]]
        return getattr(TritonSSM(target, F32), kind)(*by_row, *given[num_by_row:], pages, copy_to_device(batch))

    assert_drafts_give_the_bits_of_decoding(run, pages, runs, with_drafts=[0, 3])


@on_gpu
@pytest.mark.parametrize("kind", ["causal_conv1d", "mamba", "gated_delta"])
def test_pages_beyond_two_billion_elements_are_reached(kind):
    *given, pages, batch = inputs(kind, MIXED)
    expected, (*_, kept, _) = theirs(kind, *given, pages, batch)
    first = 2**31 // pages[0].numel() + 1
    pool = torch.empty(first + len(pages), *pages.shape[1:], device=DEVICE)
    pool[first:] = pages
    far = batch._replace(
        state_pages=batch.state_pages + first,
        snapshot_pages=batch.snapshot_pages + first * (batch.snapshot_pages >= 0).int(),
    )
    close(getattr(TritonSSM(target, F32), kind)(*map(copy_to_device, given), pool, copy_to_device(far)), expected, F32)
    close(pool[first:], kept, F32)


@pytest.mark.parametrize("runs", [[(2, 1), (33, 3), (1, 1)], DECODING], ids=str)
@pytest.mark.parametrize(("taps", "dtype", "given"), [(2, BF16, F32), (5, F16, F16)])
def test_convolutions_of_other_lengths_and_types_match(taps, dtype, given, runs):
    agree("causal_conv1d", dtype, convolution(runs, given, heads=2, sides=1, dim=7, taps=taps, bias=False))


@on_gpu
@pytest.mark.parametrize(("heads", "sides", "dim"), [(48, 1, 64), (16, 2, 128)])
def test_convolutions_of_real_sizes_match(heads, sides, dim):
    for runs in (LONG, DECODING * 20):
        agree("causal_conv1d", BF16, convolution(runs, BF16, heads, sides, dim))


@on_gpu
@pytest.mark.parametrize(
    ("kind", "heads"),
    [
        pytest.param("mamba", Heads(128, 1, 128, 64), id="granite"),
        pytest.param("mamba", Heads(128, 8, 128, 80), id="nemotron"),
        pytest.param("mamba", Heads(32, 2, 256, 128), id="falcon"),
        pytest.param("gated_delta", Heads(32, 16, 128, 128), id="qwen"),
    ],
)
def test_scans_of_real_sizes_match(kind, heads):
    for runs in (DECODING * 4, LONG if heads.count <= 32 else [(1, 0), (1500, 1472), *MIXED]):
        agree(kind, BF16, recurrence(kind, runs, BF16, heads))


@pytest.mark.parametrize(
    ("groups", "width", "before_gate", "dtype"),
    [
        (3, 14, False, F32),
        (2, 40, True, BF16),
        pytest.param(1, 8192, False, BF16, marks=on_gpu),
        pytest.param(32, 128, True, BF16, marks=on_gpu),
    ],
)
def test_gated_norms_match(groups, width, before_gate, dtype):
    torch.manual_seed(0)
    norm = GatedNorm(torch.randn(groups * width), 0.1, width, before_gate)
    for rows, each in itertools.product((0, 1, 50), (norm, None)):
        x, gate = (3 * torch.randn(2, rows, groups * width)).to(dtype)
        out, _ = ours("gated_norm", dtype, x, gate, each)
        assert out.dtype is dtype
        close(out, theirs("gated_norm", x, gate, each)[0], dtype)


@pytest.mark.parametrize("before_gate", [False, True])
def test_ranks_that_hold_halves_of_groups_give_the_whole_norm(before_gate):
    torch.manual_seed(0)
    x, gate = 3 * torch.randn(2, 70, 3 * 38)
    norm = GatedNorm(torch.randn(3 * 38), 0.1, 38, before_gate)
    ranks = [
        (own.contiguous(), gates.contiguous(), replace(norm, weight=weight))
        for own, gates, weight in zip(*(whole.split(19, -1) for whole in (x, gate, norm.weight)), strict=True)
    ]
    squares = sum(ours("sum_squares", F32, *rank, index // 2, 3)[0] for index, rank in enumerate(ranks))
    out = torch.cat([ours("gated_norm", F32, *rank, squares, index // 2)[0] for index, rank in enumerate(ranks)], 1)
    close(out, reference.gated_norm(x, gate, norm), F32)
