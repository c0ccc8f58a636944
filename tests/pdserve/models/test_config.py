"""A model runs with its config's own settings, or is refused. No default takes the place of one."""

import json
import math

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loader import build_decoder
from pdserve.models.loading.config import read_config
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.loading.hub import locate_model
from pdserve.models.registry import FLAT_WRAPPERS, WRAPPERS
from pdserve.parallel.parallel_state import ParallelState
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.quantize import edit_config
from tests.support.ranks import Ranks, assert_matches

NOWHERE = torch.device("meta")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
TIED = {"tie_word_embeddings": True}
TEXT = {"text_config": {"model_type": "llama", "num_hidden_layers": 2}}


@pytest.fixture
def read(tmp_path):
    def read(model_type, **fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
        return read_config(locate_model(str(tmp_path)))

    return read


@pytest.mark.parametrize(
    ("architecture", "family", "stray"),
    [
        ("LlavaLlamaForCausalLM", "llama", {}),
        ("LlavaQwenForCausalLM", "qwen2", {"text_config": {"model_type": "llama"}}),
    ],
)
def test_llavas_original_config_is_read_with_its_own_settings(tmp_path, architecture, family, stray):
    oracle = Oracle(save_tiny(tmp_path, family, rms_norm_eps=0.05, max_position_embeddings=96))
    edit_config(tmp_path, model_type="llava", architectures=[architecture], mm_vision_tower="a/b", **stray)
    ranks = Ranks(locate_model(str(tmp_path)))
    assert ranks.models[0].decoder.max_positions == 96
    assert_matches(ranks, oracle, [prompt(9)])


@pytest.mark.parametrize("wrapper", sorted(WRAPPERS))
@pytest.mark.parametrize("absent", [{}, {"text_config": None}, {"text_config": {}}])
def test_a_wrapper_without_a_text_config_is_refused(read, wrapper, absent):
    with pytest.raises(StartupError, match="no text_config"):
        read(wrapper, rms_norm_eps=1e-5, **absent, **({} if wrapper in FLAT_WRAPPERS else {"num_hidden_layers": 2}))


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("llava", TEXT | {"rms_norm_eps": 1e-5}, "rms_norm_eps outside its text_config"),
        ("llava", TEXT | {"rope_theta": 5e5}, "rope_theta outside its text_config"),
        ("llava", {"text_config": {"model_type": "llama", "logit_scale": 0.5}}, "logit_scale 0.5"),
        ("llama", {"architectures": ["MiniCPMForCausalLM"]}, "MiniCPMForCausalLM is not supported with"),
        ("qwen2", {"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM is not supported with"),
        ("llama", {"architectures": "LlamaForCausalLM"}, "must be a list of names"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk 2048 is not supported for deepseek_v3"),
        ("mistral", {"attention_bias": True}, "attention_bias true"),
        ("mistral", {"interleaved_sliding_window": [None, 4]}, "interleaved_sliding_window"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"rope_is_neox_style": False}, "rope_is_neox_style false"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "RoPE parameter alpha"),
        ("mistral", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("gemma3_text", {"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ("llama", {"rope_parameters": YARN | {"rope_type": "default", "type": "yarn"}}, "Remove one"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "rope_theta would be lost"),
        ("qwen2_5_vl", {"num_hidden_layers": 2, "is_causal": False}, "is_causal false"),
        (
            "qwen3_vl",
            {"text_config": {"rope_scaling": None}, "rope_scaling": YARN},
            "rope_scaling outside its text_config",
        ),
        ("phi3", {"rope_scaling": LONGROPE}, "original_max_position_embeddings only among"),
        ("phi3", {"rope_scaling": LONGROPE | {"short_mscale": 1.2}}, "short_mscale"),
        ("qwen2", {"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_a_setting_that_would_be_passed_over_is_refused_by_name(read, model_type, fields, cause):
    with pytest.raises(StartupError, match=cause):
        read(model_type, **fields)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("qwen2", {"attention_bias": True, "architectures": ["FSDPQwen2ForCausalLM"]}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "rope_scaling": YARN | {"finetuned": True}}),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN, "rope_theta": 1e6}),
        ("llava", TEXT | {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_size": 7}),
    ],
)
def test_settings_that_ask_for_nothing_are_accepted(read, model_type, fields):
    assert read(model_type, **fields)["model_type"] == fields.get("text_config", {}).get("model_type", model_type)


@pytest.mark.parametrize(
    ("outer", "inner", "tied"),
    [({"tie_word_embeddings": False}, {}, False), ({}, {}, True), ({"tie_word_embeddings": False}, TIED, True)],
)
def test_a_text_models_default_does_not_tie_a_head_that_the_wrapper_unties(read, outer, inner, tied):
    assert read("qwen3_vl_moe", text_config={"num_hidden_layers": 2} | inner, **outer)["tie_word_embeddings"] is tied


def test_llama_4s_old_spelling_of_temperature_tuning_is_read(read):
    assert read("llama4", text_config={"attn_temperature_tuning": 4})["attn_temperature_tuning"] is True
    assert read("llama4_text", attn_temperature_tuning=0)["attn_temperature_tuning"] is False


def test_attn_factor_multiplies_the_attention_factor_of_yarn(tmp_path):
    rope = YARN | {"rope_theta": 1e4}
    oracle = Oracle(save_tiny(tmp_path, "llama", rope_parameters=rope | {"attention_factor": 1.0}))
    edit_config(tmp_path, rope_parameters=rope | {"attn_factor": 1 / (1 + 0.1 * math.log(4))})
    assert_matches(Ranks(tmp_path), oracle, [prompt(9)])


def test_the_context_ends_with_the_first_chunk_of_dual_chunk_attention(read):
    chunks = {"chunk_size": 256, "local_size": 8}
    config = read("qwen2", max_position_embeddings=1000, dual_chunk_attention_config=chunks)
    assert config["max_position_embeddings"] == 248


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [("gpt_oss", "experts_per_token", 1), ("granitemoehybrid", "normalization_function", "layernorm")],
)
def test_a_familys_older_setting_must_agree_with_what_runs(read, family, field, value):
    weights = WeightLoader(
        DummyCheckpoint(NOWHERE), ReferenceKernels(device=NOWHERE), torch.bfloat16, ParallelState(), lambda _: None
    )
    with pytest.raises(StartupError, match=field):
        build_decoder(read(family, **{field: value}), weights)
