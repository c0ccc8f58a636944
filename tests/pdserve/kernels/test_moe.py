"""The experts' kernels against their references, and against themselves in other batches."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pdserve.kernels.moe import NO_EXPERT, Scoring, TopKConfig
from pdserve.kernels.weights import Activation
from tests.pdserve.kernels.test_dense import chained, close, reference, reference_of, weight_types


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(2, 40), st.sampled_from(Scoring), st.booleans(), st.data())
def test_routes_match(kernels, groups, size, scoring, normalize, data):
    torch.manual_seed(size)
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_groups * size))
    bias = None if scoring is Scoring.SOFTMAX else torch.randn(groups * size)
    logits = 2 * torch.randn(9, groups * size)
    config = TopKConfig(top_k, normalize, 2.5, scoring, bias, groups, top_groups, data.draw(st.integers(1, 2)))
    close(kernels.moe.select_experts(logits, config), reference.moe.select_experts(logits, config), 1e-5)


def test_logits_whose_sigmoids_round_to_one_still_choose_the_highest(kernels):
    config = TopKConfig(1, scoring=Scoring.SIGMOID)
    for each in (kernels, reference):
        assert each.moe.select_experts(torch.tensor([[30.0, 40, 35]]), config).tolist() == [[1, 1]]


def test_fixed_experts_are_only_weighed_and_count_as_often_as_they_are_named(kernels):
    logits = torch.tensor([[900.0, 25, 36, 49]] * 2)
    fixed_experts = torch.tensor([[3.0, 1, 2], [3, 1, 3]])
    config = TopKConfig(3, renormalize=False, scoring=Scoring.SQRT_SOFTPLUS)
    for each in (kernels, reference):
        routes = each.moe.select_experts(logits, config, fixed_experts)
        assert routes.tolist() == [[1, 2, 3, 5, 6, 7], [1, 3, NO_EXPERT, 5, 14, 0]]


def test_of_equal_scores_the_first_wins(kernels):
    logits = torch.tensor([[1.0, 3, 1, 0, 1, 3, 1, 1]])
    for each in (kernels, reference):
        assert each.moe.select_experts(logits, TopKConfig(4))[0, :4].tolist() == [0, 1, 2, 5]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_still_names_real_experts(kernels, bad):
    for config in (TopKConfig(3), TopKConfig(3, scoring=Scoring.SIGMOID, num_groups=4, topk_groups=2)):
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
    st.sampled_from([Activation.SWIGLU, Activation.RELU2, Activation.CLAMPED_SWIGLU, Activation.LIMITED_SWIGLU]),
    st.booleans(),
    st.booleans(),
)
@example(400, 70, 33, 4, range(9), torch.bfloat16, Activation.SWIGLU, True, False)
@example(20, 40, 33, 2, range(3, 6), torch.float32, Activation.LIMITED_SWIGLU, True, True)
@example(0, 8, 8, 2, range(9), torch.float32, Activation.SWIGLU, True, False)
def test_mixtures_match_and_no_row_depends_on_the_others(
    kernels, rows, hidden, inner, top_k, held, dtype, activation, extras, on_input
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
    out = kernels.moe.fused_moe(x, routes, *ours, held.start, residual, on_input)
    expected = reference_of(kernels).moe.fused_moe(x, routes, *theirs, held.start, residual, on_input)
    close(out, expected, chained(kernels, dtype))
    for last in (slice(-count, None) for count in (1, 3, 11)):
        alone = kernels.moe.fused_moe(
            x[last], routes[last], *ours, held.start, residual[last] if extras else None, on_input
        )
        assert torch.equal(alone, out[last])


@pytest.mark.parametrize("rows", [0, 300])
def test_gated_sums_match(kernels, rows):
    x, residual, gate = torch.randn(rows, 37), torch.randn(rows, 37), 5 * torch.randn(rows, 1)
    for extras in ((residual, gate), (None, gate), (residual, None)):
        close(kernels.moe.gated_add(x, *extras), reference.moe.gated_add(x, *extras), 1e-5)
