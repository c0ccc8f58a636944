"""The streamed text is the tokenizer's own decoding, for any tokens of any tokenizer."""

import asyncio
from functools import cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer

from pdserve.api.input.sampling import TextRules
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.detokenizer import MAX_HELD_TOKENS
from pdserve.api.output.text_stream import TextStream
from pdserve.errors import RequestError
from pdserve.models.loading.folder import tokenizer_digest
from tests.support import models, tokenizers

SAVERS = {
    "byte level": models.save_tokenizer,
    "sentencepiece": tokenizers.save_sentencepiece,
    "metaspace": partial(tokenizers.save_sentencepiece, metaspace=True),
    "wordpiece": tokenizers.save_wordpiece,
    "word ends": tokenizers.save_word_ends,
}
FURTHER_CASES = ("metaspace", "word ends")  # of the kinds that "sentencepiece" and "wordpiece" stand for
KINDS = [pytest.param(name, marks=pytest.mark.matrix) if name in FURTHER_CASES else name for name in SAVERS]
BOS = 1


@pytest.fixture(scope="module", params=[*KINDS, "smol"])
def pair(request, tmp_path_factory):
    """Our tokenizer, and that of transformers."""
    if request.param == "smol":
        folder = request.getfixturevalue("smol")
    else:
        SAVERS[request.param](folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(tokenizers.save_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


def encode(tokenizer, text, special_tokens=False):
    return asyncio.run(tokenizer.encode(text, 10_000, special_tokens=special_tokens))


def deltas(tokenizer, tokens, prompt=(), **rules):
    stream = TextStream(tokenizer, list(prompt), TextRules(continues_prompt=bool(prompt), **rules))
    return [stream.push(token, last=at == len(tokens)) for at, token in enumerate(tokens, 1)]


def draw_tokens(data, oracle):
    """Any tokens, among them whole and cut characters, spaces in every spelling, and ids beyond the vocabulary."""
    size = len(oracle)
    phrases = [oracle.encode(text, add_special_tokens=False) for text in ("世", "🙂é", " a", "  ", "\n", "\ufffd")]
    phrases += [phrase[:-1] for phrase in phrases] + [[oracle.eos_token_id], [size + 5], [min(3 + 0x20, size - 1)]]
    one = st.integers(0, size - 1).map(lambda token: [token])
    return [token for part in data.draw(st.lists(one | st.sampled_from(phrases), max_size=25)) for token in part]


@given(st.data(), st.booleans())
def test_a_message_is_what_the_tokenizer_decodes(pair, data, skip):
    tokenizer, oracle = pair
    tokens = draw_tokens(data, oracle)
    assert "".join(deltas(tokenizer, tokens, skip_special=skip)) == oracle.decode(tokens, skip_special_tokens=skip)


@given(st.data(), st.sampled_from(["a", "b a", "世 b"]))
def test_a_completion_is_what_it_adds_to_the_decoding_of_its_prompt(pair, data, text):
    tokenizer, oracle = pair
    prompt, tokens = oracle.encode(text), draw_tokens(data, oracle)
    streamed = "".join(deltas(tokenizer, tokens, prompt, skip_special=False))
    assert oracle.decode(prompt) + streamed == oracle.decode(prompt + tokens)


@cache
def vocabulary_of(tokenizer, size, end):
    return tokenizer.vocabulary(size, {end})


@given(st.data())
def test_a_completion_is_the_text_that_a_grammar_saw_whatever_the_prompt_ends_in(pair, data):
    tokenizer, oracle = pair
    if type(oracle.backend_tokenizer.decoder).__name__ in ("WordPiece", "BPEDecoder"):
        with pytest.raises(RequestError, match="does not support this model's tokenizer"):
            vocabulary_of(tokenizer, len(oracle), oracle.eos_token_id)
        return
    vocabulary = vocabulary_of(tokenizer, len(oracle), oracle.eos_token_id)
    text = data.draw(st.text("aH \né世🙂\ufffd", max_size=12))
    by_bytes = {word: token for token, word in reversed(list(enumerate(vocabulary.token_bytes[:400])))}
    tokens = []
    for letter in text:  # each in its usual tokens, or byte by byte
        spelled = [by_bytes[bytes([byte])] for byte in letter.encode()]
        tokens += data.draw(st.sampled_from([spelled, oracle.encode(letter, add_special_tokens=False)]))
    assert b"".join(vocabulary.token_bytes[token] for token in tokens) == text.encode()
    assert "".join(deltas(tokenizer, tokens, draw_tokens(data, oracle) or [BOS])) == text


def test_a_long_run_of_byte_tokens_keeps_flowing_and_stays_whole(sentencepiece):
    text = "世🙂\n" * 200
    streamed = deltas(sentencepiece, encode(sentencepiece, text))
    assert "".join(streamed) == text
    assert max(len(delta.encode()) for delta in streamed) <= MAX_HELD_TOKENS + 4


def test_a_stop_string_in_byte_tokens_ends_the_text_at_once(sentencepiece):
    stream = TextStream(sentencepiece, [BOS], TextRules(stop=("\n",)))
    assert [stream.push(token, last=False) for token in encode(sentencepiece, "a世\n")] == ["a", "", "", "", "世"]
    assert stream.matched == "\n"


def test_a_prompt_gets_one_bos_unless_it_declines(sentencepiece):
    plain = encode(sentencepiece, "[INST] a")
    assert BOS not in plain
    assert encode(sentencepiece, "[INST] a", True) == encode(sentencepiece, "<s>[INST] a", True) == [BOS, *plain]


@pytest.mark.parametrize(
    ("adds_bos", "settings", "count"),
    [
        (False, {}, 0),
        (False, {"add_bos_token": True}, 1),
        (False, {"add_bos_token": True, "tokenizer_class": "LlamaTokenizerFast"}, 1),
        (True, {"add_bos_token": True}, 1),
        (True, {"add_bos_token": False, "tokenizer_class": "LlamaTokenizerFast"}, 0),
    ],
)
def test_the_tokenizers_config_says_whether_a_prompt_gets_bos(tmp_path, adds_bos, settings, count):
    tokenizer = Tokenizer(tokenizers.save_sentencepiece(tmp_path, adds_bos=adds_bos, **settings))
    assert encode(tokenizer, "a", True).count(BOS) == count


def test_a_folder_with_only_a_sentencepiece_model_works(tmp_path):
    sentences = iter(["the cat sat on the mat"] * 20)
    options = {"vocab_size": 280, "model_type": "bpe", "byte_fallback": True, "hard_vocab_limit": False}
    SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=tmp_path / "tokenizer", minloglevel=2, **options
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    tokenizer = Tokenizer(tmp_path)
    bos, *tokens = encode(tokenizer, "the cat 世", True)
    assert (bos, "".join(deltas(tokenizer, tokens))) == (BOS, "the cat 世")
    assert tokenizer_digest(tmp_path) != "none"


def test_the_offsets_of_a_prompts_tokens_follow_its_text(sentencepiece):
    assert sentencepiece.offsets("Hé a", len(encode(sentencepiece, "Hé a", True))) == [0, 0, 1, 1, 2]
