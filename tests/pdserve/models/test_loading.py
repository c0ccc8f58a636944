import asyncio
import json
import math
import shutil

import pytest
import torch

from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import StartupError
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.folder import eos_token_ids
from pdserve.models.loading.hub import locate_model
from pdserve.models.registry import FAMILIES, WRAPPERS
from tests.support.families import CASES
from tests.support.models import END, Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors
from tests.support.ranks import Ranks, assert_matches

OWN_WRAPPERS = [wrapper for wrapper, family in WRAPPERS.items() if family in FAMILIES]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(folder, **shape):
    with pytest.raises(StartupError) as caught:
        Ranks(locate_model(str(folder)), "reference", **shape)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "vit"}, "unsupported architecture 'vit'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "'compressed-tensors'"),
        ({"model_type": "paligemma", "text_config": {"model_type": "llama"}}, "architecture 'paligemma'"),
        ({"model_type": "llava", "text_config": {"model_type": "t5"}}, "architecture 't5'"),
        ({"model_type": "llava", "text_config": {"quantization_config": {"quant_method": "aqlm"}}}, "'aqlm'"),
        ({"architectures": ["LlamaForConditionalGeneration"]}, "only text generation"),
        ({"is_causal": False}, "is_causal false"),
        ({"model_type": "gemma3_text", "rope_parameters": None, "use_bidirectional_attention": True}, "bidirectional"),
        ({"per_layer_config": {"1": {"intermediate_size": 50}}}, "per_layer_config"),
        ({"layer_types": ["sliding_attention"] * 3, "sliding_window": 4}, "layer type 'sliding_attention'"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 3}, "layer type 'chunked_attention'"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window must be at least 1"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"num_hidden_layers": 4}, "lacks the tensor layers.3"),
        ({"intermediate_size": 101}, "config.json implies (101, 72)"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "config.json"),
        ("config.json", b"{", "cannot read"),
        ("config.json", b"[]", "JSON object"),
        ("hf_quant_config.json", b'{"quantization": {"quant_algo": "W4A8_AWQ"}}', "'W4A8_AWQ'"),
        ("quantize_config.json", b"{}", "GPTQ"),
        ("model.safetensors", None, "only safetensors"),
        ("model.safetensors", b"a pointer, not weights", "cannot read"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"tp": 4}, "6 attention heads do not divide among 4 ranks"),
        ({"tp": 3}, "2 KV heads do not divide among 3 ranks"),
        ({"pp": 4}, "more than the model's 3 layers"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(tiny, shape, cause):
    assert cause in refusal(tiny, **shape)


def test_files_saved_on_windows_load_the_same(tiny, folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    (ours,), (theirs,) = Ranks(tiny).models, Ranks(locate_model(str(folder))).models
    assert (theirs.fingerprint, theirs.digests) == (ours.fingerprint, ours.digests)
    assert eos_token_ids(folder) == {END}
    texts = [Tokenizer(path).render_chat([{"role": "user", "content": "é"}], {}) for path in (tiny, folder)]
    assert texts[0] == texts[1]
    assert len(asyncio.run(Tokenizer(folder).encode("é", 10, special_tokens=True))) == 2


def test_tied_weights_are_held_once_even_if_saved_twice(tmp_path):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    for model in Ranks(tmp_path, dtype="auto", tp=2).models:
        assert model.decoder.lm_head.weight.weight is model.decoder.embedding.tokens.weight.weight
        assert model.decoder.lm_head.weight.weight.dtype == torch.float16


def test_a_head_on_disk_wins_over_a_config_that_ties_it(tiny, folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_matches(Ranks(folder), Oracle(tiny), [prompt(5)])


def test_old_spellings_remote_code_and_infinities_load(tmp_path):
    oracle = Oracle(save_tiny(tmp_path, "gemma3_text", **CASES["gemma3_text"][1]))
    new = json.loads((tmp_path / "config.json").read_text())
    old = {name: new[name] for name in new.keys() - {"rope_parameters", "layer_types", "_sliding_window_pattern"}}
    old |= {"rope_theta": 5000.0, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old |= {"sliding_window_pattern": 2, "torch_dtype": old.pop("dtype"), "auto_map": {"AutoConfig": "absent.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(old | {"limits": [math.inf, {"__float__": "Infinity"}]}))
    assert_matches(Ranks(locate_model(str(tmp_path))), oracle, [prompt(30)])
    assert read_config(tmp_path)["limits"] == [math.inf, math.inf]


@pytest.mark.parametrize("wrapper", cases("gemma3", rest=[name for name in OWN_WRAPPERS if name != "gemma3"]))
def test_the_text_model_in_a_wrapper_loads_under_old_and_new_names(tmp_path, wrapper):
    oracle = Oracle(save_tiny(tmp_path, wrapper, **CASES[WRAPPERS[wrapper]][1]))
    assert_matches(Ranks(locate_model(str(tmp_path)), tp=2), oracle, [prompt(20)])
    text = sum(
        tensor.numel() for name, tensor in oracle.model.get_decoder().state_dict().items() if "lm_head" not in name
    )
    assert sum(size for name, size in Checkpoint(tmp_path).sizes.items() if name != "lm_head.weight") == text

    new = {name: tensor.clone() for name, tensor in oracle.model.state_dict().items()}
    old_names = {name: name.replace("model.language_model", "language_model.model") for name in new}
    old_names["lm_head.weight"] = "language_model.lm_head.weight"
    old = {old_names[name]: tensor for name, tensor in new.items()}
    for tensors in (new, old):
        edit_tensors(tmp_path, lambda _, tensors=tensors: tensors)
        assert_matches(Ranks(tmp_path), oracle, [prompt(3)])


def test_a_wrapped_models_end_of_text_counts_only_where_there_is_no_other(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 2}}))
    assert eos_token_ids(tmp_path) == {2}
    edit_config(tmp_path, eos_token_id=[1, 106])
    assert eos_token_ids(tmp_path) == {1, 106}
