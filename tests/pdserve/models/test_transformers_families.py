"""Every causal LM of the installed transformers, through its own layers: each is right, or is refused by name."""

import contextlib

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pdserve.errors import StartupError
from pdserve.models.generic.build import prepare
from pdserve.parallel.parallel_state import ParallelState
from tests.support.needs import cases
from tests.support.transformers_models import assert_right, save_shrunk, tiny_config

SERVED = """
    afmoe apertus arcee axk1 beam bert biogpt bitnet codegen cohere cohere2 cohere2_moe ctrl cwm dbrx deepseek_v2
    deepseek_v3 dots1 electra ernie ernie4_5 ernie4_5_moe exaone4 exaone_moe falcon flex_olmo flint gemma gemma2
    gemma3_text gemma4_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa
    granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe
    kolibri1 laguna lfm2_moe llama mellum mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral
    ministral3 mistral mixtral modernbert-decoder moshi nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3
    phimoe qwen2 qwen2_moe qwen3 qwen3_moe roc_bert seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905 (a long list of words)
NO_TINY_CONFIG = ("kolibri1_1",)  # it is refused at its default sizes, before any weights are made
NO_DEFAULT_CONFIG = {"gemma4_assistant"}  # a drafter, which is multimodal and so refused
OTHERS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - set(SERVED) - NO_DEFAULT_CONFIG)


@pytest.fixture(autouse=True)
def unchecked_kernels(monkeypatch):
    """The kernels' own start-up check would take half of these tests' time."""
    monkeypatch.setattr("pdserve.kernels.choice.first_disagreement", lambda *_: None)


@pytest.mark.parametrize("family", cases("olmo2", rest=[family for family in SERVED if family != "olmo2"]))
def test_a_served_family_equals_transformers(tmp_path, family):
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip(f"this release of transformers has no {family}")
    assert_right(save_shrunk(tmp_path, family))


@pytest.mark.matrix
@pytest.mark.parametrize("family", OTHERS)
def test_any_other_family_is_right_or_refused_by_name(tmp_path, family):
    config = transformers.CONFIG_MAPPING[family]() if family in NO_TINY_CONFIG else tiny_config(family)
    with contextlib.suppress(StartupError):  # a wrong answer or any other error fails
        prepare(config.to_dict(), ParallelState())
        assert_right(save_shrunk(tmp_path, family))
