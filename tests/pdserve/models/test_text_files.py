"""Text files that users bring are UTF-8, or are refused by name."""

import json
import re
import shutil

import pytest
import transformers

from pdserve.api.input import served_model
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.loadgen import prompts, results
from pdserve.models.loading.folder import copy_tokenizer, eos_token_ids, read_quant_config
from pdserve.models.loading.hub import locate_model
from pdserve.planner import profile
from pdserve.system.text_files import read_text

TEMPLATE = "{# a comment #}\nRéponds en français. {{ messages[0].content }}"
OTHER_ENCODINGS = ["cp1252", "mac-roman", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
def test_a_template_in_another_encoding_is_refused(tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_text(TEMPLATE, encoding)
    with pytest.raises(StartupError, match=f"{re.escape(str(path))} is not UTF-8 .*save it as UTF-8"):
        served_model.check_flags(WorkerConfig("colocated", "m", chat_template=str(path)))


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (TEMPLATE.encode("cp1252"), "line 2 has the byte 0xe9"),
        (b"\xef\xbb\xbf\r\n\r\nR\xe9", "line 3 has the byte 0xe9"),
        ("plain".encode("utf-16-le"), "line 1 has the byte 0x00"),
    ],
)
def test_the_error_says_where_the_file_stops_being_utf8(tmp_path, content, place):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(StartupError, match=place):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("config.json", lambda folder: locate_model(str(folder))),
        ("generation_config.json", eos_token_ids),
        ("hf_quant_config.json", read_quant_config),
        ("chat_template.jinja", Tokenizer),
        ("tokenizer_config.json", Tokenizer),
        ("tokenizer.json", Tokenizer),
        ("tokenizer.json", lambda folder: prompts.load_tokenizer(str(folder))),
        ("profile.json", lambda folder: profile.load(folder / "profile.json")),
        ("results.json", lambda folder: results.load(folder / "results.json")),
    ],
)
def test_each_reader_names_a_file_that_is_not_utf8(folder, name, read):
    (folder / name).write_text(json.dumps({"note": "français"}, ensure_ascii=False), "cp1252")
    with pytest.raises(StartupError, match=f"{re.escape(name)} is not UTF-8"):
        read(folder)


def test_a_tokenizers_copy_has_plain_templates_and_leaves_other_files_unread(folder, tmp_path):
    (folder / "LICENSE.txt").write_text("© its makers", "cp1252")
    (folder / "additional_chat_templates").mkdir()
    template = folder / "additional_chat_templates/tool_use.jinja"
    template.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    (copy := tmp_path / "copy").mkdir()
    copy_tokenizer(folder, copy)
    assert transformers.AutoTokenizer.from_pretrained(copy).chat_template["tool_use"] == TEMPLATE

    template.write_text(TEMPLATE, "cp1252")
    (copy := tmp_path / "other").mkdir()
    with pytest.raises(StartupError, match=r"tool_use\.jinja is not UTF-8"):
        copy_tokenizer(folder, copy)
