"""The Triton kernels for quantized weights against their reference kernels."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.mla.ops import multiply_each_head
from pdserve.kernels.cuda.quantized import matmul, scaled_mm
from pdserve.kernels.cuda.quantized.rounding import choose_rounding, round_for_matmul
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.moe import TopKConfig
from pdserve.kernels.reference.moe import unstack_weight
from pdserve.kernels.reference.quantized import round_inputs
from pdserve.kernels.weights import Activation, InputRounding
from pdserve.planner.estimate import matmul_tflops
from pdserve.planner.gpus import GPUS
from pdserve.runner.memory_profile import prompt_logprob_steps, warmup_batches
from pdserve.sampling.params import MAX_PROMPT_LOGPROB_ROWS
from tests.pdserve.kernels.cuda.test_dense import BF16, F16, F32, FP8, assert_near
from tests.pdserve.kernels.test_dense import ints, reference
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.needs import cases
from tests.support.quantized_weights import KINDS, random_quantized
from tests.support.to_device import copy_to_device

# The interpreter plays a GPU that has FP8 tensor cores, and one that has not.
NATIVE = GpuTarget.from_device(torch.device(DEVICE)) if ON_GPU else GpuTarget(torch.device(DEVICE), 89)
AMPERE = replace(NATIVE, capability=80)
EIGHT_BIT_KINDS = ("fp8 by block", "fp8 by row", "int8 by row")


def kinds(*quick, among=KINDS):
    return pytest.mark.parametrize("kind", cases(*quick, rest=[kind for kind in among if kind not in quick]))


def kernels_for(dtype, target=NATIVE):
    torch.manual_seed(0)
    return TritonKernels(target, dtype)


def pack(kernels, kind, width, depth, activation=Activation.NONE, has_bias=False, seed=0):
    weight = random_quantized(kind, width * (1 + activation.gated), depth, seed)
    packed = kernels.pack(weight, kernels.dtype, torch.randn(len(weight)) if has_bias else None, activation)
    return replace(packed, limit=1.5, alpha=1.7)


def stack(kernels, kind, count, *shape_and_epilogue):
    weights = (pack(kernels, kind, *shape_and_epilogue, seed=seed) for seed in range(count))
    return kernels.moe.stack_weights(weights, count)


def check_linear(kernels, packed, rows, has_residual=False):
    x = torch.randn(rows, packed.in_features).to(kernels.dtype)
    residual = torch.randn(rows, packed.out_features) if has_residual else None
    out = kernels.linear(x.to(DEVICE), packed, copy_to_device(residual))
    assert out.dtype is (F32 if has_residual else kernels.dtype)
    expected = reference.linear(x.float(), copy_to_device(packed, "cpu"), residual)
    slack = 50 if ON_GPU and has_residual else 1  # tensor cores cut their sums, and those for FP8 to 14 bits
    assert_near(out, expected, out.dtype, 1 if kernels.dtype is F32 else slack)


@kinds("int4 with zeros", "fp8 by block")
def test_products_match_with_whole_and_split_depths(kind):
    """The depths end inside a group and inside a byte. With a residual, the result is not rounded."""
    kernels = kernels_for(BF16)
    check_linear(kernels, pack(kernels, kind, 70, 171), 3, has_residual=True)
    packed = pack(kernels, kind, 20, 650, Activation.SWIGLU, has_bias=True)
    assert matmul._count_splits(NATIVE, packed, matmul._tile(NATIVE, packed, 1)) > 1
    check_linear(kernels, packed, 1)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "target"), [(F32, NATIVE), (F16, AMPERE)], ids=["float32", "float16 on Ampere"])
def test_products_match_in_the_other_types(kind, dtype, target):
    kernels = kernels_for(dtype, target)
    check_linear(kernels, pack(kernels, kind, 40, 160), 2, has_residual=True)


@pytest.mark.parametrize(
    "activation",
    cases(Activation.CLAMPED_SWIGLU, rest=[each for each in Activation if each is not Activation.CLAMPED_SWIGLU]),
)
def test_every_epilogue_follows_the_scales(activation):
    kernels = kernels_for(F32)
    for depth in (48, 160):
        check_linear(kernels, pack(kernels, "nvfp4", 35, depth, activation, has_bias=True), 2, activation < 2)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", KINDS if ON_GPU else ["fp8 by block"])
@pytest.mark.parametrize("rows", [0, 17, 65, 257, *[2200] * ON_GPU])
def test_every_tile_matches(kind, rows):
    kernels = kernels_for(BF16)
    width, depth = (2880, 2880) if ON_GPU else (70, 144)
    packed = pack(kernels, kind, width, depth, Activation.GEGLU_TANH)
    if rows:
        check_linear(kernels, packed, rows)
    else:
        assert kernels.linear(torch.empty(0, depth, device=DEVICE), packed).shape == (0, width)


@pytest.mark.matrix
def test_rows_beyond_one_band_of_tiles_match():
    kernels = kernels_for(F32)
    check_linear(kernels, pack(kernels, "int8", 65, 32), 16 * matmul.BAND.value + 17)


def test_8_bit_tensor_cores_are_chosen_where_the_gpu_has_them_and_never_for_float32():
    def eight_bit(capability, dtype):
        kernels = kernels_for(dtype, replace(NATIVE, capability=capability))
        chosen = {kind: pack(kernels, kind, 2, 256).input_rounding for kind in KINDS}
        return {kind: rounding for kind, rounding in chosen.items() if rounding != InputRounding(dtype)}

    integers = {"int8 by row": (torch.int8, 128)}
    assert eight_bit(80, BF16) == integers
    assert eight_bit(89, F16) == integers | {"fp8 by row": (FP8, None), "fp8 by block": (FP8, 128)}
    assert eight_bit(90, F32) == {}


def test_an_lm_heads_inputs_keep_16_bits():
    kernels = kernels_for(BF16)
    head = kernels.as_lm_head(pack(kernels, "int8 by row", 20, 64))
    x = torch.randn(2, 64).bfloat16()
    assert_near(
        kernels.linear(x.to(DEVICE), head), x.float() @ random_quantized("int8 by row", 20, 64).dequantize().T, F32, 5
    )


@pytest.mark.matrix
def test_a_shard_that_halves_the_blocks_keeps_fp8_tensor_cores():
    kernels = kernels_for(BF16)
    packed = kernels.pack(random_quantized("fp8 by block", 40, 384).columns(range(192, 384)), BF16)
    assert packed.input_rounding == ((FP8, 64) if NATIVE.capability >= 89 else (BF16, None))
    check_linear(kernels, packed, 2, has_residual=True)


@kinds("int8 by row", among=EIGHT_BIT_KINDS)
def test_inputs_are_rounded_to_the_references_bits(kind):
    packed = pack(kernels_for(BF16), kind, 2, 300)
    if packed.input_rounding.dtype is BF16:
        pytest.skip("this GPU has no FP8")
    x = (torch.randn(4, 300) * torch.tensor([[1], [1e30], [1e-30], [0]]) * torch.randn(300).exp()).bfloat16()
    values, scales = copy_to_device(tuple(round_for_matmul(NATIVE, x.to(DEVICE), packed)), "cpu")
    scales = scales.repeat_interleave(packed.input_rounding.group_size or 300, dim=1)[:, :300]
    assert torch.equal(values.float() * scales, round_inputs(x, packed.input_rounding))


@kinds("int8 by row", among=(*EIGHT_BIT_KINDS, "mxfp4"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_or_an_infinity_reaches_all_of_its_row_and_no_other(kind):
    kernels = kernels_for(BF16)
    x = torch.randn(4, 200, dtype=BF16, device=DEVICE)
    x[0, 0], x[1, 130], x[2, 199] = torch.nan, torch.inf, -torch.inf
    is_finite = kernels.linear(x, pack(kernels, kind, 20, 200)).isfinite()
    assert is_finite.sum(1).tolist() == [0, 0, 0, 20]


@kinds("nvfp4")
def test_look_ups_match(kind):
    kernels = kernels_for(BF16)
    table = pack(kernels, kind, 9, 1101)
    ids, residual = ints([4, 5, 13, 14]), torch.randn(4, 1101) / 30
    out = kernels.embed(ids.to(DEVICE), table, copy_to_device(residual), 5, 1.5)
    assert_near(out, reference.embed(ids, copy_to_device(table, "cpu"), residual, 5, 1.5), F32)


def check_experts(kernels, up, down, rows):
    """Of four experts, the stacks hold the middle two."""
    x, residual = torch.randn(rows, up.in_features).bfloat16(), torch.randn(rows, down.out_features) / 10
    routes = reference.moe.select_experts(torch.randn(rows, 4), TopKConfig(3))
    out = kernels.moe.fused_moe(x.to(DEVICE), routes.to(DEVICE), up, down, 1, copy_to_device(residual))
    expected = reference.moe.fused_moe(x.float(), routes, *copy_to_device((up, down), "cpu"), 1, residual)
    # The activations between the two are bfloat16 in our kernels alone, which tips some of their roundings to 8 bits.
    assert_near(out, expected, BF16, 10 if down.input_rounding.dtype.itemsize == 1 else 1)


@kinds("mxfp4")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the unwritten rows of experts that are not held
def test_experts_match(kind):
    kernels = kernels_for(BF16)
    up = stack(kernels, kind, 2, 144, 64, Activation.CLAMPED_SWIGLU, True)
    down = stack(kernels, kind, 2, 64, 144, Activation.NONE, True)
    for rows in (2, *[17, 100, 700] * ON_GPU):
        check_experts(kernels, up, down, rows)


@pytest.mark.matrix
@pytest.mark.parametrize("rows", [17, 130])
def test_sorted_experts_match_when_only_one_of_their_stacks_is_quantized(rows):
    kernels = kernels_for(BF16)
    down = kernels.moe.stack_weights((kernels.pack(torch.randn(64, 32) / 6, BF16) for _ in range(2)), 2)
    check_experts(kernels, stack(kernels, "fp8 by block", 2, 32, 160, Activation.SWIGLU), down, rows)


@kinds("fp8 by block")
def test_each_head_takes_the_start_of_its_row_and_fills_the_start_of_its_result(kind):
    kernels = kernels_for(BF16)
    heads = stack(kernels, kind, 2, 40, 144)
    for rows in (3, *[65, 300] * ON_GPU):
        x, out = torch.randn(rows, 2, 160).bfloat16(), torch.zeros(rows, 2, 48, dtype=F16, device=DEVICE)
        multiply_each_head(kernels.target, x.to(DEVICE), heads, out)
        for head in range(2):
            weight = copy_to_device(unstack_weight(heads, head), "cpu")
            assert_near(out[:, head, :40], reference.linear(x[:, head, :144].float(), weight), F16)
        assert not out[:, :, 40:].any()


@pytest.mark.matrix
@pytest.mark.skipif(NATIVE.capability < 89, reason="this GPU has no FP8")
def test_long_prefills_of_fp8_with_row_scales_take_torchs_matmul_unless_it_would_round_or_refuse(monkeypatch):
    calls, torchs = [], functional.scaled_mm
    monkeypatch.setattr(functional, "scaled_mm", lambda *given, **named: calls.append(1) or torchs(*given, **named))
    monkeypatch.setattr(scaled_mm, "CAPABILITIES", (NATIVE.capability,))
    monkeypatch.setattr(scaled_mm, "MAX_MEDIUM_ROWS", 2)
    kernels = kernels_for(BF16)
    check_linear(kernels, pack(kernels, "fp8 by row", 48, 80), 3)
    check_linear(kernels, pack(kernels, "fp8 by row", 48, 80, Activation.SWIGLU, has_bias=True), 3)
    assert len(calls) == 2
    check_linear(kernels, pack(kernels, "fp8 by row", 48, 80), 3, has_residual=True)
    check_linear(kernels, pack(kernels, "fp8 by row", 40, 80), 3)
    check_linear(kernels, pack(kernels, "fp8 by block", 48, 80), 3)
    assert len(calls) == 2


class LaunchRecorder:
    """Stands in for a kernel, and keeps what Triton would compile it for."""

    def __init__(self):
        self.variants = set()

    def __getitem__(self, grid):
        def launch(rows, **arguments):
            self.variants.add(tuple(getattr(value, "dtype", value) for value in arguments.values()))

        return launch


@pytest.mark.parametrize("limits", cases((300, 3), rest=[(16, 16), (300, 200), (40, 70)]), ids=str)
def test_warm_up_meets_every_variant_of_a_layers_matmul_and_of_the_lm_heads(monkeypatch, limits):
    chunk_size, max_seqs = limits
    kernels = kernels_for(BF16)
    packed = pack(kernels, "int4", 64, 1024)
    monkeypatch.setattr(matmul, "epilogue", lambda *_: None)

    def variants(row_counts):
        monkeypatch.setattr(matmul, "_matmul", recorder := LaunchRecorder())
        for rows in row_counts:
            kernels.linear(torch.empty(rows, 1024, dtype=BF16, device=DEVICE), packed)
        return recorder.variants

    batches = warmup_batches(chunk_size, max_seqs)
    assert variants(map(sum, batches)) == variants(range(1, chunk_size + max_seqs))
    logits_rows = [len(step.logits_indices) for step in prompt_logprob_steps(chunk_size, max_seqs, 16)]
    most_logits_rows = max_seqs + min(chunk_size - 1, MAX_PROMPT_LOGPROB_ROWS)
    assert variants([*map(len, batches), *logits_rows]) == variants(range(1, most_logits_rows + 1))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_replays_a_split_product_with_the_same_bits(kind):
    kernels = kernels_for(BF16)
    packed = pack(kernels, kind, 1024, 4096)
    first, second = torch.randn(2, 8, 4096, dtype=BF16, device=DEVICE)
    expected = kernels.linear(second, packed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.linear(first, packed)
    first.copy_(second)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("gpu", "capability"), [("a100", 80), ("h100", 90)])
def test_the_planner_counts_an_8_bit_rate_where_the_kernels_multiply_in_8_bits(gpu, capability):
    for kind in KINDS:
        scheme = random_quantized(kind, 1, 128).scheme
        is_8_bit = choose_rounding(GpuTarget(DEVICE, capability), scheme, BF16).dtype.itemsize == 1
        assert (matmul_tflops(GPUS[gpu], scheme) > GPUS[gpu].tflops) == is_8_bit, kind
