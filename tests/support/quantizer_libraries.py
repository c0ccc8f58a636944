"""Quantizes a saved model with ModelOpt, AutoAWQ and AutoRound (for GPTQ), which also dequantize what they wrote.

    python -m tests.support.quantizer_libraries FOLDER

It runs in a process of its own, with .venv/quantizers on the path, since the libraries patch transformers.
"""

import importlib.util
import sys
from functools import partial
from pathlib import Path

import torch

from tests.support.quantize import FORMATS, modelopt_format, round_to_integers, write_quantized


def skip_init(package):
    """Lets a package's modules be imported without its __init__.py, which needs datasets and an old transformers."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight
    return linear


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    dequantized = packed.dequantize(torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}, dequantized


def modelopt_mxfp8(weight):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    packed, scales = MXFP8QTensor.quantize(weight)
    return {"weight": packed._quantized_data, "weight_scale": scales}, packed.dequantize(torch.float32, scale=scales)


def modelopt_fp8(weight, axis=None, block_sizes=None):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scales = FP8QTensor.quantize(weight, axis=axis, block_sizes=block_sizes)
    dequantized = packed.dequantize(torch.float32, scale=scales, block_sizes=block_sizes)
    return {"weight": packed._quantized_data, "weight_scale": scales}, dequantized


def autoawq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    _, scales, zeros, rounded = round_to_integers(weight, 4, 64, symmetric=False)
    layer = WQLinear_GEMM.from_linear(as_linear(rounded), 4, 64, scales=scales.T.float(), zeros=zeros.T)
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64).T


def auto_round_gptq(weight, settings):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    bits, group_size = settings["bits"], settings["group_size"]
    _, scales, zeros, rounded = round_to_integers(weight, bits, group_size, settings["sym"])
    module = qlinear_torch_zp if settings["checkpoint_format"] == "gptq" else qlinear_torch
    layer = module.QuantLinear(bits, group_size, weight.shape[1], len(weight), bias=False, g_idx=True)
    layer.device = "cpu"  # which its exporter sets
    layer.pack(as_linear(rounded), scales.float(), zeros, device="cpu")
    parts = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    return parts, layer.float()(torch.eye(weight.shape[1])).T


LIBRARY_FORMATS = {
    "modelopt-fp8": modelopt_format("FP8", modelopt_fp8),
    "modelopt-fp8-channel": modelopt_format("FP8_PER_CHANNEL_PER_TOKEN", partial(modelopt_fp8, axis=0)),
    "modelopt-fp8-block": modelopt_format("FP8_PB_WO", partial(modelopt_fp8, block_sizes={-1: 128, -2: 128})),
    "modelopt-mxfp8": modelopt_format("MXFP8", modelopt_mxfp8, group_size=32),
    "modelopt-nvfp4": modelopt_format("W4A16_NVFP4", modelopt_nvfp4, group_size=16),
    "awq": FORMATS["awq"]._replace(quantize=autoawq),
    **{
        name: each._replace(quantize=partial(auto_round_gptq, settings=each.settings))
        for name, each in FORMATS.items()
        if name.startswith("gptq")
    },
}

if __name__ == "__main__":
    for package in ("awq", "awq.modules.linear", "auto_round", "auto_round.utils"):
        skip_init(package)
    sys.modules["auto_round.utils"].get_packing_device = torch.device  # all that the layers take from its __init__.py
    for name in LIBRARY_FORMATS:
        write_quantized(Path(sys.argv[1]), name, formats=LIBRARY_FORMATS)
