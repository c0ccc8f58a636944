"""The recurrent kernels against their references, and the references against a recurrence of one token at a time."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from pdserve.errors import StartupError
from pdserve.kernels.choice import choose_kernels
from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.cpu.ssm import CpuSSM
from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.reference.ssm import ReferenceSSM
from pdserve.kernels.ssm import SCAN_CHUNK, ConvWeight, DecayParams, GatedNorm
from tests.support.needs import cases

reference = ReferenceSSM()
few = settings(max_examples=25)
EDGES = [
    (1, 1),
    (1, 0),
    (2, 1),
    (SCAN_CHUNK - 1, 0),
    (SCAN_CHUNK, SCAN_CHUNK),
    (SCAN_CHUNK + 1, SCAN_CHUNK),
    (2 * SCAN_CHUNK + 7, SCAN_CHUNK + 1),
]

# A sequence's new tokens, and after how many of them it wants a snapshot, if not 0.
run = st.sampled_from([1, 1, 2, 3, 13, SCAN_CHUNK, 70]).flatmap(
    lambda rows: st.tuples(st.just(rows), st.integers(0, rows))
)
runs = st.lists(run, max_size=3)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True, check_dtype=False)


def batch_of(runs):
    """States are in the odd pages, backwards, and each snapshot goes to the page before."""
    states = range(2 * len(runs) - 1, 0, -2)
    columns = {
        "query_start_loc": itertools.accumulate((rows for rows, _ in runs), initial=0),
        "state_pages": states,
        "snapshot_pages": (page - 1 if taken else -1 for page, (_, taken) in zip(states, runs, strict=True)),
        "snapshot_rows": (taken or 1 for _, taken in runs),
        "draft_state_pages": [-1] * sum(rows for rows, _ in runs),
    }
    return ForwardBatch(
        *(torch.tensor(list(columns.get(name, ())), dtype=torch.int32) for name in ForwardBatch._fields)
    )


def dirty_pages(runs, heads, sides, dim):
    pages = torch.randn(2 * len(runs) + 1, heads, sides, 1, dim)
    pages[::2] = torch.nan
    return pages


VERIFYING = [(5, 1), (1, 1), (3, 2), (2, 0), (4, 4), (2, 2)]
WITH_DRAFTS = [0, 3, 4]  # of those sequences. The others decode, or have part of a prompt.


def assert_drafts_give_the_bits_of_decoding(run, pages, runs=VERIFYING, with_drafts=WITH_DRAFTS):
    """`run(rows, pages, batch)` calls a kernel on these rows of its inputs, and `pages` are `dirty_pages(runs)`."""
    batch = batch_of(runs)
    starts = batch.query_start_loc.tolist()
    drafts = [row for index in with_drafts for row in range(starts[index] + 1, starts[index + 1])]
    batch.draft_state_pages[drafts] = torch.arange(len(drafts), dtype=torch.int32).flip(0) + len(pages)
    pages = torch.cat([pages, pages[:1].expand(len(drafts), -1, -1, -1, -1)])
    expected_pages, expected = pages.clone(), []
    for index, (rows, taken) in enumerate(runs):
        start, page = starts[index], batch.state_pages[index : index + 1]
        if index not in with_drafts:
            alone = batch_of([(rows, taken)])._replace(state_pages=page, snapshot_pages=batch.snapshot_pages[[index]])
            expected.append(run(slice(start, start + rows), expected_pages, alone))
            continue
        decoding = expected_pages.clone()
        for row in range(start, start + rows):
            expected.append(run(slice(row, row + 1), decoding, batch_of([(1, 0)])._replace(state_pages=page)))
            expected_pages[int(page if row == start else batch.draft_state_pages[row])] = decoding[int(page)]
            if row + 1 == start + taken:
                expected_pages[int(batch.snapshot_pages[index])] = decoding[int(page)]
    actual = run(slice(None), pages, batch)
    torch.testing.assert_close((actual, pages), (torch.cat(expected), expected_pages), atol=0, rtol=0, equal_nan=True)


def tokens(batch):
    """Each row, its sequence's page, and the page that gets a snapshot after it."""
    for index, (start, stop) in enumerate(itertools.pairwise(batch.query_start_loc.tolist())):
        for row in range(start, stop):
            due = row + 1 - start == batch.snapshot_rows[index] and batch.snapshot_pages[index] >= 0
            yield row, int(batch.state_pages[index]), int(batch.snapshot_pages[index]) if due else None


@dataclass
class Scan:
    delta: bool
    runs: list
    groups: int = 2
    group_size: int = 3
    key_dim: int = 20
    value_dim: int = 12
    limits: tuple = (0.0, torch.inf)

    def __post_init__(self):
        torch.manual_seed(self.key_dim + self.value_dim)
        self.batch, rows, heads = batch_of(self.runs), sum(rows for rows, _ in self.runs), self.groups * self.group_size
        self.values = torch.randn(rows, heads * self.value_dim)
        self.keys = torch.randn(rows, 2 * self.groups * self.key_dim) * self.key_dim**-0.5
        self.steps, self.skip = 2 * torch.randn(rows, heads * (1 + self.delta)), torch.randn(heads)
        self.decay = DecayParams(torch.logspace(-3, 1, heads), torch.randn(heads), self.limits)
        self.pages = dirty_pages(self.runs, heads, 1, self.key_dim * self.value_dim)

    def on(self, kernels, rows=slice(None)):
        pages, inputs = self.pages.clone(), (self.values[rows], self.keys[rows], self.steps[rows], self.decay)
        if self.delta:
            return kernels.gated_delta(*inputs, pages, self.batch), pages
        return kernels.mamba(*inputs, self.skip, pages, self.batch), pages

    def naive(self):
        out, pages, heads = self.values.double(), self.pages.double(), len(self.skip)
        for row, page, snapshot in tokens(self.batch):
            matrix, v = pages[page].view(heads, self.key_dim, -1), out[row].view(heads, 1, -1)
            k, q = self.keys[row].double().view(2, self.groups, 1, -1).repeat_interleave(self.group_size, 1)
            step = functional.softplus(self.steps[row, :heads].double() + self.decay.bias).clamp(*self.limits)
            matrix *= (-self.decay.rate * step).exp()[:, None, None]
            if self.delta:
                k, q = (side / (side.square().sum(2, keepdim=True) + 1e-6).sqrt() for side in (k, q))
                matrix += k.mT * self.steps[row, heads:, None, None].sigmoid() * (v - k @ matrix)
                v[:] = q @ matrix / self.key_dim**0.5
            else:
                matrix += k.mT * step[:, None, None] * v
                v[:] = q @ matrix + self.skip[:, None, None] * v
            if snapshot is not None:
                pages[snapshot] = pages[page]
        return out, pages


@pytest.mark.parametrize("limits", [(0.0, torch.inf), (0.3, 1.5)])
@pytest.mark.parametrize("delta", [False, True])
def test_the_references_chunked_scan_is_the_recurrence(delta, limits):
    scan = Scan(delta, EDGES, limits=limits)
    close(scan.on(reference), scan.naive())


@few
@given(
    st.booleans(),
    runs,
    st.integers(1, 3),
    st.sampled_from([1, 2, 11]),
    st.sampled_from([1, 7, 16, 50, 128]),
    st.sampled_from([1, 9, 16, 40, 64]),
    st.sampled_from([(0.0, torch.inf), (0.3, 1.5)]),
)
@example(False, EDGES, 1, 20, 128, 64, (0.3, 1.5))
@example(True, EDGES, 2, 2, 128, 128, (0.0, torch.inf))
@example(True, [], 1, 1, 8, 8, (0.0, torch.inf))
def test_scans_match_and_touch_only_their_pages(kernels, delta, runs, groups, group_size, key_dim, value_dim, limits):
    scan = Scan(delta, runs, groups, group_size, key_dim, value_dim, limits)
    close(scan.on(kernels.ssm), scan.on(reference))


@pytest.mark.parametrize("delta", [False, True])
def test_a_decay_to_nothing_loses_none_of_the_weak_ones_after_it(kernels, delta):
    scan = Scan(delta, [(2 * SCAN_CHUNK, 5), (1, 0)])
    scan.decay = DecayParams(torch.full((6,), 1e6), torch.zeros(6))
    scan.steps[:, :6], scan.steps[1::9, :6] = -16, 3
    scan.values *= 1 if delta else torch.where(scan.steps[:, :1] < 0, 1e7, 1)
    expected = scan.naive()
    close(scan.on(reference), expected)
    close(scan.on(kernels.ssm), expected)


@pytest.mark.parametrize("delta", [False, True])
def test_no_bit_of_a_scan_depends_on_other_sequences_threads_or_snapshots(variant, kernels, delta):
    scan, single = Scan(delta, EDGES, group_size=9), CpuKernels(variant, threads=1).ssm
    (out, pages), batch = scan.on(kernels.ssm), scan.batch
    for index, (rows, _) in enumerate(EDGES):
        own, page = slice(*batch.query_start_loc[index : index + 2]), batch.state_pages[index : index + 1]
        scan.batch = batch_of([(rows, 0)])._replace(state_pages=page)
        alone, kept = scan.on(single, own)
        assert torch.equal(alone, out[own])
        assert torch.equal(kept[page], pages[page])


@pytest.mark.parametrize(("key_dim", "value_dim"), [(7, 9), (128, 64)])
@pytest.mark.parametrize("delta", [False, True])
def test_drafts_take_a_recurrence_through_the_bits_of_decoding(kernels, delta, key_dim, value_dim):
    scan = Scan(delta, VERIFYING, key_dim=key_dim, value_dim=value_dim)

    def run(rows, pages, batch):
        inputs = (scan.values[rows], scan.keys[rows], scan.steps[rows], scan.decay)
        if delta:
            return kernels.ssm.gated_delta(*inputs, pages, batch)
        return kernels.ssm.mamba(*inputs, scan.skip, pages, batch)

    assert_drafts_give_the_bits_of_decoding(run, scan.pages)


@pytest.mark.parametrize("num_taps", [2, 4])
def test_drafts_take_a_convolution_through_the_bits_of_decoding(kernels, num_taps):
    torch.manual_seed(0)
    x = torch.randn(sum(rows for rows, _ in VERIFYING), 3 * 2 * 13)
    taps = ConvWeight(torch.randn(num_taps, x.shape[1]), torch.randn(x.shape[1]))
    assert_drafts_give_the_bits_of_decoding(
        lambda rows, tails, batch: kernels.ssm.causal_conv1d(x[rows], taps, tails, batch),
        dirty_pages(VERIFYING, 3, 2, (num_taps - 1) * 13),
    )


def test_the_references_convolution_keeps_each_heads_inputs_oldest_first():
    torch.manual_seed(0)
    batch, tails = batch_of(EDGES), dirty_pages(EDGES, 3, 2, 3 * 5)
    x, taps = torch.randn(int(batch.query_start_loc[-1]), 30), ConvWeight(torch.randn(4, 30), torch.randn(30))
    expected, kept = torch.empty_like(x), tails.clone()
    for row, page, snapshot in tokens(batch):
        window = torch.cat([kept[page].view(3, 2, 3, 5).transpose(0, 1), x[row].view(2, 3, 1, 5)], 2)
        expected[row] = functional.silu((window.movedim(2, 0).flatten(1) * taps.weight).sum(0) + taps.bias)
        kept[page] = window[:, :, 1:].transpose(0, 1).reshape(3, 2, 1, 15)
        if snapshot is not None:
            kept[snapshot] = kept[page]
    close((reference.causal_conv1d(x, taps, tails, batch), tails), (expected, kept))


@few
@given(runs, st.integers(1, 5), st.integers(1, 2), st.sampled_from([1, 7, 16, 70]), st.integers(2, 5), st.booleans())
@example(EDGES, 3, 2, 70, 4, True)
@example([(1, 0), (1, 1)], 3, 2, 70, 4, False)
@example([], 1, 1, 8, 4, False)
def test_convolutions_match_and_touch_only_their_pages(kernels, runs, heads, sides, dim, count, bias):
    torch.manual_seed(dim)
    batch, tails, width = batch_of(runs), dirty_pages(runs, heads, sides, (count - 1) * dim), heads * sides * dim
    x, expected = torch.randn(int(batch.query_start_loc[-1]), width), tails.clone()
    taps = ConvWeight(torch.randn(count, width), torch.randn(width) if bias else None)
    close(kernels.ssm.causal_conv1d(x, taps, tails, batch), reference.causal_conv1d(x, taps, expected, batch))
    torch.testing.assert_close(tails, expected, atol=0, rtol=0, equal_nan=True)


@few
@given(st.sampled_from([0, 1, 90]), st.integers(1, 3), st.integers(1, 40), st.booleans())
def test_gated_norms_match_whole_and_in_the_halves_of_groups(kernels, rows, groups, half, before_gate):
    torch.manual_seed(half)
    x, gate = 3 * torch.randn(2, rows, groups * 2 * half)
    norm = GatedNorm(torch.randn(x.shape[1]), 0.1, 2 * half, before_gate)
    close(kernels.ssm.gated_norm(x, gate, None), reference.gated_norm(x, gate, None))
    close(kernels.ssm.gated_norm(x, gate, norm), expected := reference.gated_norm(x, gate, norm))
    ranks = [
        (own.contiguous(), gates.contiguous(), GatedNorm(weight, 0.1, 2 * half, before_gate))
        for own, gates, weight in zip(*(whole.split(half, -1) for whole in (x, gate, norm.weight)), strict=True)
    ]
    for each in (kernels.ssm, reference):
        squares = sum(each.sum_squares(*rank, index // 2, groups) for index, rank in enumerate(ranks))
        close(torch.cat([each.gated_norm(*rank, squares, index // 2) for index, rank in enumerate(ranks)], 1), expected)


METHODS = {  # by the name that the start-up check reports
    "convolve": "causal_conv1d",
    "mamba": "mamba",
    "delta": "gated_delta",
    "squares": "sum_squares",
    "gate": "gated_norm",
}


@pytest.mark.parametrize("kernel", METHODS)
def test_a_kernel_that_computes_wrongly_is_caught_at_start_up(monkeypatch, kernel):
    right = getattr(CpuSSM, METHODS[kernel])
    monkeypatch.setattr(CpuSSM, METHODS[kernel], lambda *arguments: right(*arguments) * 1.02)
    with pytest.raises(StartupError, match=f"`{kernel}` disagrees"):
        choose_kernels("cpu", 1, torch.bfloat16, torch.float16)


@pytest.mark.parametrize("kernel", cases("convolve", rest=["mamba", "delta"]))
def test_a_kernel_that_ignores_drafts_is_caught_at_start_up(monkeypatch, kernel):
    right = getattr(CpuSSM, METHODS[kernel])

    def wrong(*arguments):
        *given, batch = arguments
        return right(*given, batch._replace(draft_state_pages=torch.full_like(batch.draft_state_pages, -1)))

    monkeypatch.setattr(CpuSSM, METHODS[kernel], wrong)
    with pytest.raises(StartupError, match=f"`{kernel}` disagrees"):
        choose_kernels("cpu", 1, torch.bfloat16, torch.float16)
