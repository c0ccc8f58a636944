"""Quantized checkpoints, against what transformers dequantizes them to."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from pdserve.errors import StartupError
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.digest import weights_digest
from pdserve.models.loading.hub import locate_model
from tests.support.families import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors, fp8, mxfp4
from tests.support.ranks import Ranks, assert_matches

BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 24]}
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
PROMPTS = [prompt(9), prompt(30)]


def checkpoint(folder, quantization, **tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(folder)


def assert_any_shard_matches(stored, expected):
    edges = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in expected.shape]

    @settings(max_examples=20)
    @given(st.tuples(*edges), st.integers(0, expected.ndim))
    def check(pairs, axes):
        cuts = [range(*sorted(pair)) for pair in pairs[:axes]]
        ours = stored.read("w", tuple(expected.shape), *cuts)
        assert torch.equal(ours.float(), expected[tuple(slice(cut.start, cut.stop) for cut in cuts)])

    check()
    assert (stored.sizes, stored.dtype) == ({"w": expected.numel()}, "bfloat16")


@pytest.mark.parametrize(
    ("quantization", "shape", "block", "name", "form"),
    [
        (BLOCKS, (1100, 50), (16, 24), "w_scale_inv", torch.clone),
        (BLOCKS, (3, 40, 50), (16, 24), "w_scale_inv", torch.clone),
        (BLOCKS | {"scale_fmt": "ue8m0"}, (40, 50), (16, 24), "w_scale_inv", torch.clone),
        (BLOCKS | {"scale_fmt": "ue8m0"}, (40, 50), (16, 24), "w_scale_inv", lambda s: s.view(torch.float8_e8m0fnu)),
        (BLOCKS | {"weight_block_size": None}, (3, 40, 50), (40, 50), "w_scale_inv", torch.clone),
        ({"quant_method": "fp8", "activation_scheme": "static"}, (40, 50), (40, 50), "w_scale", torch.squeeze),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (40, 50), (1, 50), "w_scale", torch.flatten),
        ({"quant_algo": "FP8_PB_WO"}, (300, 256), (128, 128), "w_scale", lambda s: s[:, None, :, None]),
    ],
    ids=["ragged", "stacked", "exponent bytes", "e8m0", "by expert", "by tensor", "by row", "modelopt blocks"],
)
def test_any_shard_of_an_fp8_weight_dequantizes_exactly(tmp_path, quantization, shape, block, name, form):
    torch.manual_seed(0)
    values, scales, expected = fp8(torch.randn(shape), block, "scale_fmt" in quantization)
    assert_any_shard_matches(checkpoint(tmp_path, quantization, w=values, **{name: form(scales)}), expected)


def test_any_shard_of_an_mxfp4_weight_dequantizes_exactly(tmp_path):
    torch.manual_seed(0)
    blocks, scales, expected = mxfp4(3, 96, 10)
    assert_any_shard_matches(
        checkpoint(tmp_path, {"quant_method": "mxfp4"}, w_blocks=blocks, w_scales=scales), expected
    )


@pytest.mark.parametrize(("power", "dtype"), [(0, "float16"), (17, "bfloat16"), (-26, "bfloat16")])
def test_fp8_weights_beside_float16_tensors_get_float16_only_if_it_has_the_range(tmp_path, power, dtype):
    torch.manual_seed(0)
    values, scales, _ = fp8(torch.randn(40, 50) * 2.0**power, (16, 24))
    assert checkpoint(tmp_path, BLOCKS, w=values, w_scale_inv=scales, norm=torch.ones(40).half()).dtype == dtype


def quantized_copy(folder, quantize):
    """Leaves `folder` with the dequantized weights. `quantize` gives a weight's stored tensors and its value."""
    copy, stored = shutil.copytree(folder, folder.with_name("quantized")), {}

    def dequantize(tensors):
        for name, tensor in tensors.items():
            parts, tensors[name] = quantize(name, tensor) or ({name: tensor}, tensor)
            stored.update(parts)
        return tensors

    edit_tensors(folder, dequantize)
    edit_tensors(copy, lambda _: stored)
    return copy


def assert_serves_as(quantized, plain):
    split, whole = Ranks(locate_model(str(quantized)), tp=2, pp=2), Ranks(quantized)
    assert_matches(split, Oracle(plain), PROMPTS)
    assert weights_digest(model.digests for model in split.models) == weights_digest([whole.models[0].digests])


@pytest.mark.parametrize("family", cases("qwen3", rest=["deepseek_v3", "qwen3_moe", "qwen3_next"]))
def test_a_block_scaled_model_equals_its_dequantized_form(tmp_path, family):
    def quantize(name, weight):
        if "_proj" in name and weight.ndim == 2:
            values, scales, dequantized = fp8(weight, (16, 24))
            return {name: values, f"{name}_scale_inv": scales}, dequantized
        return None

    copy = quantized_copy(save_tiny(tmp_path / "plain", family, **CASES[family][1]), quantize)
    edit_config(copy, quantization_config=BLOCKS)
    assert_serves_as(copy, tmp_path / "plain")


@pytest.mark.parametrize("declared_in", cases("hf_quant_config.json", rest=["config.json"]))
def test_a_modelopt_model_equals_its_dequantized_form(tmp_path, declared_in):
    def quantize(name, weight):
        if "_proj" not in name or "layers.0" in name:
            return None
        (values, scale, dequantized), module = fp8(weight, weight.shape), name.removesuffix(".weight")
        unused = {f"{module}.{kind}_scale": torch.tensor(3.0) for kind in ("input", "k")}
        return {name: values, f"{name}_scale": scale.squeeze(), **unused}, dequantized

    copy = quantized_copy(save_tiny(tmp_path / "plain", "llama"), quantize)
    if declared_in == "config.json":
        edit_config(copy, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]})
    else:
        (copy / declared_in).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": MODELOPT}))
    assert_serves_as(copy, tmp_path / "plain")


def test_gpt_oss_in_mxfp4_equals_its_dequantized_form(tmp_path):
    def quantize(name, weight):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks, scales, dequantized = mxfp4(*weight.shape)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, dequantized
        return None

    sizes = {"hidden_size": 64, "intermediate_size": 96}  # two ranks cut a group of 32
    copy = quantized_copy(save_tiny(tmp_path / "plain", "gpt_oss", **CASES["gpt_oss"][1] | sizes), quantize)
    edit_config(copy, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert_serves_as(copy, tmp_path / "plain")


VALUES, ONE = torch.ones(32, 48).to(torch.float8_e4m3fn), torch.ones(1)


@pytest.mark.parametrize(
    ("quantization", "tensors", "cause"),
    [
        ({"bits": 4, "group_size": 64}, {}, "quant_method None"),
        (BLOCKS | {"expert_dtype": "fp4"}, {}, "expert_dtype 'fp4'"),
        (BLOCKS | {"weight_block_size": [0, 1]}, {}, "weight_block_size must be"),
        (BLOCKS, {"w": VALUES}, "F8_E4M3 without scales"),
        (BLOCKS, {"w": VALUES.bfloat16(), "w_scale_inv": ONE}, "BF16 with scales"),
        (BLOCKS, {"w": VALUES.view(torch.int8), "w_scale_inv": ONE}, "I8 with scales"),
        (BLOCKS, {"w": VALUES, "w_scale_inv": torch.ones(2, 3)}, "does not suit"),
        (BLOCKS, {"w": VALUES, "w_scale": ONE, "pre_quant_scale": torch.ones(48)}, "pre_quant_scale"),
        (None, {"w": VALUES, "w_scale_inv": ONE}, "declare no quantization"),
        ({"quant_method": "mxfp4"}, {"w_blocks": VALUES.view(torch.uint8), "w_scales": ONE}, "not MXFP4"),
    ],
)
def test_what_cannot_be_dequantized_is_refused_by_name(tmp_path, quantization, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        checkpoint(tmp_path, quantization, **tensors).read("w", (32, 48))
