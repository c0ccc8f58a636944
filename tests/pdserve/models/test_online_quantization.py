"""The quantizer behind --quantization."""

import os
import subprocess
import sys

import pytest
import torch
import xxhash

from pdserve.errors import StartupError
from pdserve.models.quantization.online import CPU_PIECE, bytes_per_weight, online_scheme, quantize
from tests.support.needs import cases

KINDS = [("int8", False), ("int4", False), ("int4", True), ("fp8", False)]
every_kind = pytest.mark.parametrize(("method", "is_embedding"), KINDS)

DIGESTS = ["fe80eb5ad0e00f43", "79402384800b95c7", "7611c8e047e38c57", "2fc7e23b4f57f113"]
"""Of `digests`. Workers whose numbers differ must not pair, so a change here needs a change of the fingerprint."""


def bell_shaped(rows, columns):
    """Made from integers, since torch's normal numbers depend on the processor."""
    draws = torch.randint(-4096, 4097, (4, rows, columns), generator=torch.Generator().manual_seed(0))
    return (draws.sum(0) * 2.0**-17).bfloat16()


def squared_error(approximate, weight):
    return float((approximate - weight.float()).square().mean())


def as_bytes(quantized):
    return b"".join(each.contiguous().numpy().tobytes() for each in quantized.tensors.values())


def digests():
    weight = bell_shaped(300, 1000)
    return [xxhash.xxh3_64_hexdigest(as_bytes(quantize(weight, method, is_embedding=flag))) for method, flag in KINDS]


@pytest.mark.parametrize(("method", "lowest", "highest"), [("int8", -127, 127), ("int4", -8, 7)])
def test_the_error_is_well_below_that_of_scaling_by_the_largest_number(method, lowest, highest):
    """That is how llama.cpp's Q8_0 and Q4_0 round."""
    weight = bell_shaped(64, 512)
    groups = weight.float().view(-1, 32)
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / lowest).half().float()
    plain = (groups / scales).round().clamp(max=highest) * scales
    assert squared_error(quantize(weight, method).dequantize(), weight) < 0.88 * squared_error(plain, groups)


@every_kind
@pytest.mark.parametrize("width", [1, 33, 70, 128])
def test_any_width_comes_back_close(method, is_embedding, width):
    weight = bell_shaped(20, width)
    quantized = quantize(weight, method, is_embedding=is_embedding)
    assert quantized.scheme == online_scheme(method, is_embedding)
    bound = 0.005 if method == "int8" or is_embedding else 0.12
    assert ((quantized.dequantize() - weight).abs() <= bound * weight.abs().amax(1, keepdim=True)).all()


@every_kind
def test_the_size_is_known_without_the_numbers(method, is_embedding):
    weight = bell_shaped(8, 256)
    real, meta = (quantize(each, method, is_embedding=is_embedding) for each in (weight, weight.to("meta")))
    row_scales = 4 * len(weight) if method == "fp8" else 0
    assert real.nbytes == meta.nbytes == weight.numel() * bytes_per_weight(method, is_embedding) + row_scales


@every_kind
def test_a_shard_gets_the_numbers_of_the_whole(method, is_embedding):
    weight = bell_shaped(3 * CPU_PIECE // 200, 200)
    columns = range(200) if method == "fp8" else range(64, 200)
    whole = quantize(weight, method, is_embedding=is_embedding)
    shard = quantize(weight.T.contiguous().T[7:, columns.start :], method, is_embedding=is_embedding)
    assert as_bytes(shard) == as_bytes(whole[7:].columns(columns))


def test_every_machine_gets_the_same_numbers():
    assert digests() == DIGESTS


@pytest.mark.parametrize("setting", cases(rest=[("default", 1), ("avx2", 3)]))
def test_the_numbers_depend_on_neither_instruction_set_nor_threads(setting):
    capability, threads = setting
    if capability == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    code = f"import torch; torch.set_num_threads({threads}); from {__name__} import digests; print(*digests())"
    variables = os.environ | {"ATEN_CPU_CAPABILITY": capability, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split() == DIGESTS


@every_kind
def test_zeros_stay_zeros_and_groups_of_one_sign_keep_their_ends(method, is_embedding):
    weight = torch.stack([torch.zeros(64), torch.full((64,), 3.0), torch.full((64,), -3.0), torch.eye(64)[5]])
    restored = quantize(weight, method, is_embedding=is_embedding).dequantize()
    torch.testing.assert_close(restored, weight, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("method", "bound"), [("int8", 0.005), ("int4", 0.12)])
def test_weights_of_any_size_lose_no_more_than_a_step_or_than_float16_would(method, bound):
    magnitudes = 2.0 ** torch.arange(-140, 18.1, 0.25)[:, None]
    weight = torch.linspace(-1, 1, 32) * magnitudes
    restored = quantize(weight, method).dequantize()
    assert ((restored - weight).abs() <= bound * magnitudes + 2.0**-24).all()


def test_fp8_takes_the_whole_range_of_bfloat16():
    weight = torch.linspace(-1, 1, 32) * 2.0 ** torch.arange(-115, 128.0)[:, None]
    torch.testing.assert_close(quantize(weight, "fp8").dequantize(), weight, rtol=1 / 16, atol=0)


@pytest.mark.parametrize("method", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_a_number_that_is_not_finite_is_refused(method, number):
    weight = torch.ones(2 * CPU_PIECE // 64, 64)
    weight[-1, -1] = float(number)
    with pytest.raises(StartupError, match=f"up_proj holds {number.lstrip('-')}"):
        quantize(weight, method, name="up_proj")


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_a_number_too_large_for_float16_scales_is_refused(method):
    with pytest.raises(StartupError, match=r"up_proj has numbers as large as 1e\+07.*--quantization fp8"):
        quantize(torch.full((2, 32), -1e7), method, name="up_proj")


@pytest.mark.parametrize("method", ["int8", "int4", "fp8"])
def test_only_a_piece_is_in_float32_at_once(method):
    weight = torch.ones(8 * CPU_PIECE // 256, 256, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        quantize(weight, method)
    assert weight.numel() // 2 <= max(event.self_cpu_memory_usage for event in profile.events()) <= weight.numel()
