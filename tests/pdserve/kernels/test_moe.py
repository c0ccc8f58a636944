"""The experts' kernels against their references, and against themselves in other batches."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.weights import Activation
from tests.pdserve.kernels.test_dense import chained, close, reference, reference_of, weight_types


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(2, 40), st.booleans(), st.booleans(), st.data())
def test_routes_match(kernels, groups, size, sigmoid, normalize, data):
    torch.manual_seed(size)
    top_groups = data.draw(st.integers(1, groups))
    top_k, bias = data.draw(st.integers(1, top_groups * size)), torch.randn(groups * size) if sigmoid else None
    logits, config = (
        2 * torch.randn(9, groups * size),
        TopKConfig(top_k, normalize, 2.5, sigmoid, bias, groups, top_groups),
    )
    close(kernels.moe.select_experts(logits, config), reference.moe.select_experts(logits, config), 1e-5)


def test_of_equal_scores_the_first_wins(kernels):
    logits = torch.tensor([[1.0, 3, 1, 0, 1, 3, 1, 1]])
    for each in (kernels, reference):
        assert each.moe.select_experts(logits, TopKConfig(4))[0, :4].tolist() == [0, 1, 2, 5]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_still_names_real_experts(kernels, bad):
    for config in (TopKConfig(3), TopKConfig(3, sigmoid=True, num_groups=4, topk_groups=2)):
        chosen = kernels.moe.select_experts(torch.full((1, 12), bad), config)[0, :3].tolist()
        assert len(set(chosen) & set(range(12))) == 3


@settings(max_examples=25)
@given(
    st.sampled_from([0, 1, 2, 16, 90]),
    st.integers(1, 90),
    st.integers(1, 150),
    st.integers(1, 4),
    st.sampled_from([range(9), range(3, 6), range(8, 9)]),
    weight_types,
    st.sampled_from([Activation.SWIGLU, Activation.RELU2, Activation.CLAMPED_SWIGLU]),
    st.booleans(),
)
@example(400, 70, 33, 4, range(9), torch.bfloat16, Activation.SWIGLU, True)
@example(0, 8, 8, 2, range(9), torch.float32, Activation.SWIGLU, True)
def test_mixtures_match_and_no_row_depends_on_the_others(
    kernels, rows, hidden, inner, top_k, held, dtype, activation, extras
):
    def stacks(each):
        torch.manual_seed(inner)

        def one(width, depth, kind):
            packed = each.pack(
                torch.randn(width, depth) / depth**0.5, dtype, torch.randn(width) if extras else None, kind
            )
            return replace(packed, scale=torch.rand(width) if extras else None, limit=1.0, alpha=1.7)

        shapes = ((inner * (1 + activation.gated), hidden, activation), (hidden, inner, Activation.NONE))
        return [each.moe.stack_weights((one(*shape) for _ in held), len(held)) for shape in shapes]

    ours, theirs = stacks(kernels), stacks(reference)
    x, residual = torch.randn(rows, hidden), torch.randn(rows, hidden) if extras else None
    routes = kernels.moe.select_experts(torch.randn(rows, 9), TopKConfig(top_k))
    out = kernels.moe.fused_moe(x, routes, *ours, held.start, residual)
    close(out, reference_of(kernels).moe.fused_moe(x, routes, *theirs, held.start, residual), chained(kernels, dtype))
    for last in (slice(-count, None) for count in (1, 3, 11)):
        alone = kernels.moe.fused_moe(x[last], routes[last], *ours, held.start, residual[last] if extras else None)
        assert torch.equal(alone, out[last])


@pytest.mark.parametrize("rows", [0, 300])
def test_gated_sums_match(kernels, rows):
    x, residual, gate = torch.randn(rows, 37), torch.randn(rows, 37), 5 * torch.randn(rows, 1)
    for extras in ((residual, gate), (None, gate), (residual, None)):
        close(kernels.moe.gated_add(x, *extras), reference.moe.gated_add(x, *extras), 1e-5)
