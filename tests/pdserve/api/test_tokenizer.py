"""Loading a tokenizer from a model's folder."""

import codecs
import shutil
from unittest.mock import Mock

import pytest

from pdserve.api.input import tokenizer
from pdserve.api.input.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "hi"}]


def test_an_ordinary_folder_is_read_where_it_is(tiny, monkeypatch):
    monkeypatch.setattr(tokenizer, "copy_tokenizer", Mock(side_effect=AssertionError))
    assert Tokenizer(tiny).has_text


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_byte_order_mark_in_any_one_file_changes_nothing(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / name).write_bytes(codecs.BOM_UTF8 + (tiny / name).read_bytes())
    marked, plain = Tokenizer(folder), Tokenizer(tiny)
    assert marked.settings() == plain.settings()
    assert marked.render_chat(CHAT, {}) == plain.render_chat(CHAT, {})
