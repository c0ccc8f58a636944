"""Block FP8 in the libraries' matmuls: the real ones on a GPU that has them, and otherwise stand-ins."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from pdserve.errors import StartupError
from pdserve.kernels.cuda.kernels import TritonKernels
from pdserve.kernels.cuda.quantized import block_fp8
from pdserve.kernels.cuda.quantized.block_fp8 import BLOCK, BlockFp8Matmul, CublasBlockFp8
from pdserve.kernels.weights import Activation
from pdserve.runner.kernel_check.batches import gpu_sizes
from pdserve.runner.kernel_check.checker import KernelChecker
from pdserve.runner.kernel_check.dense import KernelChecks
from tests.pdserve.kernels.cuda.test_dense import BF16, F16, F32
from tests.pdserve.kernels.cuda.test_quantized import NATIVE, check_linear
from tests.support import block_fp8_stand_ins, signatures, stand_ins
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.needs import need
from tests.support.quantized_weights import random_quantized

MOST_TRITON_ROWS = block_fp8.MAX_MEDIUM_ROWS if ON_GPU else 1
ROWS = MOST_TRITON_ROWS + 2
DEEP = block_fp8.MIN_FLOAT32_DEPTH if ON_GPU else 3 * BLOCK


@pytest.fixture
def products(monkeypatch):
    """The types of the products that a library has made. The interpreter's thresholds are lowered."""
    made, multiply = [], BlockFp8Matmul.multiply
    monkeypatch.setattr(BlockFp8Matmul, "multiply", lambda *given: made.append(given[-1]) or multiply(*given))
    monkeypatch.setattr(block_fp8, "MAX_MEDIUM_ROWS", MOST_TRITON_ROWS)
    monkeypatch.setattr(block_fp8, "MIN_FLOAT32_DEPTH", DEEP)
    torch.manual_seed(0)
    return made


@pytest.fixture
def cublas(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(CublasBlockFp8, "runs_on", lambda target: True)
        monkeypatch.setattr(functional, "scaled_mm", block_fp8_stand_ins.scaled_mm)
    if not CublasBlockFp8.runs_on(NATIVE):
        pytest.skip("needs Hopper, and CUDA 12.9 or newer")
    return TritonKernels(NATIVE, BF16)


@pytest.fixture
def flashinfer(monkeypatch):
    if ON_GPU:
        pytest.importorskip("flashinfer")
    else:
        need(bool(signatures.wheels("flashinfer")), "the wheels that `make test` fetches")
    with nullcontext() if ON_GPU else stand_ins.standing_in(stand_ins.FLASHINFER):
        from pdserve.kernels.cuda.flashinfer import FlashInferKernels
        from pdserve.kernels.cuda.flashinfer.block_fp8 import FlashInferBlockFp8

        if not ON_GPU:
            monkeypatch.setattr(FlashInferBlockFp8, "runs_on", lambda target: True)
        if not FlashInferBlockFp8.runs_on(NATIVE):
            pytest.skip("needs Blackwell")
        yield FlashInferKernels(NATIVE, BF16)


@pytest.fixture(params=["cublas", pytest.param("flashinfer", marks=pytest.mark.matrix)])
def kernels(request):
    return request.getfixturevalue(request.param)


def in_blocks(rows, columns):
    weight = random_quantized("fp8 by block", rows, columns)
    return replace(weight, group_scales=weight.group_scales[torch.arange(rows) // BLOCK * BLOCK])


def test_long_prefills_match_with_every_part_of_the_epilogue(kernels, products):
    """Neither the rows nor the groups of columns are a multiple of 4."""
    weight = in_blocks(2 * BLOCK, 3 * BLOCK)
    plain = kernels.pack(weight, BF16)
    check_linear(kernels, plain, ROWS)
    assert weight.nbytes < plain.nbytes < 1.001 * weight.nbytes
    gated = kernels.pack(weight, BF16, torch.randn(len(weight)), Activation.SWIGLU)
    check_linear(kernels, replace(gated, scale=torch.rand(len(weight), device=DEVICE) + 0.5), ROWS)
    assert products == [BF16, BF16]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("rows", [257, 2200])
def test_deepseeks_sizes_match_and_replay_in_a_cuda_graph(kernels, products, rows):
    packed = kernels.pack(in_blocks(4608, 7168), BF16)
    check_linear(kernels, packed, rows)
    first, second = torch.randn(2, rows, 7168, dtype=BF16, device=DEVICE)
    expected = kernels.linear(second, packed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.linear(first, packed)
    first.copy_(second)
    graph.replay()
    assert torch.equal(out, expected) and len(products) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_or_an_infinity_reaches_all_of_its_row_and_no_other(kernels, products):
    x = torch.randn(ROWS, 2 * BLOCK, dtype=BF16, device=DEVICE)
    x[0, 0], x[-1, -1] = torch.nan, torch.inf
    is_finite = kernels.linear(x, kernels.pack(in_blocks(BLOCK, 2 * BLOCK), BF16)).isfinite()
    assert products and is_finite.sum(1).tolist() == [0, *[BLOCK] * (ROWS - 2), 0]


@pytest.mark.matrix
def test_cublas_takes_rows_that_form_no_blocks_and_deep_products_for_the_residual_stream(cublas, products):
    shifted = in_blocks(2 * BLOCK, 2 * BLOCK)[16 : 16 + BLOCK]
    for weight in (shifted, in_blocks(BLOCK + 64, 2 * BLOCK)):
        check_linear(cublas, cublas.pack(weight, BF16), ROWS)
    check_linear(cublas, cublas.pack(in_blocks(BLOCK, DEEP), BF16), ROWS, has_residual=True)
    assert products == [BF16, BF16, F32]


@pytest.mark.matrix
def test_flashinfer_is_given_only_whole_blocks_and_never_rounds_the_residual_stream(flashinfer, products):
    check_linear(flashinfer, flashinfer.pack(in_blocks(2 * BLOCK, 2 * BLOCK)[16 : 16 + BLOCK], BF16), ROWS)
    check_linear(flashinfer, flashinfer.pack(in_blocks(BLOCK, DEEP), BF16), ROWS, has_residual=True)
    assert not products


def test_what_a_library_would_refuse_or_round_stays_with_triton(kernels, products):
    def suits(weight, rows=ROWS, dtype=BF16, out_dtype=BF16, adapt=lambda packed: packed):
        return kernels._block_fp8.suits(rows, adapt(kernels.pack(weight, dtype)), out_dtype)

    whole = in_blocks(BLOCK, 2 * BLOCK)
    assert suits(whole)
    assert not suits(whole, rows=MOST_TRITON_ROWS)
    assert not suits(whole, dtype=F32) and not suits(whole, out_dtype=F16) and not suits(whole, out_dtype=F32)
    assert not suits(whole, adapt=kernels.as_lm_head)
    assert not suits(whole[:40]) and not suits(in_blocks(BLOCK, 2 * BLOCK + 64))
    assert not suits(in_blocks(BLOCK, 3 * BLOCK).columns(range(64, 64 + 2 * BLOCK)))
    assert not suits(random_quantized("int8 by row", BLOCK, 2 * BLOCK))


def test_cublas_is_chosen_on_hopper_from_cuda_12_9_on():
    gpus = [(89, (13, 0)), (90, (12, 8)), (90, (12, 9)), (90, (13, 0)), (100, (13, 0))]
    targets = [replace(NATIVE, capability=capability, cuda_version=version) for capability, version in gpus]
    assert [TritonKernels(target, BF16)._block_fp8 is not None for target in targets] == [0, 0, 1, 1, 0]


def test_experts_stack_whether_or_not_each_is_made_of_blocks(cublas):
    weights = random_quantized("fp8 by block", BLOCK, 2 * BLOCK), in_blocks(BLOCK, 2 * BLOCK)
    assert cublas.moe.stack_weights((cublas.pack(weight, BF16) for weight in weights), 2).block_scales is None


@pytest.mark.matrix
def test_the_start_up_check_meets_the_library_however_wide_the_layer(kernels, products, monkeypatch):
    def check(packed):
        checker = KernelChecker(kernels, BF16, BF16, 16, sizes)
        KernelChecks(checker).linear(torch.empty(1, packed.in_features, dtype=BF16, device="meta"), packed)

    monkeypatch.setattr("pdserve.runner.kernel_check.dense.MAX_RESULTS", 1)
    monkeypatch.setattr(block_fp8, "MAX_MEDIUM_ROWS", ROWS - 1)
    sizes = gpu_sizes(0, 300) if ON_GPU else replace(gpu_sizes(0, 300), quantized_rows=(ROWS,))
    packed = kernels.pack(in_blocks(2 * BLOCK, 2 * BLOCK), BF16)
    check(packed)
    with pytest.raises(StartupError, match=r"`linear\.fp8_e4m3` differs from its reference"):
        check(replace(packed, block_scales=2 * packed.block_scales))
