"""Kimi's tiktoken.model and Mistral's tekken.json."""

import asyncio
import json
import random

import pytest

from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.detokenizer import Detokenizer
from pdserve.errors import StartupError
from pdserve.loadgen.prompts import load_tokenizer
from pdserve.models.loading.folder import tokenizer_digest
from pdserve.models.loading.tiktoken_formats import KIMI_PATTERN
from tests.support import tiktoken_files as files
from tests.support.models import save_tokenizer
from tests.support.tiktoken_files import ranked_tokens, save_kimi, save_tekken

HELLO = [{"role": "user", "content": "hi"}]


def encode(tokenizer, text, special_tokens=False):
    return asyncio.run(tokenizer.encode(text, 1000, special_tokens=special_tokens))


@pytest.mark.parametrize("kind", ["kimi", "tekken"])
def test_tokens_and_their_bytes_are_those_of_tiktoken(tmp_path, kind):
    if kind == "kimi":
        tokenizer, first_id, tokens, pattern = Tokenizer(save_kimi(tmp_path)), 0, ranked_tokens(), KIMI_PATTERN
    else:
        tokenizer, first_id = Tokenizer(save_tekken(tmp_path)), files.TEKKEN_SPECIAL
        tokens, pattern = ranked_tokens()[: -files.TEKKEN_UNUSED], files.TEKKEN_PATTERN
    oracle, for_benchmarks = files.oracle(pattern, tokens), load_tokenizer(str(tmp_path))
    for seed in range(50):
        text = "".join(random.Random(seed).choices([*files.PIECES, "\0", "ü", "\u3000"], k=12))
        ids = encode(tokenizer, text)
        assert ids == [first_id + rank for rank in oracle.encode(text)]
        assert ids == for_benchmarks.encode(text, add_special_tokens=False).ids
        detokenizer = Detokenizer(tokenizer, None)
        assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == text
    size = first_id + len(tokens)
    assert tokenizer.vocabulary(size + 256, tokenizer.eos_token_ids).token_bytes[first_id:size] == tokens
    assert [tokenizer.token_bytes(token) for token in range(first_id, size)] == tokens


def test_kimi_splits_off_chinese_and_keeps_contractions_and_three_digits(tmp_path):
    split = load_tokenizer(str(save_kimi(tmp_path))).pre_tokenizer.pre_tokenize_str
    words = ["HE'S", " camel", "Case", "中文", "ひら", "123", "4", "==\n", " ", " a", " ", "中", " \n\n", "  "]
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in split(text)] == words


def test_kimi_has_its_named_and_reserved_tokens_and_adds_no_bos(tmp_path):
    tokenizer, first = Tokenizer(save_kimi(tmp_path)), len(ranked_tokens())
    ids = encode(tokenizer, f"<|im_user|><think><|reserved_token_{first + 4}|>[PAD]", special_tokens=True)
    assert ids == [first + 3, first + 11, first + 4, first + 255]
    assert tokenizer.decode(ids, skip_special=True) == "<think>"
    assert tokenizer.eos_token_ids == {first + 1}
    assert not tokenizer.has_token(first + 256)


def test_tekken_has_its_listed_or_early_special_tokens_and_adds_one_bos(tmp_path):
    early = Tokenizer(save_tekken(tmp_path))
    assert encode(early, "[INST][TOOL_CALLS]<SPECIAL_29>", special_tokens=True) == [1, 3, 9, 29]
    assert encode(early, "<s>[INST]", special_tokens=True) == [1, 3]
    assert early.eos_token_ids == {2}
    listed = Tokenizer(save_tekken(tmp_path, ["<unk>", "<s>", "</s>", "[THINK]"], version="v13"))
    assert encode(listed, "[THINK]<SPECIAL_4>") == [3, 4]
    assert listed.settings() != early.settings()


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_chat_template_is_found_in_each_of_its_places(tmp_path, name):
    template = "{{ bos_token + messages[0].content + eos_token }}"
    (tmp_path / name).write_text(json.dumps({"chat_template": template}) if name.endswith("json") else template)
    assert Tokenizer(save_tekken(tmp_path)).render_chat(HELLO, {}) == "<s>hi</s>"


def test_kimi_sees_the_keys_of_its_tools_sorted(tmp_path):
    tokenizer = Tokenizer(save_kimi(tmp_path, chat_template="{{ tools | tojson }}"))
    assert (
        tokenizer.render_chat(HELLO, {}, tools=[{"b": {"d": 1, "c": 2}, "a": 3}]) == '[{"a": 3, "b": {"c": 2, "d": 1}}]'
    )


def test_only_kimis_own_file_comes_before_a_tokenizer_json(tmp_path):
    save_tokenizer(tmp_path)
    digest = tokenizer_digest(tmp_path)
    assert tokenizer_digest(save_tekken(tmp_path)) == digest
    assert "<role>" in Tokenizer(tmp_path).special_tokens.values()
    assert tokenizer_digest(save_kimi(tmp_path)) != digest
    assert "[BOS]" in Tokenizer(tmp_path).special_tokens.values()


@pytest.mark.parametrize(("save", "name"), [(save_kimi, "tiktoken.model"), (save_tekken, "tekken.json")])
def test_the_fingerprint_follows_the_tokens_and_not_how_the_file_was_saved(tmp_path, save, name):
    path = save(tmp_path) / name
    text, before = path.read_text(), (tokenizer_digest(tmp_path), Tokenizer(tmp_path).settings())
    path.write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert (tokenizer_digest(tmp_path), Tokenizer(tmp_path).settings()) == before
    path.write_text(text.replace("YQ==", "YWI="))
    assert tokenizer_digest(tmp_path) != before[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: ["version https://git-lfs.github.com/spec/v1"], "line 1 of .* Git LFS pointer"),
        (lambda lines: lines[:400], "has 400 tokens, but the special tokens .* cut short"),
        (lambda lines: lines[:5] + lines[6:], "6 stands in place of 5"),
        (lambda lines: ["Ig== 0", *lines[1:]], "one token two ids"),
        (lambda lines: ["ISEh 0", *lines[1:]], "no token for the byte 0x21"),
    ],
)
def test_a_damaged_tiktoken_model_is_refused_with_the_cause(tmp_path, change, cause):
    path = save_kimi(tmp_path) / "tiktoken.model"
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(StartupError, match=cause):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("save", "settings", "cause"),
    [
        (save_kimi, {"auto_map": {"AutoTokenizer": ["other.TikTokenTokenizer"]}}, "does not say how to split"),
        (save_kimi, {"added_tokens_decoder": []}, "tokenizer_config.json.*added_tokens_decoder"),
        (save_tekken, {"version": "v13"}, "lists no special_tokens"),
        (save_tekken, {"pattern": "("}, "the pattern in .* is not valid"),
        (save_tekken, {"pattern": None}, r"tekken\.json.*config\.pattern"),
        (save_tekken, {"default_vocab_size": 10**6}, "default_vocab_size 1000000"),
        (save_tekken, {"default_num_special_tokens": 3, "default_vocab_size": 400}, "has 20 special tokens"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(tmp_path, save, settings, cause):
    with pytest.raises(StartupError, match=cause):
        Tokenizer(save(tmp_path, **settings))
