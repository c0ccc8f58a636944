"""The libraries' matmuls for block FP8, without a GPU. Each runs its library's own checks, then reads raw memory."""

import torch
from torch.nn import functional

from tests.support.signatures import bind, definitions
from tests.support.to_device import copy_to_device

BLOCK = 128
_torchs_scaled_mm = functional.scaled_mm


def _in_memory(tensor, rows, columns):
    """What a kernel sees that is given only the tensor's address, and takes it for a row-major matrix."""
    assert tensor.numel() == rows * columns and tensor.data_ptr() % 16 == 0
    return tensor.as_strided((rows, columns), (columns, 1))


def _product(a, b, a_scales, b_scales, dtype):
    """Each side has a row of scales for each of its rows."""
    assert a.dtype is b.dtype is torch.float8_e4m3fn and a_scales.dtype is b_scales.dtype is torch.float32
    a, b = (_in_memory(side, *side.shape).float() for side in (a, b))
    return (a * a_scales.repeat_interleave(BLOCK, 1) @ (b * b_scales.repeat_interleave(BLOCK, 1)).T).to(dtype)


def scaled_mm(mat_a, mat_b, **options):
    """torch checks shapes and strides on meta tensors. The layouts, and the multiple of 8, are cuBLAS's."""
    on_meta = {name: copy_to_device(value, "meta") for name, value in options.items()}
    _torchs_scaled_mm(mat_a.to("meta"), mat_b.to("meta"), **on_meta)
    assert options["scale_recipe_a"] == functional.ScalingType.BlockWise1x128 and not options["use_fast_accum"]
    rows, groups, width = len(mat_a), len(mat_b) // BLOCK, mat_b.shape[1]
    assert rows % 8 == 0
    if options["scale_recipe_b"] == functional.ScalingType.BlockWise128x128:
        by_block = _in_memory(options["scale_b"], width // BLOCK, groups + -groups % 4)
        b_scales = by_block[:, :groups].repeat_interleave(BLOCK, 0)
    else:
        b_scales = _in_memory(options["scale_b"], groups, width).T
    return _product(mat_a, mat_b.T, _in_memory(options["scale_a"], groups, rows).T, b_scales, options["output_dtype"])


def gemm_fp8_nt_groupwise(*arguments, **keywords):
    call = bind("flashinfer.gemm", "gemm_fp8_nt_groupwise", *arguments, **keywords)
    checks = "_check_gemm_fp8_nt_groupwise_problem_size", "_cutlass_gemm_fp8_nt_groupwise_requirement"
    for release in definitions("flashinfer.gemm.gemm_base", *checks, "_validate_fp8_output_dtype"):
        assert all(release[check](*arguments, **keywords) for check in checks)
    assert (call["backend"], call["scale_major_mode"]) == ("cutlass", "MN")
    assert call["scale_granularity_mnk"] == (1, BLOCK, BLOCK)
    (rows, depth), width = call["a"].shape, len(call["b"])
    assert rows % 4 == 0
    a_scales = _in_memory(call["a_scale"], depth // BLOCK, rows).T
    b_scales = _in_memory(call["b_scale"], depth // BLOCK, width // BLOCK).T.repeat_interleave(BLOCK, 0)
    return _product(call["a"], call["b"], a_scales, b_scales, call["out_dtype"])
