"""What is particular to Llama 4 and Ministral 3: chunks, published tensor layouts, and settings that are refused."""

import re

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.models.loading.digest import weights_digest
from pdserve.state.layout import CacheGroup
from tests.support.engine import generate, load
from tests.support.families.chunked import CASES, MINISTRAL
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors, fp8_layer, modelopt_nvfp4_layer, write_quantized
from tests.support.quantized_models import quantized_share, save_quantizable
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length) for length in (1, 13, 45)]
STACKS = ("experts.gate_up_proj", "experts.down_proj")
SHAPES = [{"tp": 4, "pp": 2}, {"tp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 2}]


def saved(folder, case):
    family, changes = CASES[case]
    return save_tiny(folder, family, **changes)


@pytest.mark.parametrize(
    "case",
    cases(
        ("llama4_text", {"tp": 2}),
        ("ministral3", {}),
        rest=[*(("llama4 like Maverick", shape) for shape in SHAPES), ("ministral3", SHAPES[0])],
    ),
    ids=str,
)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, shape = case
    oracle = Oracle(saved(tmp_path, name))
    assert_matches(Ranks(tmp_path, **shape), oracle, PROMPTS)


@pytest.mark.matrix
def test_chunked_layers_keep_only_a_window(tmp_path):
    folder = saved(tmp_path, "llama4_text")
    engine = load(folder, max_total_tokens=None, max_running_requests=2, chunked_prefill_size=16)
    layers = {component.state.window: component.layers for component in engine.pool.layout.components}
    assert layers == {13: (0, 2), None: (1,)}
    assert engine.pool.layout.pages[CacheGroup.WINDOW] < 256 // 16
    assert len(generate(engine, [prompt(400)], 20)[0]) == 20


def as_modelopt_stack(name, stack, quantize):
    """ModelOpt quantizes all the experts as one matrix of rows, and stores each part as (expert, in, out) again."""
    experts, _, out_features = stack.shape
    parts, dequantized = quantize(stack.mT.flatten(0, 1))

    def restacked(rows):
        return rows.view(experts, out_features, -1).mT if rows.ndim else rows

    stored = {name if leaf == "weight" else f"{name}_{leaf}": restacked(each) for leaf, each in parts.items()}
    return stored, restacked(dequantized)


def as_modules(name, stack, quantize):
    """llm-compressor gives each expert linear modules of its own."""
    prefix, _, fused = name.rpartition(".")
    modules = ("gate_proj", "up_proj") if fused == "gate_up_proj" else ("down_proj",)
    stored, dequantized = {}, []
    for expert, matrix in enumerate(stack.mT):
        for module, rows in zip(modules, matrix.chunk(len(modules)), strict=True):
            parts, plain = quantize(rows)
            stored |= {f"{prefix}.{expert}.{module}.{leaf}": each for leaf, each in parts.items()}
            dequantized.append(plain)
    return stored, torch.cat(dequantized).view(stack.mT.shape).mT


EXPERT_LAYOUTS = {
    "ct-fp8-channel": (as_modules, lambda weight: fp8_layer(weight, block=(1, None))),
    "modelopt-fp8": (as_modelopt_stack, lambda weight: fp8_layer(weight, form=torch.squeeze)),
    "modelopt-nvfp4": (as_modelopt_stack, modelopt_nvfp4_layer),
}


@pytest.mark.parametrize("name", cases("modelopt-nvfp4", rest=["modelopt-fp8", "ct-fp8-channel"]))
def test_experts_stay_quantized_in_each_published_layout(tmp_path, name):
    folder = save_quantizable(tmp_path / "model", "llama4 like Maverick", intermediate_size_mlp=128)
    quantized, dequantized = write_quantized(folder, name)
    lay_out, quantize = EXPERT_LAYOUTS[name]
    plain_stacks = {}

    def quantize_experts(tensors):
        for key in [key for key in tensors if key.endswith(STACKS)]:
            stored, plain_stacks[key] = lay_out(key, tensors.pop(key), quantize)
            tensors |= stored
        return tensors

    edit_tensors(quantized, quantize_experts)
    edit_tensors(dequantized, lambda tensors: tensors | plain_stacks)
    assert len(plain_stacks) == 2
    split, whole = Ranks(quantized, tp=4, ep=2), Ranks(quantized, "reference")
    assert_matches(split, Oracle(dequantized), PROMPTS)
    assert quantized_share(whole.models[0]) > 0.7
    assert len({weights_digest(model.digests for model in ranks.models) for ranks in (split, whole)}) == 1


@pytest.mark.matrix
def test_ministral_loads_from_mistrals_own_fp8(tmp_path):
    folder = save_quantizable(tmp_path / "model", "ministral3 in mistral3, with a window")
    quantized, dequantized = write_quantized(folder, "fp8-tensor")

    def renamed(name):
        return name.replace("weight_scale", "weight_scale_inv").replace("input_scale", "activation_scale")

    edit_tensors(quantized, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})
    settings = {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
    edit_config(quantized, quantization_config=settings)
    assert_matches(Ranks(quantized, tp=2), Oracle(dequantized), PROMPTS)


REFUSED = [
    ("llama4_text", {"attention_chunk_size": 0}, "attention_chunk_size must be at least 1"),
    ("llama4_text", {"floor_scale": 0}, "floor_scale must be at least 1"),
    ("llama4_text", {"no_rope_layers": [1, 0]}, "no_rope_layers must have an entry for each"),
    ("llama4_text", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention' is not supported"),
    ("llama4_text", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
    ("ministral3", {"layer_types": ["full_attention"] * 3, "sliding_window": 8}, "does not go with sliding_window 8"),
    (
        "ministral3",
        {"rope_parameters": MINISTRAL["rope_parameters"] | {"llama_4_scaling_beta": "high"}},
        "llama_4_scaling_beta must be a number",
    ),
]


@pytest.mark.parametrize("case", cases(REFUSED[0], rest=REFUSED[1:]), ids=lambda case: case[2])
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, case):
    name, changes, message = case
    edit_config(saved(tmp_path, name), **changes)
    with pytest.raises(StartupError, match=re.escape(message)):
        Ranks(tmp_path, "reference")
