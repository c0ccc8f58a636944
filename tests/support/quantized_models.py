"""Small models of every family at sizes that quantize, and what --quantization should turn their weights into."""

import re
import shutil

import torch

from pdserve.kernels.weights import PackedWeight
from pdserve.layers.model import find_parts
from pdserve.models.quantization.online import quantize
from tests.support.families import CASES
from tests.support.models import save_tiny
from tests.support.quantize import edit_tensors

SIZES = {
    "hidden_size": 64,
    "initializer_range": 0.1,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 192),  # two ranks get unequal numbers of groups
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 64),
    "moe_shared_expert_intermediate_size": 64,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 64),
    **dict.fromkeys(("head_dim", "v_head_dim", "mamba_d_head", "mamba_head_dim", "linear_value_head_dim"), 16),
    "mamba_d_ssm": 128,
}
NEVER_QUANTIZED = re.compile(
    r"\.(gate|router|router\.layer|conv1d|kv_b_proj|weights_proj|shared_expert_gate|compressor)\.|(bias|_fn)$"
)
EMBEDDING = re.compile(r"embed|wte|wpe|head\.weight")


def save_quantizable(folder, case, **changes):
    """A case of `CASES`, whose matrices have a multiple of 64 columns."""
    family, fields = CASES[case]
    always = {"hidden_size", "initializer_range"} | ({"intermediate_size"} if family != "gpt2" else set())
    sizes = {name: size for name, size in SIZES.items() if name in always or fields.get(name)}
    return save_tiny(folder, family, **fields | sizes | changes)


def quantized_on_load(folder, method):
    """A copy of a saved model, in which each matrix that `method` covers has been quantized whole and dequantized."""

    def round_trip(name, tensor):
        if not tensor.is_floating_point():
            return tensor
        if tensor.ndim < 2 or NEVER_QUANTIZED.search(name):
            return tensor.float()
        is_transposed = ".c_" in name or (is_gpt_oss and ".experts." in name) or ".feed_forward.experts." in name
        matrices = tensor.mT if is_transposed else tensor
        weight = quantize(matrices.flatten(0, -2), method, is_embedding=bool(EMBEDDING.search(name)))
        matrices = weight.dequantize().view(matrices.shape)
        return matrices.mT if is_transposed else matrices

    is_gpt_oss = "gpt_oss" in (folder / "config.json").read_text()
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-{method}"))
    edit_tensors(copy, lambda tensors: {name: round_trip(name, tensor) for name, tensor in tensors.items()})
    return copy


def quantized_share(model):
    """The part of a loaded shard's matrices, by their numbers of weights, that is held quantized."""
    decoder = model.decoder
    counts = torch.zeros(2)
    for packed in find_parts((decoder.embedding, *decoder.layers.values(), decoder.lm_head), PackedWeight):
        counts[int(packed.scheme is not None)] += packed.in_features * packed.out_features
    return float(counts[1] / counts.sum())
