"""--json-model-override-args."""

import json

import pytest

from pdserve.errors import StartupError
from pdserve.models.loading.config import read_config
from pdserve.models.loading.folder import eos_token_ids
from pdserve.models.loading.hub import locate_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}
QWEN3 = {"model_type": "qwen3", "rope_parameters": PLAIN}
OLD_QWEN3 = {"model_type": "qwen3", "rope_theta": 5e5, "rope_scaling": None}
MROPE = PLAIN | {"partial_rotary_factor": 0.5, "mrope_section": [22, 22, 20], "mrope_interleaved": True}
QWEN3_5 = {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 8, "rope_parameters": MROPE}}
GEMMA = {"model_type": "gemma3_text", "rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}}


def read(folder, config, overrides):
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(folder, json.dumps(overrides))


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("in_text_config", [False, True])
@pytest.mark.parametrize(("config", "kept"), [(QWEN3, PLAIN), (OLD_QWEN3, PLAIN), (QWEN3_5, MROPE)])
def test_yarn_joins_the_rope_parameters_however_either_is_written(tmp_path, config, kept, in_text_config, name):
    overrides = {"text_config": {name: YARN}} if in_text_config else {name: YARN}
    changed = read(tmp_path, config, overrides)
    assert changed["rope_parameters"] == kept | YARN
    unchanged = read(tmp_path, config, {})
    assert {field for field in changed if changed[field] != unchanged.get(field)} == {"rope_parameters"}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (QWEN3, {"rope_theta": 7.0}, {"rope_theta": 7.0}),
        (OLD_QWEN3, {"rope_theta": 7.0}, {"rope_theta": 7.0}),
        (QWEN3_5, {"rope_theta": 7.0}, {"rope_theta": 7.0, "partial_rotary_factor": 0.5}),
        (QWEN3, {"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_type": "linear", "rope_theta": 5e5}),
        (OLD_QWEN3 | {"rope_scaling": YARN}, {"rope_scaling": {"factor": 2.0}}, YARN | {"factor": 2.0}),
        (OLD_QWEN3 | {"rope_scaling": YARN}, {"rope_scaling": None}, PLAIN),
        (QWEN3 | {"rope_parameters": PLAIN | YARN}, {"rope_scaling": None}, PLAIN),
        (
            GEMMA,
            {"rope_parameters": {"full_attention": YARN}},
            {"full_attention": PLAIN | YARN, "sliding_attention": PLAIN},
        ),
    ],
)
def test_a_part_of_rope_can_be_changed(tmp_path, config, overrides, expected):
    assert read(tmp_path, config, overrides)["rope_parameters"].items() >= expected.items()


def test_fewer_layers_cut_the_list_of_their_types(tmp_path):
    config = {"model_type": "qwen3", "num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    assert read(tmp_path, config, {"num_hidden_layers": 2})["layer_types"] == ["full_attention"] * 2
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M-"}
    assert read(tmp_path, config, {"num_hidden_layers": 2})["num_hidden_layers"] == 2


def test_the_family_and_the_end_of_text_are_read_after_them(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "renamed", "eos_token_id": 1}')
    overrides = '{"model_type": "llama", "eos_token_id": [2, 3]}'
    assert locate_model(str(tmp_path), None, overrides) == tmp_path
    assert eos_token_ids(tmp_path, overrides) == {2, 3}


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        (QWEN3, {"text_config": 3}, "text_config in --json-model-override-args"),
        (QWEN3, {"rope_scaling": "yarn"}, "rope_scaling in --json-model-override-args"),
        (QWEN3, {"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        (OLD_QWEN3, {"rope_parameters": {"factor": 4.0}}, "no rope_type"),
        (QWEN3, {"quantization_config": None}, "cannot set quantization_config"),
        (QWEN3, {"clip_qkv": 8}, "clip_qkv 8 is not supported"),
        (GEMMA, {"rope_scaling": YARN}, "each of full_attention, sliding_attention"),
    ],
)
def test_what_would_not_be_applied_is_refused(tmp_path, config, overrides, cause):
    with pytest.raises(StartupError, match=cause):
        read(tmp_path, config, overrides)
