"""Kimi, GLM-4 MoE, MiniMax-M2 and DeepSeek-V2: split over ranks, as they are published, and what they refuse."""

import json

import pytest
from safetensors.torch import load_file, save_file

from pdserve.errors import StartupError
from tests.support.families.experts import STRETCH
from tests.support.families.kimi_glm_minimax import CASES, COMPONENTS
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, write_quantized
from tests.support.quantized_models import quantized_share, save_quantizable
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length) for length in (30, 9, 1)]
EVERY_AXIS = {"tp": 2, "dp": 2, "pp": 2, "ep": 2}
QUICK = [("deepseek_v2", {"tp": 2}), ("glm4_moe", {"dp": 2, "ep": 2}), ("minimax_m2", {"tp": 4})]  # of 2 KV heads


def save(folder, name):
    family, changes = CASES[name]
    return save_tiny(folder, family, **changes)


@pytest.mark.parametrize("case", cases(*QUICK, rest=[(name, EVERY_AXIS) for name in COMPONENTS]), ids=str)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, shape = case
    assert_matches(Ranks(save(tmp_path, name), **shape), Oracle(tmp_path), PROMPTS)


@pytest.mark.parametrize(
    "case",
    cases(
        ("kimi_k25", "ct-w4a16"),
        rest=[("kimi_k25", "modelopt-nvfp4"), ("kimi_k2", "fp8-block"), ("minimax_m2", "modelopt-nvfp4")],
    ),
    ids=" ".join,
)
def test_a_published_format_equals_transformers_on_its_dequantized_weights(tmp_path, case):
    name, quant_format = case
    folder = save_quantizable(tmp_path / "model", name, num_hidden_layers=2)
    quantized, dequantized = write_quantized(folder, quant_format)
    if quant_format == "ct-w4a16":  # Moonshot declares it inside the text model's config, which has its own model_type
        config = json.loads((quantized / "config.json").read_text())
        config["text_config"] |= {"model_type": "kimi_k2", "quantization_config": config.pop("quantization_config")}
        (quantized / "config.json").write_text(json.dumps(config))
    ranks = Ranks(quantized, tp=2)
    assert_matches(ranks, Oracle(dequantized), PROMPTS[1:])
    assert quantized_share(ranks.models[0]) > 0.15


@pytest.mark.matrix
def test_minimax_loads_by_the_published_names_and_by_those_of_transformers(tmp_path):
    oracle = Oracle(save(tmp_path, "minimax_m2"))
    published = {
        f"model.layers.0.block_sparse_moe.{name}" for name in ("e_score_correction_bias", "experts.0.w1.weight")
    }
    assert published <= load_file(tmp_path / "model.safetensors").keys()
    save_file(oracle.model.state_dict(), tmp_path / "model.safetensors")
    assert_matches(Ranks(tmp_path), oracle, PROMPTS[1:])


REFUSED = [
    ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob True"),
    ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
    ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
    ("deepseek_v2", {"n_group": None}, "needs n_group"),
    ("deepseek_v2", {"mlp_bias": True}, "mlp_bias True"),
    ("deepseek_v2", {"rope_parameters": STRETCH | {"mscale": 0.7}}, "given together"),
    ("deepseek_v2", {"rope_parameters": STRETCH | {"mscale_all_dim": 1.0}}, "given together"),
    ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
    ("glm4_moe_lite", {"index_topk": 8}, "index_topk 8"),
    ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
    ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm False"),
    ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias False"),
    ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size 8"),
    ("minimax_m2", {"attn_type_list": [1, 0, 1]}, "attn_type_list"),
    ("minimax_m2", {"rotary_dim": 4}, "rotary_dim is 4"),
]


@pytest.mark.parametrize("case", cases(REFUSED[0], rest=REFUSED[1:]), ids=lambda case: case[2])
def test_what_is_not_supported_is_refused_by_name(tmp_path, case):
    name, changes, cause = case
    edit_config(save(tmp_path, name), **changes)
    with pytest.raises(StartupError, match=cause):
        Ranks(tmp_path, "reference")
