"""Qwen3.5, Qwen-VL, Phi-3 and Granite as they are published, which is not always as transformers saves them."""

import json

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.models.loader import build_on_meta
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model
from pdserve.parallel.parallel_state import ParallelState
from tests.support.families import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors, fp8, write_quantized
from tests.support.quantized_models import quantized_share, save_quantizable
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(9), prompt(40)]
STACKED = ("experts.gate_up_proj", "experts.down_proj")


def built(folder, model_type, **fields):
    """A model of two layers, at its config class's sizes but without numbers."""
    config = {"model_type": model_type, "num_hidden_layers": 2} | fields
    (folder / "config.json").write_text(json.dumps(config))
    return build_on_meta(folder, read_config(folder), torch.bfloat16, None, ParallelState())


@pytest.mark.parametrize("wrapper", cases("qwen2_5_vl", rest=["qwen2_vl"]))
def test_a_flat_config_and_tensors_without_a_wrappers_prefix_load(tmp_path, wrapper):
    oracle = Oracle(save_tiny(tmp_path, wrapper, rms_norm_eps=0.05, **CASES[f"{wrapper}_text"][1]))
    nested = json.loads((tmp_path / "config.json").read_text())
    flat = nested.pop("text_config") | nested
    rope = flat.pop("rope_parameters")
    flat["rope_theta"] = rope["rope_theta"]
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(flat | {"sliding_window": 4, "use_sliding_window": False}))
    assert_matches(Ranks(locate_model(str(tmp_path)), tp=2), oracle, PROMPTS)
    assert not any("visual" in name for name in Checkpoint(tmp_path).sizes)


@pytest.mark.parametrize("shape", cases({"tp": 2}, rest=[{"tp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 4}]), ids=str)
def test_qwen3_vls_transposed_experts_load(tmp_path, shape):
    """Their gate_up_proj is square here, so only down_proj shows which way round they are."""
    oracle = Oracle(
        save_tiny(tmp_path, "qwen3_vl_moe", **CASES["qwen3_vl_moe_text"][1] | {"moe_intermediate_size": 36})
    )
    tensors = {name: each.mT if name.endswith(STACKED) else each for name, each in oracle.model.state_dict().items()}
    edit_tensors(tmp_path, lambda _: tensors)
    assert_matches(Ranks(tmp_path, **shape), oracle, PROMPTS)


@pytest.mark.matrix
def test_qwen3_vls_transposed_experts_stay_in_fp8(tmp_path):
    folder = save_quantizable(tmp_path, "qwen3_vl_moe_text")
    oracle = Oracle(folder)
    tensors = oracle.model.state_dict()
    for name in [name for name in tensors if name.endswith(STACKED)]:
        values, scales, dequantized = fp8(tensors[name].mT.contiguous(), (32, 32))
        tensors[name].copy_(dequantized.mT)
        tensors |= {name: values, f"{name}_scale_inv": scales}
    edit_tensors(folder, lambda _: tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    ranks = Ranks(folder, tp=2)
    assert_matches(ranks, oracle, PROMPTS)
    assert quantized_share(ranks.models[0]) > 0.15


@pytest.mark.parametrize("shape", cases({}, rest=[{"tp": 4}, {"tp": 2, "pp": 3, "ep": 2}, {"dp": 2, "ep": 2}]), ids=str)
def test_qwen3_5_loads_with_stacked_experts_and_a_layer_for_mtp(tmp_path, shape):
    oracle = Oracle(save_tiny(tmp_path, "qwen3_5_moe", **CASES["qwen3_5_moe_text"][1]))
    edit_tensors(tmp_path, lambda _: oracle.model.state_dict() | {"mtp.fc.weight": torch.ones(48, 96)})
    assert "layers.0.mlp.experts.gate_up_proj" in Checkpoint(tmp_path)
    assert_matches(Ranks(locate_model(str(tmp_path)), **shape), oracle, PROMPTS)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("case", "name"),
    [
        *(("qwen3_5_moe_text", name) for name in ("fp8-block", "modelopt-nvfp4", "gptq")),
        ("qwen3_5_text", "modelopt-mixed"),
        ("qwen2_5_vl_text", "awq"),
        ("qwen3_vl_text", "fp8-block"),
        *(("phi3", name) for name in ("awq", "ct-w4a16", "modelopt-fp8")),
        ("granite", "ct-fp8-channel"),
    ],
)
def test_the_published_quantized_formats_load(tmp_path, case, name):
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "model", case), name)
    ranks = Ranks(quantized, tp=2)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert quantized_share(ranks.models[0]) > 0.15


@pytest.mark.parametrize("rope_type", cases("su", rest=["longrope"]))
def test_phi3s_published_longrope_ends_the_context_at_the_trained_length(tmp_path, rope_type):
    oracle = Oracle(save_tiny(tmp_path, "phi3", **CASES["phi3 with longrope on part of a head"][1]))
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_scaling"] = {"type": rope_type} | {name: rope[name] for name in ("short_factor", "long_factor")}
    config |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ranks = Ranks(tmp_path)
    assert_matches(ranks, oracle, PROMPTS)
    assert ranks.models[0].decoder.max_positions == 256


def test_a_context_past_longropes_trained_length_takes_the_long_factors(tmp_path, caplog):
    fields = CASES["phi3 with longrope on part of a head"][1] | {"original_max_position_embeddings": 32}
    fields["rope_parameters"] = fields["rope_parameters"] | {"original_max_position_embeddings": 32}
    oracle = Oracle(save_tiny(tmp_path, "phi3", **fields))
    with caplog.at_level("INFO"):
        long = Ranks(tmp_path, context_length=33)
    assert "long factors at every position" in caplog.text
    assert_matches(long, oracle, [prompt(40)])
    assert long.models[0].decoder.max_positions == 512

    short = Ranks(tmp_path, context_length=32)
    assert_matches(short, oracle, [prompt(30)])
    ours, theirs = short.models[0].fingerprint, long.models[0].fingerprint
    assert "--context-length" in next(value for name, value in ours.items() if theirs[name] != value)


@pytest.mark.parametrize(("window", "kept"), [(4095, 4095), (4096, None), (262144, None)])
def test_a_window_as_long_as_phi3s_context_is_full_attention(tmp_path, window, kept):
    decoder = built(tmp_path, "phi3", sliding_window=window, max_position_embeddings=4096)
    assert {spec.window for spec, _ in decoder.state_specs()} == {kept}


def test_a_text_model_saved_without_its_wrapper_has_a_head_of_its_own(tmp_path):
    decoder = built(tmp_path, "qwen3_vl_text")
    assert decoder.lm_head.weight.weight is not decoder.embedding.tokens.weight.weight


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_next", "layer_scale", True),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("qwen3_5_moe_text", "mlp_only_layers", [0]),
        ("qwen3_5_moe_text", "decoder_sparse_step", 2),
        ("qwen3_vl_text", "use_sliding_window", True),
        ("qwen3_vl_moe_text", "norm_topk_prob", False),
        ("qwen3_vl_moe_text", "decoder_sparse_step", 0),
        ("qwen2_vl_text", "hidden_act", "gelu"),
        ("phi3", "lm_head_bias", True),
        ("phi3", "attention_bias", True),
        ("phi3", "interpolate_factor", 2),
        ("granite", "hidden_act", "gelu"),
        ("granite", "logits_scaling", 0),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, model_type, field, value):
    with pytest.raises(StartupError, match=field):
        built(tmp_path, model_type, **{field: value})


@pytest.mark.parametrize("model_type", ["qwen3_vl_text", "qwen3_vl_moe_text", "phi3", "granite"])
def test_layer_types_are_refused_where_transformers_ignores_them(tmp_path, model_type):
    with pytest.raises(StartupError, match="layer type 'sliding_attention'"):
        built(tmp_path, model_type, layer_types=["full_attention", "sliding_attention"], sliding_window=8)
