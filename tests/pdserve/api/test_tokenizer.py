"""Loading a tokenizer from a model's folder."""

import codecs
import json
import shutil
from unittest.mock import Mock

import pytest

from pdserve.api.input import tokenizer_loading
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import StartupError

CHAT = [{"role": "user", "content": "hi"}]


def test_an_ordinary_folder_is_read_where_it_is(tiny, monkeypatch):
    monkeypatch.setattr(tokenizer_loading, "copy_tokenizer", Mock(side_effect=AssertionError))
    assert Tokenizer(tiny).has_text


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_in_any_one_file_changes_nothing(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).write_bytes(codecs.BOM_UTF8 + (tiny / name).read_bytes())
    marked, plain = Tokenizer(folder), Tokenizer(tiny)
    assert marked.settings() == plain.settings()
    assert marked.render_chat(CHAT, {}) == plain.render_chat(CHAT, {})


def test_a_file_that_is_not_json_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>",}')
    with pytest.raises(StartupError, match=r"cannot read .*tokenizer_config\.json"):
        Tokenizer(folder)


def test_the_tokenizers_own_limit_is_not_read(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>", "model_max_length": "8192"}')
    assert Tokenizer(folder).has_text


def test_a_model_type_that_transformers_lacks_does_not_stop_its_tokenizer(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": {"type": "yarn", "factor": 32.0}}
    (folder / "config.json").write_text(json.dumps(config))
    assert Tokenizer(folder).settings() == Tokenizer(tiny).settings()
