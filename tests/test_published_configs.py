"""The verdicts of `python -m bench.published_configs`."""

import json

import pytest

from bench.published_configs.__main__ import Verdict, judge
from pdserve.models import llama, llama4

SIZES = {"hidden_size": 512, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 16}
SIZES |= {"intermediate_size": 2048, "vocab_size": 32000, "num_hidden_layers": 2}
MINISTRAL = {"model_type": "mistral", "sliding_window": 4096, "layer_types": ["full_attention", "sliding_attention"]}
LLAMA4 = {"model_type": "llama4_text", "floor_scale": 8192, "no_rope_layers": [1, 0], "intermediate_size_mlp": 2048}


def verdict(folder, fields):
    (folder / "config.json").write_text(json.dumps(SIZES | fields))
    return judge(folder)[0]


def test_a_mistral_with_layer_types_is_compared_with_transformers_ministral(tmp_path):
    assert verdict(tmp_path, MINISTRAL) is Verdict.RIGHT


@pytest.mark.matrix
@pytest.mark.parametrize(("fields", "family", "name"), [(MINISTRAL, llama, "_window"), (LLAMA4, llama4, "QueryScale")])
def test_a_mistake_that_starts_after_thousands_of_tokens_shows(tmp_path, monkeypatch, fields, family, name):
    assert verdict(tmp_path, fields) is Verdict.RIGHT
    monkeypatch.setattr(family, name, lambda *_: None)
    assert verdict(tmp_path, fields) is Verdict.WRONG


def test_an_error_in_one_comparison_is_its_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "_window", lambda *_: 1 / 0)
    assert verdict(tmp_path, MINISTRAL) is Verdict.UNCHECKED
