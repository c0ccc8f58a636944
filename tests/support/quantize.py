"""Quantizes a saved checkpoint in place, in the forms that publishers use."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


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
