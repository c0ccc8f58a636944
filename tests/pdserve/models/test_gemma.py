"""Gemma 2 and Gemma 4 against transformers, and what is Gemma 4's own: shared KV caches and per-layer embeddings."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from pdserve.errors import StartupError
from pdserve.layers.model import find_parts
from pdserve.layers.moe import MoE
from pdserve.models import loader
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.digest import weights_digest
from pdserve.models.loading.fp8_cache import fp8_scales, with_fp8_cache
from pdserve.models.loading.size_estimate import estimate_bytes
from pdserve.models.loading.stages import pipeline_stages
from tests.support.engine import generate, load
from tests.support.families.gemma import CASES, FULL, WINDOW, layers
from tests.support.kv_scales import add_kv_scales
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors, pack_words, round_to_integers, write_quantized
from tests.support.quantized_models import quantized_on_load, save_quantizable
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length) for length in (1, 9, 45)]
SHARED = "gemma4 with shared KV and per-layer inputs"
DENSE = "gemma4 without experts, with biases"


def saved(folder, case, **changes):
    family, fields = CASES[case]
    return save_tiny(folder, family, **fields | changes)


def digest(ranks):
    return weights_digest(model.digests for model in ranks.models)


@pytest.mark.parametrize(
    "case",
    cases(
        ("gemma4_text", "cpu", {"tp": 2, "ep": 2}),
        (SHARED, "cpu", {"tp": 2, "pp": 2}),
        rest=[
            *((name, "reference", {}) for name in CASES),
            ("gemma2", "cpu", {"tp": 4, "pp": 2}),
            (DENSE, "cpu", {"tp": 4, "pp": 2}),
            (SHARED, "cpu", {"pp": 3}),
            (SHARED, "cpu", {"tp": 4}),
            ("gemma4_text", "cpu", {"tp": 2, "dp": 2, "ep": 2}),
            ("gemma4_text", "cpu", {"dp": 2, "pp": 2}),
        ],
    ),
    ids=str,
)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, kernels, shape = case
    oracle = Oracle(saved(tmp_path, name))
    assert_matches(Ranks(tmp_path, kernels, **shape), oracle, PROMPTS)


@pytest.mark.matrix
def test_the_last_layer_may_share_a_cache_without_per_layer_inputs_and_beside_experts(tmp_path):
    oracle = Oracle(saved(tmp_path, "gemma4_text", num_kv_shared_layers=2, attention_bias=True))
    assert_matches(Ranks(tmp_path, tp=2), oracle, PROMPTS)


def test_a_layer_that_shares_a_cache_keeps_none_and_its_unused_weights_take_no_room(tmp_path):
    def add_unused(tensors):  # as the published files have them
        names = (f"model.layers.{layer}.self_attn.{side}_proj.weight" for layer in (4, 5) for side in "kv")
        return tensors | {name: torch.zeros(2000, 72) for name in names}

    edit_tensors(saved(tmp_path, SHARED), add_unused)
    ranks = Ranks(tmp_path, "reference", tp=2, pp=2)
    kept = {(each.state.name, each.state.dim): each.layers for each in ranks.layout.components}
    assert kept == {("window", 16): (0, 2), ("attention", 32): (1, 3)}
    assert ranks.layout.stages == (0, 2)
    for parallel, model in zip(ranks.places, ranks.models, strict=True):
        estimate = estimate_bytes(Checkpoint(tmp_path), read_config(tmp_path), parallel, torch.float32, None)
        assert estimate == pytest.approx(model.nbytes, rel=0.02)
    assert digest(ranks) == digest(Ranks(tmp_path, "reference"))


@pytest.mark.parametrize(
    ("num_shared", "pp_size", "lengths"),
    [(20, 1, [35]), (20, 2, [13, 22]), (20, 3, [6, 7, 22]), (5, 2, [17, 18]), (0, 3, [11, 12, 12])],
)
def test_the_last_stage_holds_every_layer_that_shares_or_is_shared(num_shared, pp_size, lengths):
    config = layers(*[WINDOW, WINDOW, WINDOW, WINDOW, FULL] * 7) | {"num_kv_shared_layers": num_shared}
    stages = pipeline_stages(config, pp_size)
    assert [len(stage) for stage in stages] == lengths
    assert [layer for stage in stages for layer in stage] == list(range(35))


def test_a_pipeline_that_would_part_shared_layers_is_refused():
    with pytest.raises(StartupError, match=r"--pp-size can be at most 3 .* layers 2 to 5 share"):
        pipeline_stages(CASES[SHARED][1], 4)


@pytest.fixture(scope="module")
def shared_config(tmp_path_factory):
    return (saved(tmp_path_factory.mktemp("gemma4"), SHARED) / "config.json").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation 'silu'"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers 6"),
        ({"num_kv_shared_layers": 5}, "leaves no full_attention layer"),
        ({"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"intermediate_size": 64}}}, "intermediate_size in per_layer_config"),
        ({"enable_moe_block": True}, "enable_moe_block, but no num_experts"),
        ({"num_experts": 4}, "num_experts, but not enable_moe_block"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, shared_config, changes, message):
    (tmp_path / "config.json").write_text(shared_config)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        load(tmp_path, load_format="dummy")


@pytest.mark.matrix
@pytest.mark.parametrize("case", [SHARED, "gemma4_text"])
def test_random_weights_give_finite_answers(tmp_path, case):
    (saved(tmp_path, case) / "model.safetensors").unlink()
    (tokens,) = generate(load(tmp_path, load_format="dummy", kv_cache_dtype="fp8"), [prompt(20)], 4)
    assert all(-20 < token.logprob < 0 for token in tokens)


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["int4", "fp8"])
def test_per_layer_tables_are_quantized_as_the_one_tensor_that_holds_them(tmp_path, method):
    folder = save_quantizable(tmp_path / "model", SHARED)
    ranks = Ranks(folder, tp=2, pp=2, quantization=method)
    assert_matches(ranks, Oracle(quantized_on_load(folder, method)), PROMPTS)
    assert digest(ranks) == digest(Ranks(folder, "reference", quantization=method))


@pytest.mark.matrix
@pytest.mark.parametrize("case", [SHARED, DENSE])
def test_a_checkpoint_s_kv_scales_change_no_bit_of_a_float32_answer(tmp_path, monkeypatch, case):
    """Each layer has other scales, so one that shares a cache must take those of the layer that wrote it."""
    folder = add_kv_scales(saved(tmp_path, case))
    plain = load(folder, dtype="float32")
    assert fp8_scales(plain.model.decoder)
    build_decoder = loader.build_decoder
    monkeypatch.setattr(loader, "build_decoder", lambda *arguments: with_fp8_cache(build_decoder(*arguments)))
    assert generate(load(folder, dtype="float32"), [prompt(20)], 3) == generate(plain, [prompt(20)], 3)


def unstack_experts(tensors):
    for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        prefix, _, kind = name.rpartition(".")
        modules = ("down_proj",) if kind == "down_proj" else ("gate_proj", "up_proj")
        for expert, matrix in enumerate(tensors.pop(name)):
            for module, part in zip(modules, matrix.chunk(len(modules)), strict=True):
                tensors[f"{prefix}.{expert}.{module}.weight"] = part.clone()
    return tensors


@pytest.mark.matrix
def test_experts_may_be_stored_one_by_one_and_in_nvfp4(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    folder = save_tiny(tmp_path / "model", "gemma4", **CASES["gemma4_text"][1] | sizes)
    oracle = Oracle(folder)
    edit_tensors(folder, unstack_experts)
    assert "model.language_model.layers.0.experts.7.up_proj.weight" in load_file(folder / "model.safetensors")
    assert_matches(Ranks(folder, tp=2), oracle, PROMPTS)

    quantized, dequantized = (Ranks(each) for each in write_quantized(folder, "modelopt-nvfp4"))
    assert all(moe.down.scheme for moe in find_parts(quantized.models[0].decoder.weights, MoE))
    torch.testing.assert_close(quantized.logprobs(PROMPTS), dequantized.logprobs(PROMPTS), atol=1e-3, rtol=0)


@pytest.mark.matrix
def test_experts_may_be_stored_under_vllm_s_name_for_them(tmp_path):
    oracle = Oracle(save_tiny(tmp_path, "gemma4", **CASES["gemma4_text"][1]))

    def rename(tensors):
        return {name.replace(".experts.", ".moe.experts."): each for name, each in unstack_experts(tensors).items()}

    edit_tensors(tmp_path, rename)
    assert_matches(Ranks(tmp_path), oracle, PROMPTS)


@pytest.mark.matrix
def test_stacked_experts_may_be_packed_integers(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64}
    plain = save_tiny(tmp_path / "plain", "gemma4", **CASES["gemma4_text"][1] | sizes)
    packed = shutil.copytree(plain, tmp_path / "packed")
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        experts = [round_to_integers(matrix, 4, 32, symmetric=True) for matrix in stored.pop(name)]
        values, scales, _, tensors[name] = map(torch.stack, zip(*experts, strict=True))
        stored |= {f"{name}_packed": pack_words(values, 4), f"{name}_scale": scales}
    edit_tensors(plain, lambda _: tensors)
    edit_tensors(packed, lambda _: stored)
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    declaration = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}}
    edit_config(packed, quantization_config=declaration)
    assert_matches(Ranks(packed, tp=2), Oracle(plain), PROMPTS)


@pytest.mark.matrix
def test_the_unified_wrapper_passes_text_through(tmp_path):
    oracle = Oracle(save_tiny(tmp_path, "gemma4_unified", **CASES["gemma4_unified_text"][1]))
    assert_matches(Ranks(tmp_path, tp=2), oracle, PROMPTS)
