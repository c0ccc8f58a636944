"""Quantized weights through the builders: every family and format, parallel cuts, and what cannot stay quantized."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from pdserve.errors import StartupError
from pdserve.kernels.quantized import ValueType
from pdserve.layers.moe import MoE
from pdserve.models.loading.digest import weights_digest
from pdserve.models.registry import FAMILIES
from pdserve.parallel.parallel_state import aligned_shard_range
from tests.support.models import Oracle, prompt
from tests.support.needs import cases
from tests.support.quantize import FORMATS, FP8, edit_config, edit_tensors, fp8, write_quantized
from tests.support.quantized_models import quantized_on_load, quantized_share, save_quantizable
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(9), prompt(21)]

# Every format occurs, and every family. Only gpt-oss comes in "mxfp4", and GPT-2's transposed layers suit few formats.
TESTED_FAMILIES = sorted(FAMILIES.keys() - {"deepseek_ref"})  # which is only another name
LINEAR_FAMILIES = [family for family in TESTED_FAMILIES if family not in ("gpt_oss", "gpt2")]
LINEAR_FORMATS = [name for name in FORMATS if name != "mxfp4"]
STORED = [
    (LINEAR_FAMILIES[index % len(LINEAR_FAMILIES)], LINEAR_FORMATS[index % len(LINEAR_FORMATS)])
    for index in range(max(len(LINEAR_FAMILIES), len(LINEAR_FORMATS)))
]
STORED += [("gpt_oss", "mxfp4"), ("gpt2", "gptq"), ("gpt2", "fp8-tensor")]
ON_LOAD = list(zip(TESTED_FAMILIES, itertools.cycle(("int4", "fp8", "int8"))))


def digest(ranks):
    return weights_digest(model.digests for model in ranks.models)


def sublayers(model, kind):
    return [sublayer for _, sublayer in model.decoder.sublayers() if isinstance(sublayer, kind)]


def dequantized_names(caplog):
    return re.findall(r"dequantizing (.*) to float32, since", caplog.text)


@pytest.mark.parametrize("case", cases(("qwen3_moe", "awq"), rest=STORED), ids=" ".join)
def test_a_quantized_checkpoint_equals_transformers_on_its_dequantized_weights(tmp_path, caplog, case):
    family, name = case
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "model", family), name)
    ranks = Ranks(quantized, tp=2)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert quantized_share(ranks.models[0]) > 0.15
    assert not dequantized_names(caplog) or name == "modelopt-mixed"


@pytest.mark.parametrize("case", cases(("falcon_h1", "fp8"), rest=ON_LOAD), ids=" ".join)
def test_quantizing_on_load_equals_transformers_on_the_dequantized_weights(tmp_path, caplog, case):
    family, method = case
    folder = save_quantizable(tmp_path / "model", family)
    ranks = Ranks(folder, tp=4, quantization=method)  # whose cuts at heads fall inside groups of 32
    assert_matches(ranks, Oracle(quantized_on_load(folder, method)), PROMPTS)
    assert quantized_share(ranks.models[0]) > 0.85
    assert not dequantized_names(caplog)
    assert digest(ranks) == digest(Ranks(folder, "reference", quantization=method))  # which covers every rounded bit


@pytest.mark.parametrize(
    "shape", cases({"tp": 2, "pp": 2}, rest=[{"tp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 2}]), ids=str
)
def test_experts_are_cut_in_whole_groups_and_keep_the_digest(tmp_path, shape):
    folder = save_quantizable(tmp_path / "model", "gpt_oss", intermediate_size=160, num_hidden_layers=2)
    quantized, dequantized = write_quantized(folder, "mxfp4")
    ranks = Ranks(quantized, **shape)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert digest(ranks) == digest(Ranks(quantized, "reference"))
    downs = [moe.down for model in ranks.models for moe in sublayers(model, MoE)]
    assert {down.scheme for down in downs} == {(ValueType.FP4_E2M1, 32)}
    assert {down.in_features for down in downs} == ({160} if shape == {"tp": 2, "ep": 2} else {64, 96})


@pytest.mark.parametrize(
    ("size", "alignment", "widths"),
    [
        (2880, 32, [704, 736, 704, 736]),
        (2880, 32, [352, 352, 352, 384] * 2),
        (768, 128, [128, 256] * 2),
        (768, 128, [64, 128] * 4),  # too few groups, so they are halved
        (100, 32, [32, 32, 32, 4]),
    ],
)
def test_published_widths_are_cut_on_group_boundaries(size, alignment, widths):
    assert [len(aligned_shard_range(size, rank, len(widths), alignment)) for rank in range(len(widths))] == widths


@given(st.integers(8, 3000), st.integers(1, 8), st.integers(1, 130))
def test_aligned_shards_cover_every_column_once_and_leave_no_rank_empty(size, num_ranks, alignment):
    shards = [aligned_shard_range(size, rank, num_ranks, alignment) for rank in range(num_ranks)]
    assert all(shards)
    assert list(itertools.chain(*shards)) == list(range(size))


def restore(quantized, dequantized, *modules):
    """Stores these modules of a quantized checkpoint unquantized."""
    plain = load_file(dequantized / "model.safetensors")

    def edit(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in modules}
        return kept | {f"{module}.weight": plain[f"{module}.weight"] for module in modules}

    edit_tensors(quantized, edit)


def test_only_what_is_fused_or_stacked_with_another_format_is_dequantized(tmp_path, caplog):
    folder = save_quantizable(tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    quantized, dequantized = write_quantized(folder, "gptq")
    modules = (
        "0.self_attn.v_proj",
        "0.mlp.experts.4.down_proj",
        "1.mlp.experts.0.gate_proj",
        "1.mlp.experts.2.up_proj",
    )
    restore(quantized, dequantized, *(f"model.layers.{module}" for module in modules))
    ranks = Ranks(quantized)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert dequantized_names(caplog) == [
        " and ".join(f"layers.0.self_attn.{kind}_proj" for kind in "qkv"),
        "layers.0.mlp's down projections",
        "layers.1.mlp.experts.*.up_proj.weight and its gate",
        "layers.1.mlp's up projections",
    ]
    kept = [(moe.up.scheme is not None, moe.down.scheme is not None) for moe in sublayers(ranks.models[0], MoE)]
    assert kept == [(True, False), (False, True)]


def test_blocks_that_kernels_cannot_take_are_dequantized_and_named_once(tmp_path, caplog):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("down_proj.weight")]:
            tensors[name], tensors[f"{name}_scale_inv"], plain[name] = fp8(tensors[name], (16, 24))
        return tensors

    plain = {}
    quantized, dequantized = (save_quantizable(tmp_path / name, "qwen3_moe", num_hidden_layers=1) for name in "ab")
    edit_tensors(quantized, quantize)
    edit_config(quantized, quantization_config=FP8 | {"weight_block_size": [16, 24]})
    edit_tensors(dequantized, lambda tensors: tensors | plain)
    assert_matches(Ranks(quantized), Oracle(dequantized), PROMPTS)
    assert dequantized_names(caplog) == ["layers.0.mlp.experts.*.down_proj.weight"]


@pytest.mark.parametrize("head_width", cases(39, rest=[14]))  # 39 cuts inside a byte
def test_a_cut_at_heads_that_kernels_cannot_take_keeps_the_numbers(tmp_path, caplog, head_width):
    folder = save_quantizable(tmp_path / "model", "deepseek_v3", v_head_dim=head_width, num_hidden_layers=1)
    ranks = Ranks(folder, tp=4, quantization="int4")
    assert_matches(ranks, Oracle(quantized_on_load(folder, "int4")), PROMPTS)
    assert set(dequantized_names(caplog)) == {"layers.0.self_attn.o_proj.weight"}
    assert {model.decoder.layers[0][0].sublayers[0].o_proj.scheme is None for model in ranks.models} == {True, False}
    assert digest(ranks) == digest(Ranks(folder, "reference", quantization="int4"))


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["fp8-ue8m0", "ct-w4a16-channel"])
def test_a_narrow_checkpoint_with_odd_widths_is_served_by_four_ranks(tmp_path, name):
    widths = {"v_head_dim": 7, "intermediate_size": 32, "moe_intermediate_size": 5}
    folder = save_quantizable(tmp_path / "model", "deepseek_v3", num_hidden_layers=2, **widths)
    quantized, dequantized = write_quantized(folder, name, formats={name: FORMATS[name]._replace(multiple=1)})
    ranks = Ranks(quantized, tp=4)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert digest(ranks) == digest(Ranks(quantized, "reference"))


@pytest.mark.parametrize("name", cases("fp8-block", rest=["int4"]))
def test_a_width_that_leaves_a_rank_nothing_is_refused(tmp_path, name):
    folder = save_quantizable(tmp_path / "model", "llama", intermediate_size=3, num_hidden_layers=1)
    method = name if name == "int4" else None
    if method is None:
        folder, _ = write_quantized(folder, name)
    with pytest.raises(StartupError, match="too narrow for 4 ranks"):
        Ranks(folder, "reference", tp=4, quantization=method)


@pytest.mark.matrix
def test_workers_that_dequantize_different_experts_have_one_digest(tmp_path):
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "m", "qwen3_moe", num_hidden_layers=1), "awq")
    restore(quantized, dequantized, "model.layers.0.mlp.experts.0.down_proj")
    ranks = Ranks(quantized, tp=2, ep=2)
    assert [sublayers(model, MoE)[0].down.scheme is None for model in ranks.models] == [True, False]
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert digest(ranks) == digest(Ranks(quantized, "reference"))


@pytest.mark.parametrize("head_on_disk", [False, True])
def test_a_tied_embedding_is_quantized_and_stored_once(tmp_path, head_on_disk):
    folder = save_quantizable(tmp_path, "llama", tie_word_embeddings=True, num_hidden_layers=1)
    if head_on_disk:
        edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    decoder = Ranks(folder, quantization="int8").models[0].decoder
    assert decoder.lm_head.weight.scheme is not None
    assert decoder.lm_head.weight.weight is decoder.embedding.tokens.weight.weight


def test_a_head_that_differs_from_the_embedding_only_in_its_scales_is_kept(tmp_path):
    folder = save_quantizable(tmp_path / "model", "llama", tie_word_embeddings=True, num_hidden_layers=1)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": 2 * tensors["model.embed_tokens.weight"]})
    decoder = Ranks(folder, quantization="fp8").models[0].decoder
    assert torch.equal(decoder.lm_head.weight.scale, 2 * decoder.embedding.tokens.weight.scale)
