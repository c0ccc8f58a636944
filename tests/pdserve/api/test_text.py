import asyncio

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from pdserve.api.text import TextRules, TextStream
from pdserve.api.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    """Like Llama 2's: a mark for spaces that the first word loses, and a token for each byte."""
    words = ["\u2581", "a", "b", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("\u2581", "a")], byte_fallback=True)
    inner, d = tokenizers.Tokenizer(model), tokenizers.decoders
    inner.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    inner.decoder = d.Sequence([d.Replace("\u2581", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("spaced")
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["tiny", "smol", "spaced"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


def encode(tokenizer, text):
    return asyncio.run(tokenizer.encode(text, 1000, special_tokens=False))


def stream(tokenizer, text, prompt="b", **rules):
    ids, deltas = encode(tokenizer, text), []
    out = TextStream(tokenizer, encode(tokenizer, prompt), TextRules(**rules))
    for index, token in enumerate(ids):
        deltas.append(out.push(token, last=index == len(ids) - 1))
        if out.matched:
            break
    return deltas, out.matched


texts = st.text("ab \n.é世🙂", min_size=1, max_size=30)


@given(texts, texts)
@example("\n a", "🙂\n")
@example("世 a", "世世")
def test_the_deltas_make_up_the_text_and_never_split_a_character(tokenizer, text, prompt):
    assert "".join(stream(tokenizer, text, prompt)[0]) == text


@given(texts, st.text("ab é", min_size=1, max_size=3), st.booleans())
def test_no_part_of_a_stop_string_leaks(tokenizer, text, stop, keep):
    deltas, matched = stream(tokenizer, text, stop=(stop,), keep_stop=keep)
    before, found, _ = text.partition(stop)
    assert ("".join(deltas), matched) == (before + found * keep, found or None)


def test_text_is_held_back_only_while_it_could_become_a_stop_string(tiny):
    assert stream(Tokenizer(tiny), "xabay", stop=("abc",))[0] == ["x", "", "", "ab", "ay"]


def test_offsets_count_characters(tiny):
    tokenizer = Tokenizer(tiny)
    out = TextStream(tokenizer, [1], TextRules(stop=("a世x",)))
    for token in encode(tokenizer, "a世b"):
        out.push(token, last=False)
    assert out.offsets == [0, 1, 1, 1, 2]


@given(texts)
def test_the_pieces_of_tokens_are_the_bytes_of_their_text(tokenizer, text):
    assert b"".join(map(tokenizer.piece, encode(tokenizer, text))) == text.encode()
