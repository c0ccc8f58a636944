"""What is particular to DeepSeek-V4: its files as they are published, and its compressed state."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from pdserve.errors import StartupError
from pdserve.kernels.quantized import ValueType
from pdserve.models.loader import build_on_meta
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.deepseek_v4_files import with_transformers_names
from pdserve.models.loading.digest import weights_digest
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.parallel.parallel_state import ParallelState
from pdserve.state.layout import CacheGroup, StateLayout, components_of
from tests.support.engine import generate, load
from tests.support.families.deepseek_v4 import CASES, CSA, HCA, PUBLISHED_RATES, V4
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import FP8, edit_config, edit_tensors, fp8, modelopt_nvfp4_layer
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(9), prompt(41)]


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("v4"), "deepseek_v4", **V4)


def digest(ranks):
    return weights_digest(model.digests for model in ranks.models)


def write_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | fields))
    return folder


def built_on_meta(folder):
    return build_on_meta(folder, read_config(folder), torch.bfloat16, None, ParallelState())


# The files.


def published_name(saved_name):
    """transformers saves most tensors under DeepSeek's names. These are the rest."""
    name = saved_name.removeprefix("model.").replace("embed_tokens.", "embed.").replace("lm_head.", "head.")
    return name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")


def fp8_blocks(weight):
    values, scales, dequantized = fp8(weight, (32, 32), exponents=True)
    return {"weight": values, "scale": scales.view(torch.float8_e8m0fnu)}, dequantized


def mxfp4_in_signed_bytes(weight):
    rows, columns = weight.shape
    values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    scales = torch.randint(120, 124, (rows, columns // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": values, "scale": scales}, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


BLOCKS = {"quantization_config": FP8 | {"scale_fmt": "ue8m0", "weight_block_size": [32, 32]}}
NVFP4_EXPERTS = {
    "moe_quant_algo": "NVFP4",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in range(3)},
    "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
}
PUBLISHERS = {
    "deepseek-ai": (BLOCKS | {"expert_dtype": "fp4"}, mxfp4_in_signed_bytes, (ValueType.FP4_E2M1, 32)),
    "nvidia": (
        {"expert_dtype": "fp4", "quantization_config": BLOCKS["quantization_config"] | NVFP4_EXPERTS},
        modelopt_nvfp4_layer,
        (ValueType.FP4_E2M1, 16),
    ),
    "sgl-project": (BLOCKS | {"model_type": "deepseek_ref"}, fp8_blocks, (ValueType.FP8_E4M3, 32)),
}
"""Each one's changes to the config, how it quantizes a routed expert, and the scheme that this is read into."""
IN_FP8_BLOCKS = re.compile(r"(\.w[qo]_[ab]|\.attn\.wkv|\.shared_experts\.w\d)\.weight$")


def write_published(folder, publisher):
    """A checkpoint in a publisher's form, and the same numbers as transformers saves them."""
    changes, quantize_expert, _ = PUBLISHERS[publisher]
    sizes = {"hidden_size": 64, "q_lora_rank": 32, "intermediate_size": 64, "moe_intermediate_size": 64}
    plain = save_tiny(folder / "plain", "deepseek_v4", **V4 | sizes)
    published = shutil.copytree(plain, folder / "published")
    tensors = load_file(plain / "model.safetensors")
    stored = {"mtp.0.attn.wq_a.weight": torch.zeros(2, 2, dtype=torch.int8)}
    for key, tensor in tensors.items():
        name = published_name(key)
        quantize = quantize_expert if ".experts." in name else fp8_blocks if IN_FP8_BLOCKS.search(name) else None
        if quantize is None:
            stored[name] = tensor
            continue
        parts, tensors[key] = quantize(tensor)
        stored |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
    edit_tensors(published, lambda _: stored)
    edit_tensors(plain, lambda _: tensors)
    edit_config(published, **changes)
    return published, plain


@pytest.mark.parametrize("publisher", cases("deepseek-ai", rest=["nvidia", "sgl-project"]))
def test_a_published_checkpoint_stays_quantized_and_equals_transformers(tmp_path, caplog, publisher):
    published, plain = write_published(tmp_path, publisher)
    assert_matches(Ranks(published, tp=2), Oracle(plain), PROMPTS)
    assert "dequantizing" not in caplog.text

    *_, expert_scheme = PUBLISHERS[publisher]
    real, random = Checkpoint(published), DummyCheckpoint(torch.device("cpu"), published)
    for module, shape, scheme in [
        ("mlp.experts.0.w2", (64, 64), expert_scheme),
        ("mlp.shared_experts.down_proj", (64, 64), (ValueType.FP8_E4M3, 32)),
        ("self_attn.o_a_proj", (64, 64), (ValueType.FP8_E4M3, 32)),
    ]:
        assert [each.read_weight(f"layers.1.{module}.weight", shape).scheme for each in (real, random)] == [scheme] * 2


@pytest.mark.matrix
def test_fp4_experts_load_without_an_expert_dtype_but_not_against_one(tmp_path):
    published, _ = write_published(tmp_path, "deepseek-ai")
    edit_config(published, expert_dtype=None)
    assert Checkpoint(published).group_size("layers.0.mlp.experts.0.w1.weight") == 32
    edit_config(published, expert_dtype="fp8")
    with pytest.raises(StartupError, match="stored as I8 with scales"):
        Checkpoint(published)


@pytest.mark.matrix
def test_the_names_of_transformers_modules_give_the_same_model(v4, tmp_path):
    oracle = Oracle(v4)
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(Ranks(tmp_path), oracle, PROMPTS)


def test_a_tensor_under_both_of_its_names_is_refused():
    with pytest.raises(StartupError, match=r"both head\.weight and lm_head\.weight"):
        with_transformers_names({"head.weight": 1, "lm_head.weight": 2})


@pytest.mark.matrix
def test_a_hash_table_with_an_unknown_expert_is_refused(v4, tmp_path):
    folder = shutil.copytree(v4, tmp_path / "model")
    edit_tensors(folder, lambda tensors: {key: each + 8 * key.endswith("tid2eid") for key, each in tensors.items()})
    with pytest.raises(StartupError, match="tid2eid"):
        Ranks(folder)


def test_sglang_s_config_of_pro_gets_the_scaling_factor_that_it_omits(tmp_path):
    def scaling_factor(**fields):
        return read_config(write_config(tmp_path, model_type="deepseek_ref", **fields))["routed_scaling_factor"]

    pro = {"num_hidden_layers": 61, "hidden_size": 7168, "n_routed_experts": 384}
    assert [scaling_factor(), scaling_factor(**pro), scaling_factor(**pro, routed_scaling_factor=2.0)] == [1.5, 2.5, 2]


@pytest.mark.parametrize(
    "change",
    [
        {"n_shared_experts": 2},
        {"norm_topk_prob": False},
        {"num_key_value_heads": 2},
        {"scoring_func": "softmax"},
        {"swiglu_limit": 0.0},
        {"n_hash_layers": 0},
        {"o_groups": 3},
        {"index_head_dim": 32},
        {"compress_rates": {CSA: 4, HCA: 1}},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        built_on_meta(write_config(tmp_path, num_hidden_layers=2, layer_types=[HCA, CSA], n_routed_experts=8, **change))


# The state.


def test_flash_keeps_for_each_token_only_its_share_of_the_entries(tmp_path):
    ratios = [0, 0, *[4, 128] * 20, 4]
    decoder = built_on_meta(write_config(tmp_path, compress_ratios=ratios, n_routed_experts=6))
    components = components_of(decoder.state_specs())

    def nbytes(dtype, *pages):
        return StateLayout(components, dtype, 16, pages).nbytes(0) // 16

    assert nbytes("bfloat16", 1, 0, 0) == 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128)
    assert nbytes("float8_e4m3fn", 1, 0, 0) == nbytes("bfloat16", 1, 0, 0) // 2
    assert nbytes("float8_e4m3fn", 0, 1, 0) == 43 * 512 + 2 * (21 * 4 * (512 + 128) + 20 * 2 * 512)
    assert StateLayout(components, "bfloat16", 16, (1, 1, 0)).window == 129


def test_a_prompt_goes_on_from_any_page_within_a_block_with_the_same_bits(v4):
    settings = {"dtype": "float32", "page_size": 5, "chunked_prefill_size": 7}
    ids = prompt(66)
    branches = [ids[:length] + prompt(14, length) for length in range(5, 65, 5)]  # at every place in blocks of 4 and 6
    engine = load(v4, **settings)
    generate(engine, [ids], 1)
    answers = generate(engine, branches, 3)
    assert engine.core.scheduler.counts["cached_tokens"] == sum(range(5, 65, 5))
    assert answers == generate(
        load(v4, dtype="float32", page_size=128), branches, 3
    )  # no page fills, so none is shared


@pytest.mark.matrix
@pytest.mark.parametrize("pool", ["float32", "bfloat16", "fp8"])
@pytest.mark.parametrize("rates", [{}, PUBLISHED_RATES], ids=["small", "published"])
def test_no_bit_depends_on_batch_chunk_page_or_preemption_in_any_cache_type(tmp_path, rates, pool):
    folder = save_tiny(tmp_path, "deepseek_v4", **V4 | rates)
    prompts = [prompt(length) for length in (3, 127, 128, 250)]
    sampling = {"temperature": 0.9, "num_choices": 2, "seed": 5}
    expected = generate(load(folder, dtype="float32", kv_cache_dtype=pool), prompts, 140, **sampling)
    engine = load(
        folder, dtype="float32", kv_cache_dtype=pool, page_size=3, chunked_prefill_size=7, max_total_tokens=450
    )
    assert generate(engine, prompts, 140, **sampling) == expected
    assert engine.core.scheduler.counts["preemptions"]


@pytest.mark.matrix
def test_an_fp8_cache_is_refused_where_it_would_round_the_entries_to_zero(v4, tmp_path):
    name = "model.layers.0.attn.compressor.norm.weight"
    folder = shutil.copytree(v4, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] * 1e-5})
    with pytest.raises(StartupError, match="in layer 0, the hca entries have a size of about"):
        Ranks(folder, pool="fp8")


@pytest.mark.matrix
def test_entries_of_128_tokens_are_read_back_from_their_slices(tmp_path):
    family, fields = CASES["deepseek_v4 with the published rates and other settings"]
    oracle = Oracle(save_tiny(tmp_path, family, **fields))
    engine = load(tmp_path, dtype="float32", chunked_prefill_size=100)
    (tokens,) = generate(engine, [prompt(370)], 30)
    oracle.assert_greedy(prompt(370), [token.id for token in tokens], [token.logprob for token in tokens])
    assert engine.pool.layout.cache_groups == [CacheGroup.FULL, CacheGroup.WINDOW]


@pytest.mark.parametrize(
    "shape", cases({"tp": 4, "pp": 2}, rest=[{"pp": 3}, {"tp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 2}]), ids=str
)
def test_every_parallel_shape_equals_transformers(v4, shape):
    ranks = Ranks(v4, **shape)
    assert_matches(ranks, Oracle(v4), PROMPTS)
    assert digest(ranks) == digest(Ranks(v4, "reference"))
