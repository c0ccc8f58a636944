"""The families with experts or latent attention against transformers, whole and split over ranks."""

import pytest
import torch
from safetensors.torch import save_file

from pdserve.errors import StartupError
from pdserve.state.layout import Component, StateSpec
from tests.support.families.experts import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length) for length in (45, 9, 1)]  # the second replica runs out of rows long before the first
FIRST = [name for name, (family, _) in CASES.items() if name == family]
SHAPES = [{}, {"tp": 4}, {"tp": 4, "ep": 2}, {"tp": 2, "pp": 3}, {"dp": 2}, {"tp": 2, "dp": 2, "pp": 2, "ep": 2}]
QUICK = [
    ("qwen3_moe", "cpu", {"tp": 2, "dp": 2, "ep": 2}),
    ("gpt_oss", "cpu", {"tp": 2}),
    ("deepseek_v3 with yarn and biases", "cpu", {"tp": 2}),
    ("deepseek_v32", "reference", {"dp": 2, "ep": 2}),
    ("glm_moe_dsa", "cpu", {"pp": 4}),
]
ALL = [
    ("qwen3_moe with dense layers and biases", "cpu", {}),
    ("deepseek_v3 with whole queries", "cpu", {}),
    *((name, kernels, {"tp": 2, "ep": 2}) for name in CASES for kernels in ("cpu", "reference")),
    *((name, "cpu", shape) for name in FIRST for shape in SHAPES),
    *((name, "reference", SHAPES[-1]) for name in FIRST),
]
REST = [case for index, case in enumerate(ALL) if case not in QUICK + ALL[:index]]


def save(folder, name, **more):
    family, changes = CASES[name]
    return save_tiny(folder, family, **changes | more)


@pytest.mark.parametrize("case", cases(*QUICK, rest=REST), ids=str)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    name, kernels, shape = case
    assert_matches(Ranks(save(tmp_path, name), kernels, **shape), Oracle(tmp_path), PROMPTS)


@pytest.mark.parametrize("name", cases("glm_moe_dsa", rest=["deepseek_v3", "gpt_oss"]))
def test_no_bit_depends_on_the_batch_the_chunks_or_the_page_size(tmp_path, name):
    ids, folder = prompt(150), save(tmp_path, name, dtype=torch.bfloat16)
    (alone,) = Ranks(folder, dtype="auto", page_size=16).logprobs([ids], chunks=(150,))
    *_, among = Ranks(folder, dtype="auto", page_size=5).logprobs([prompt(60), prompt(3), ids], chunks=(1, 30, 2))
    assert torch.equal(alone[150], among[150])


@pytest.mark.parametrize("name", cases("deepseek_v32", rest=["glm_moe_dsa"]))
def test_a_prompt_longer_than_the_selection_needs_its_index_keys(tmp_path, name):
    ranks, oracle, ids = Ranks(save(tmp_path, name)), Oracle(tmp_path), prompt(130)
    assert_matches(ranks, oracle, [ids])
    edit_tensors(tmp_path, lambda tensors: {k: -v if "indexer.wk" in k else v for k, v in tensors.items()})
    assert_matches(ranks := Ranks(tmp_path), oracle, [ids[:8]])
    with pytest.raises(AssertionError):
        assert_matches(ranks, oracle, [ids], atol=0.1)


def test_only_the_latent_is_kept_and_index_keys_only_where_a_layer_selects(tmp_path):
    assert Ranks(save(tmp_path, "glm_moe_dsa"), tp=2).layout.components == (
        Component(StateSpec("latent", 1, 1, 20 + 8), (0, 1, 2, 3)),
        Component(StateSpec("index", 1, 1, 12), (0, 3)),
    )


@pytest.mark.parametrize("name", cases("mixtral with a window", rest=["deepseek_v3"]))
def test_experts_load_from_one_tensor_for_all_of_them(tmp_path, name):
    oracle = Oracle(save(tmp_path, name))
    save_file(tensors := oracle.model.state_dict(), tmp_path / "model.safetensors")
    assert "model.layers.2.mlp.experts.gate_up_proj" in tensors
    assert_matches(Ranks(tmp_path, tp=4, ep=2), oracle, PROMPTS[1:])


def test_a_layer_for_predicting_further_tokens_is_not_read(tmp_path):
    oracle = Oracle(save(tmp_path, "deepseek_v3"))
    unreadable = {f"model.layers.3.{name}.weight": torch.zeros(1).int() for name in ("eh_proj", "self_attn.o_proj")}
    edit_tensors(tmp_path, lambda tensors: tensors | unreadable)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert_matches(Ranks(tmp_path), oracle, PROMPTS[1:])


@pytest.mark.parametrize(
    ("name", "changes", "shape", "cause"),
    [
        ("mixtral", {"hidden_act": "relu"}, {}, "hidden_act 'relu'"),
        ("mixtral", {"num_experts_per_tok": 5}, {}, "num_experts_per_tok is 5, but a token has 4"),
        ("qwen3_moe", {}, {"tp": 4, "ep": 4}, "6 experts do not divide by --ep-size 4"),
        ("qwen3_moe", {}, {"tp": 2, "ep": 3}, "--ep-size 3 does not divide the 2 ranks"),
        ("deepseek_v3", {}, {"tp": 3}, "4 attention heads do not divide among 3"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, {}, "topk_method 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, {}, "moe_layer_freq 2"),
        ("deepseek_v3", {"n_group": 5}, {}, "n_group 5"),
        ("deepseek_v3", {"num_key_value_heads": 2}, {}, "num_key_value_heads"),
        ("deepseek_v32", {"mlp_bias": True}, {}, "mlp_bias True"),
        ("deepseek_v32", {"index_head_dim": 4}, {}, "index_head_dim"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, {}, "indexer_rope_interleave False"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 4}, {}, "starts with a shared layer"),
        ("glm_moe_dsa", {"indexer_types": ["full", "none"] * 2}, {}, "'none' in indexer_types"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, changes, shape, cause):
    edit_config(save(tmp_path, name), **changes)
    with pytest.raises(StartupError, match=cause):
        Ranks(tmp_path, "reference", **shape)
