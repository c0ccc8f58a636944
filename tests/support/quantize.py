"""Writes quantized checkpoints in the forms that publishers use, each beside its dequantized form.

compressed-tensors writes and dequantizes its own formats, and transformers dequantizes FP8 and MXFP4. The writers for
ModelOpt, AWQ and GPTQ here follow those layouts; `quantizer_libraries.py` has the same formats from their libraries.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

QUANTIZABLE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "initializer_range": 0.1}
"""Changes for `save_tiny` with which every format quantizes every linear layer, and two ranks can share each."""
LINEAR = re.compile(r"\.\d+\..*(proj\w*|\.w[123]|c_attn|c_fc|\.w[qko]\w*)\.weight$")
STACKED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Format(NamedTuple):
    settings: dict
    quantize: Callable  # gives a matrix's tensors, by their names in its module, and what they dequantize to
    multiple: int = 32  # a matrix whose columns are not a multiple of this stays as it is
    declared_in: str = "config.json"


def write_quantized(folder, name, *, kv_scales=None, also=(), formats=None):
    """Two new folders beside a saved model's: the model in one of the `FORMATS`, and that dequantized to float32.

    `kv_scales` is a pair for every attention layer. `also` names more weights to quantize, such as "lm_head.weight".
    """
    settings, quantize, multiple, declared_in = (formats or FORMATS)[name]
    quantized = shutil.copytree(folder, folder.with_name(f"{folder.name}-{name}"))
    dequantized = shutil.copytree(folder, folder.with_name(f"{folder.name}-{name}-dequantized"))
    is_gpt2 = json.loads((folder / "config.json").read_text()).get("model_type") == "gpt2"
    transposes = is_gpt2 and settings.get("quant_method") in ("awq", "gptq")
    stored, plain = {}, {}
    torch.manual_seed(0)
    for key, tensor in load_file(folder / "model.safetensors").items():
        parts = {key: tensor}
        module = key.removesuffix(".weight")
        is_linear = tensor.ndim == 2 and (LINEAR.search(key) or key in also)
        if name == "mxfp4" and key.endswith(STACKED_EXPERTS):
            blocks, scales, tensor = mxfp4(*tensor.shape)
            parts = {f"{key}_blocks": blocks, f"{key}_scales": scales}
        elif quantize and is_linear and len(tensor) % 8 == 0 and tensor.shape[1] % multiple == 0:
            leaves, tensor = quantize(tensor.float().T if transposes else tensor.float())
            tensor = tensor.T if transposes else tensor
            parts = {f"{module}.{leaf}": each for leaf, each in leaves.items()}
        if kv_scales and key.endswith(("self_attn.o_proj.weight", "mixer.o_proj.weight")):
            attention = module.removesuffix(".o_proj")
            parts[f"{attention}.k_scale"], parts[f"{attention}.v_scale"] = map(torch.tensor, kv_scales)
        stored |= parts
        plain[key] = tensor.float() if tensor.is_floating_point() else tensor
    assert any(each.itemsize == 1 or each.dtype is torch.int32 for each in stored.values()), "no layer suits it"

    edit_tensors(quantized, lambda _: stored)
    edit_tensors(dequantized, lambda _: plain)
    if declared_in == "config.json":
        edit_config(quantized, quantization_config=settings)
    else:
        (quantized / declared_in).write_text(json.dumps(settings))
    return quantized, dequantized


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def fp8(weight, block, exponents=False):
    """The values, their scales, and what transformers dequantizes them to. It takes whole blocks: edges are padded."""
    *_, rows, columns = weight.shape
    padded = functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    tiles = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    scales = tiles.abs().amax((-3, -1)) / 448
    scales *= 1 + 7 * torch.rand_like(scales)  # or those of random weights would all be alike
    if exponents:
        scales = scales.log2().ceil().exp2()
    values = (tiles / scales[..., None, :, None]).view(padded.shape).to(torch.float8_e4m3fn)
    if exponents:
        scales = (scales.log2() + 127).to(torch.uint8)
    dequantized = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    return values[..., :rows, :columns], scales, dequantized[..., :rows, :columns]


def mxfp4(experts, inputs, outputs):
    """Random blocks and scales, and what transformers dequantizes them to."""
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def fp8_layer(weight, block=(None, None), scale_name="weight_scale", form=torch.clone, exponents=False):
    """A side of None is the whole matrix's. `form` gives the scales the shape that an exporter does."""
    sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
    values, scales, dequantized = fp8(weight, sides, exponents)
    return {"weight": values, scale_name: form(scales), "input_scale": torch.tensor(3.0)}, dequantized


def modelopt_nvfp4_layer(weight):
    groups = weight.unflatten(1, (-1, 16))
    global_scale = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * global_scale)).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * global_scale
    codes = ((groups / steps)[..., None] - FP4_VALUES).abs().argmin(-1)
    values = pack_words(codes.flatten(1), 4).view(torch.uint8)
    parts = {"weight": values, "weight_scale": scales, "weight_scale_2": global_scale, "input_scale": torch.tensor(3.0)}
    return parts, (FP4_VALUES[codes] * steps).flatten(1)


def modelopt_mixed_layer(weight):
    """NVFP4 for a matrix with more rows than columns, and FP8 for the others."""
    return modelopt_nvfp4_layer(weight) if len(weight) > weight.shape[1] else fp8_layer(weight, form=torch.squeeze)


def pack_words(fields, bits):
    """Unsigned fields along the last dimension as 32-bit words, lowest first."""
    shifted = fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def round_to_integers(weight, bits, group_size, symmetric):
    """Unsigned values, with each group's float16 scale and zero, and what they dequantize to."""
    top = 2**bits - 1
    groups = weight.unflatten(1, (-1, weight.shape[1] if group_size == -1 else group_size))
    low, high = groups.aminmax(dim=2)
    scales = ((2 * groups.abs().amax(2) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    values = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    return values.flatten(1), scales, zeros, ((values - zeros[..., None]) * scales[..., None]).flatten(1)


def awq_layer(weight, group_size):
    def pack(fields):
        return pack_words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    values, scales, zeros, dequantized = round_to_integers(weight, 4, group_size, symmetric=False)
    return {"qweight": pack(values), "qzeros": pack(zeros), "scales": scales.T}, dequantized


def gptq_layer(weight, bits, group_size, sym, checkpoint_format):
    values, scales, zeros, dequantized = round_to_integers(weight, bits, group_size, sym)
    stored_zeros = zeros - 1 if checkpoint_format == "gptq" else zeros
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // (weight.shape[1] // scales.shape[1])
    parts = {"qweight": pack_words(values, bits).T, "qzeros": pack_words(stored_zeros.T, bits), "scales": scales.T}
    return parts | {"g_idx": groups}, dequantized


def compressed_tensors_layer(weight, stored_format, weights):
    """Calibrates as llm-compressor's min-max observer does. The library does the rest."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    rows, columns = weight.shape
    by_strategy = {"tensor": (rows, columns), "block": weights.get("block_structure")}
    height, width = by_strategy.get(weights["strategy"], (1, weights.get("group_size", columns)))
    padded = functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if weights["strategy"] == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    scales, zeros = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    if weights["type"] == "int":
        scales = scales.half().float()
    if weights["strategy"] == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()

    compressor = BaseCompressor.get_value_from_registry(stored_format)
    parts = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
    if stored_format == "nvfp4-pack-quantized":
        # The library dequantizes to bfloat16, which is exact only without the global scale.
        unscaled = compressor.decompress(parts | {"weight_global_scale": torch.ones(1)}, scheme)["weight"]
        return parts, unscaled.float() / parts["weight_global_scale"]
    dequantized = compressor.decompress(parts, scheme)["weight"].float()
    if weights["type"] == "int":
        parts["weight_scale"] = scales.half()
    return parts, dequantized


def compressed_tensors_format(stored_format, number_type, num_bits, strategy, **others):
    weights = {"type": number_type, "num_bits": num_bits, "strategy": strategy, "symmetric": True} | others
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored_format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    return Format(settings, partial(compressed_tensors_layer, stored_format=stored_format, weights=weights))


def modelopt_format(algorithm, quantize, **others):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]} | others
    declaration = {"producer": {"name": "modelopt"}, "quantization": settings}
    return Format(declaration, quantize, declared_in="hf_quant_config.json")


def gptq_format(bits, group_size, sym, checkpoint_format="gptq"):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "checkpoint_format": checkpoint_format}
    return Format(settings | {"quant_method": "gptq", "desc_act": False}, partial(gptq_layer, **settings))


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
MIXED_LAYERS = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
}
EXPONENTS = {"group_size": 32, "scale_dtype": "torch.uint8"}
FORMATS = {
    "fp8-block": Format(
        FP8 | {"weight_block_size": [32, 64]}, partial(fp8_layer, block=(32, 64), scale_name="weight_scale_inv"), 1
    ),
    "fp8-ue8m0": Format(
        FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        partial(fp8_layer, block=(128, 128), scale_name="weight_scale_inv", exponents=True),
        1,
    ),
    "fp8-tensor": Format(FP8 | {"activation_scheme": "static"}, partial(fp8_layer, form=torch.squeeze), 1),
    "fbgemm-fp8": Format({"quant_method": "fbgemm_fp8"}, partial(fp8_layer, block=(1, None)), 1),
    "mxfp4": Format({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, None),  # only gpt-oss's experts
    "modelopt-fp8": modelopt_format("FP8", partial(fp8_layer, form=torch.squeeze)),
    "modelopt-mxfp8": modelopt_format("MXFP8", partial(fp8_layer, block=(1, 32), exponents=True), group_size=32),
    "modelopt-nvfp4": modelopt_format("NVFP4", modelopt_nvfp4_layer, group_size=16),
    "modelopt-mixed": modelopt_format("MIXED_PRECISION", modelopt_mixed_layer, quantized_layers=MIXED_LAYERS),
    "ct-fp8-tensor": compressed_tensors_format("float-quantized", "float", 8, "tensor"),
    "ct-fp8-channel": compressed_tensors_format("float-quantized", "float", 8, "channel"),
    "ct-fp8-block": compressed_tensors_format("float-quantized", "float", 8, "block", block_structure=[16, 64]),
    "ct-w8a8": compressed_tensors_format("int-quantized", "int", 8, "channel"),
    "ct-w8a8-asymmetric": compressed_tensors_format("int-quantized", "int", 8, "channel", symmetric=False),
    "ct-w8a16": compressed_tensors_format("pack-quantized", "int", 8, "channel"),
    "ct-w8a16-asymmetric": compressed_tensors_format(
        "pack-quantized", "int", 8, "group", group_size=32, symmetric=False
    ),
    "ct-w4a16": compressed_tensors_format("pack-quantized", "int", 4, "group", group_size=32),
    "ct-w4a16-channel": compressed_tensors_format("pack-quantized", "int", 4, "channel"),
    "ct-w4a16-asymmetric": compressed_tensors_format(
        "pack-quantized", "int", 4, "group", group_size=32, symmetric=False
    ),
    "ct-nvfp4": compressed_tensors_format(
        "nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
    ),
    "ct-mxfp4": compressed_tensors_format("mxfp4-pack-quantized", "float", 4, "group", **EXPONENTS),
    "ct-mxfp8": compressed_tensors_format("mxfp8-quantized", "float", 8, "group", **EXPONENTS),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        partial(awq_layer, group_size=64),
        64,
    ),
    "gptq": gptq_format(4, 32, sym=True),
    "gptq-asymmetric": gptq_format(4, 32, sym=False),
    "gptq-v2": gptq_format(4, 32, sym=False, checkpoint_format="gptq_v2"),
    "gptq-8bit": gptq_format(8, 32, sym=True),
    "gptq-8bit-rows": gptq_format(8, -1, sym=False),
}
