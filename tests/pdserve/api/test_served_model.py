import json
import shutil

import pytest

from pdserve.api.input import served_model
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.config import WorkerConfig
from pdserve.errors import StartupError

TEMPLATE = "\n{% for m in messages %}\n{% generation %}é {{ m.content }}\n{% endgeneration %}\n{% endfor %}\n\n \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", ["chat.jinja", "chat.json"])
def test_a_template_file_works_however_it_was_saved(tiny, tmp_path, name, encoding):
    text = json.dumps({"chat_template": TEMPLATE}, indent=1) if name.endswith("json") else TEMPLATE
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    template = served_model.read_chat_template(WorkerConfig("colocated", "m", chat_template=str(tmp_path / name)))
    assert Tokenizer(tiny, template).render_chat([{"role": "user", "content": "hi"}], {}) == "é hi\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_template_in_another_encoding_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding)
    with pytest.raises(StartupError, match=r"chat\.jinja is not UTF-8"):
        served_model.check_flags(WorkerConfig("colocated", "m", chat_template=str(tmp_path / "chat.jinja")))


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "is not a file"), ("chatml", "holds no Jinja"), ("a\n{% for %}", "on line 2")]
)
def test_a_bad_template_is_refused_at_the_start(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(StartupError, match=cause):
        served_model.check_flags(WorkerConfig("colocated", "m", chat_template=str(tmp_path / "chat.jinja")))


def test_a_generation_config_gives_defaults_unless_it_is_switched_off(tiny, tmp_path):
    folder, tokenizer = shutil.copytree(tiny, tmp_path / "model"), Tokenizer(tiny)

    def defaults(fields, **flags):
        (folder / "generation_config.json").write_text(json.dumps(fields), "utf-8-sig")
        return served_model.describe_model(WorkerConfig("colocated", "m", **flags), folder, tokenizer).defaults

    assert defaults({"temperature": 1, "top_k": 20.0, "x": 1}) == served_model.GenerationConfig(temperature=1, top_k=20)
    assert defaults({"temperature": 0.7, "do_sample": False}).temperature == 0
    assert defaults({"top_p": 7}, sampling_defaults="openai").top_p is None
    with pytest.raises(StartupError, match=r"generation_config\.json.*top_p"):
        defaults({"top_p": 7})


def test_whatever_changes_an_answer_changes_the_fingerprint(tiny, tmp_path):
    def fingerprint(file=None, fields=None, template=None, **flags):
        folder = shutil.copytree(tiny, tmp_path / "model", dirs_exist_ok=True)
        if file:
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
        model = served_model.describe_model(
            WorkerConfig("colocated", "m", **flags), folder, Tokenizer(folder, template)
        )
        return tuple(model.fingerprint.items())

    different = [
        fingerprint(),
        fingerprint("generation_config.json", {"temperature": 0.5}),
        fingerprint("generation_config.json", {"max_new_tokens": 5}),
        fingerprint("generation_config.json", {"eos_token_id": 7}),
        fingerprint("tokenizer_config.json", {"bos_token": "<begin>"}),
        fingerprint("tokenizer_config.json", {"bos_token": "<begin>", "add_bos_token": True}),
        fingerprint(template="{{ messages }}"),
        fingerprint(tool_call_parser="llama3"),
        fingerprint(reasoning_parser="qwen3"),
        fingerprint(reasoning_parser="deepseek-r1"),
        fingerprint(grammar_backend="xgrammar"),
        fingerprint(constrained_json_disable_any_whitespace=True),
    ]
    assert len(set(different)) == len(different)
    assert fingerprint("generation_config.json", {"temperature": 0.5}, sampling_defaults="openai") == different[0]
    assert fingerprint(reasoning_parser="glm45") == fingerprint(reasoning_parser="qwen3")
