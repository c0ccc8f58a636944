"""The experts' Triton kernels against their references."""

import pytest
import torch

from pdserve.kernels.cuda.moe.grouped_gemm import GroupedGemm
from pdserve.kernels.cuda.moe.ops import TritonMoE
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.weights import Activation, PackedWeight
from tests.pdserve.kernels.test_dense import close, reference
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.needs import cases
from tests.support.to_device import to_device

TARGET = GpuTarget.from_device(torch.device(DEVICE))
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
exact = TritonMoE(TARGET, torch.float32)

DEEPSEEK = {"top_k": 8, "scale": 2.5, "scoring": Scoring.SIGMOID, "num_groups": 8, "topk_groups": 4}
ROUTINGS = {
    "odd": (6, TopKConfig(3, renormalize=False)),
    "odd groups": (
        15,
        TopKConfig(
            5, scale=1.5, scoring=Scoring.SIGMOID, bias=torch.arange(15) % 3 / 4 - 1, num_groups=3, topk_groups=2
        ),
    ),
    "deepseek": (256, TopKConfig(**DEEPSEEK, bias=torch.arange(256) * 7 % 5 / 16)),
    "deepseek_v2": (15, TopKConfig(3, renormalize=False, num_groups=5, topk_groups=2, group_score_terms=1)),
    "deepseek_v4": (12, TopKConfig(3, scoring=Scoring.SQRT_SOFTPLUS, bias=torch.arange(12) % 3 / 4)),
    "qwen3_next": (512, TopKConfig(10)),
}


def run(kernel, *arguments):
    return kernel(*map(to_device, arguments)).cpu()


def stacks(held, hidden, inner, dtype, activation=Activation.SWIGLU, extras=False):
    """On the device, which makes large ones faster."""
    torch.manual_seed(inner)

    def stack(width, depth, kind):
        shape = (held, width * (1 + kind.gated))
        weight = torch.randn(*shape, depth, dtype=dtype, device=DEVICE) / depth**0.5
        bias, scale = (torch.randn(shape, device=DEVICE), torch.rand(shape, device=DEVICE)) if extras else (None, None)
        return PackedWeight(weight, bias, depth, width, kind, scale, limit=1.0, alpha=1.7)

    return stack(inner, hidden, activation), stack(hidden, inner, Activation.NONE)


def check_mixture(rows, count, top_k, first, up, down, extras, checked=slice(None), weight_on_input=False):
    dtype = up.weight.dtype
    x, residual = torch.randn(rows, up.in_features).to(dtype), torch.randn(rows, down.out_features) if extras else None
    routes = reference.moe.select_experts(torch.randn(rows, count) + torch.randn(count) / 2, TopKConfig(top_k))
    arguments = (x.float() if rows % 2 else x, routes, up, down, first, residual, weight_on_input)
    out = run(TritonMoE(TARGET, dtype).fused_moe, *arguments)
    inputs = (x[checked].float(), routes[checked], to_device(up, "cpu"), to_device(down, "cpu"), first)
    expected = reference.moe.fused_moe(*inputs, residual[checked] if extras else None, weight_on_input)
    close(out[checked], expected, TOLERANCES[dtype])
    assert out.isfinite().all()
    if ON_GPU:
        assert torch.equal(run(TritonMoE(TARGET, dtype).fused_moe, *arguments), out)


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes_match_and_of_equal_scores_the_first_wins(name):
    torch.manual_seed(0)
    count, config = ROUTINGS[name]
    logits = 2 * torch.randn(19 if count < 128 else 5, count)
    logits[:3], logits[0] = logits[:3].round().clamp(-1, 1) + 0.125, 0
    close(run(exact.select_experts, logits, config), reference.moe.select_experts(logits, config), 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["odd", "odd groups"])
def test_a_row_that_is_not_finite_still_names_real_experts(name):
    count, config = ROUTINGS[name]
    logits = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, count)
    for chosen in run(exact.select_experts, logits, config)[:, : config.top_k].tolist():
        assert len(set(chosen) & set(range(count))) == config.top_k


@pytest.mark.parametrize("rows", cases(1, 45, rest=[2, 16]))
def test_mixtures_of_odd_sizes_match(rows):
    check_mixture(rows, 7, 3, 0, *stacks(7, 37, 44, torch.float32, Activation.CLAMPED_SWIGLU, True), extras=True)


@pytest.mark.parametrize("rows", cases(3, rest=[20]))
def test_a_routing_weight_may_scale_the_input(rows):
    weights = stacks(5, 37, 20, torch.float32, Activation.LIMITED_SWIGLU, True)
    check_mixture(rows, 7, 2, 1, *weights, extras=True, weight_on_input=True)


def test_fixed_experts_match_with_repeats_and_scores_of_any_size():
    torch.manual_seed(0)
    fixed_experts = torch.randint(6, (19, 3)).float()
    logits = torch.randn(19, 6) + torch.linspace(-30, 30, 19)[:, None]
    config = TopKConfig(3, scale=1.5, scoring=Scoring.SQRT_SOFTPLUS)
    routes = run(exact.select_experts, logits, config, fixed_experts)
    close(routes, reference.moe.select_experts(logits, config, fixed_experts), 1e-5)
    x, weights = torch.randn(2, 8), stacks(6, 8, 5, torch.float32)
    repeated = routes[routes[:, 2] < 0][:2]
    expected = reference.moe.fused_moe(x, repeated, *(to_device(each, "cpu") for each in weights), 0)
    close(run(exact.fused_moe, x, repeated, *weights, 0), expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_experts_that_are_not_held_add_nothing(rows):
    check_mixture(rows, 9, 2, 3, *stacks(3, 70, 20, torch.float32, Activation.RELU2), extras=False)


@pytest.mark.parametrize("dtype", cases(torch.bfloat16, rest=[torch.float16]), ids=str)
@pytest.mark.parametrize("rows", cases(3, rest=[20, 300]))
def test_mixtures_in_16_bits_match_in_each_tile(rows, dtype):
    check_mixture(rows, 3, 2, 0, *stacks(3, 136, 72, dtype), extras=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", cases(4, rest=[20]))
def test_rows_of_nan_leave_the_others_alone(rows):
    weights = stacks(7, 37, 44, torch.float32, Activation.CLAMPED_SWIGLU, True)
    x, residual, routes = (
        torch.randn(rows, 37),
        torch.randn(rows, 37),
        reference.moe.select_experts(torch.randn(rows, 7), TopKConfig(3)),
    )
    before = run(exact.fused_moe, x, routes, *weights, 0, residual)
    x[:2], routes[0], routes[1, 3:] = torch.nan, torch.nan, torch.nan
    after = run(exact.fused_moe, x, routes, *weights, 0, residual)
    close(after[2:], before[2:], 1e-5)
    assert after[1].isnan().all()


def test_gated_sums_match():
    x, residual, gate = torch.randn(30, 37), torch.randn(30, 37), 5 * torch.randn(30, 1)
    for extras in ((residual, gate), (None, gate), (residual, None)):
        close(run(exact.gated_add, x, *extras), reference.moe.gated_add(x, *extras), 1e-5)
    wide, gate = torch.randn(2, 1100).bfloat16(), gate[:2].bfloat16()
    close(run(exact.gated_add, wide, None, gate), reference.moe.gated_add(wide.float(), None, gate.float()), 1e-5)


def test_a_step_may_have_no_rows():
    x, routes = torch.empty(0, 8), run(exact.select_experts, torch.empty(0, 4), TopKConfig(2))
    assert routes.shape == (0, 4)
    assert (
        run(exact.fused_moe, x, routes, *stacks(4, 8, 5, torch.float32), 0).shape
        == run(exact.gated_add, x, x).shape
        == (0, 8)
    )


MODELS = {  # experts, those held, top k, hidden, inner, activation
    "mixtral": (8, 2, 2, 4096, 14336, Activation.SWIGLU),
    "gpt_oss": (32, 8, 4, 2880, 2880, Activation.CLAMPED_SWIGLU),
    "deepseek": (256, 256, 8, 7168, 128, Activation.SWIGLU),
    "qwen3_next": (512, 512, 10, 2048, 256, Activation.SWIGLU),
}

if ON_GPU:

    @pytest.mark.parametrize("name", MODELS)
    def test_mixtures_of_real_sizes_match(name):
        count, held, top_k, hidden, inner, activation = MODELS[name]
        weights = stacks(held, hidden, inner, torch.bfloat16, activation, extras=name == "gpt_oss")
        for rows in (1, 16, 4000) if held < count else (1, 16, 40, 600, 6000):
            check_mixture(rows, count, top_k, count - held, *weights, True, slice(None, None, 1 + rows // 12))

    def test_an_expert_beyond_two_billion_weights_is_found():
        weight = torch.empty(130, 4096, 4096, dtype=torch.bfloat16, device=DEVICE)
        weight[-1], x = torch.eye(4096), torch.randn(1, 4096, dtype=torch.bfloat16, device=DEVICE)
        groups = GroupedGemm(TARGET, torch.tensor([[129.0, 1.0]], device=DEVICE), 0, 130)
        assert torch.equal(groups.matmul(x, PackedWeight(weight, None, 4096, 4096, Activation.NONE)), x)
