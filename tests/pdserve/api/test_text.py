import asyncio
import re

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from pdserve.api.stops import compile_patterns
from pdserve.api.text import TextRules, TextStream
from pdserve.api.tokenizer import Tokenizer
from pdserve.errors import RequestError
from tests.support.models import END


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


def compile_pattern(pattern):
    return compile_patterns([pattern])[pattern]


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


@given(texts, st.sampled_from([r"a[b ]\.", r"(?<=b)\n", r"é.*世", r"^a", r"(ab|b a)"]))
def test_no_part_of_a_stop_patterns_match_leaks(tokenizer, text, pattern):
    deltas, matched = stream(tokenizer, text, patterns=(compile_pattern(pattern),))
    match = re.search(pattern, text)
    assert ("".join(deltas), matched) == ((text[: match.start()], pattern) if match else (text, None))


HUGE = [
    "((a{99}){99}){99}",
    "p{2000000}",
    "(?:" + "[ab]" * 150 + "){999}",
    "(?x)a{1 000 000}",
    "(a{999}[[:word:])(]){999}",
]


@pytest.mark.parametrize("pattern", [*HUGE, "(" * 900, "(?P<", "a|"], ids=lambda pattern: pattern[:20])
def test_a_stop_pattern_that_is_invalid_or_huge_is_refused(pattern):
    with pytest.raises(RequestError, match="stop_regex"):
        compile_pattern(pattern)


def test_the_limit_on_stop_patterns_is_on_a_bodys_sum_and_spares_ordinary_ones():
    assert (
        len(compile_patterns([r'\{"id": 123456\}', r"\w{8}(-\w{4}){3}-\w{12}", "a{4000}", "a{4000}", "b{4000}"])) == 4
    )
    with pytest.raises(RequestError, match="written out"):
        compile_patterns(["a{4000}", "b{4000}", "c{4000}"])


def test_a_stop_pattern_that_backtracks_without_end_fails_its_own_request(tiny):
    with pytest.raises(RequestError, match="takes too long"):
        stream(Tokenizer(tiny), "a" * 200, patterns=(compile_pattern(r"(a|aa)+(?!a)\1b"),))


def test_a_run_of_broken_characters_keeps_flowing(tiny):
    tokenizer = Tokenizer(tiny)
    (lead, tail), out = encode(tokenizer, "é"), TextStream(tokenizer, [1], TextRules())
    early = "".join(out.push(lead, last=False) for _ in range(100))
    assert (len(early) > 90, early + out.push(tail, last=True)) == (True, "\ufffd" * 99 + "é")


def test_markers_stay_where_other_special_tokens_are_skipped(tiny):
    out = TextStream(Tokenizer(tiny), [1], TextRules(markers=frozenset(["<begin>"])))
    assert [out.push(token, last=False) for token in (END - 2, END - 1, END, 64, 9999)] == ["", "<begin>", "", "a", ""]


def test_only_a_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(smol):
    tokenizer, text = Tokenizer(smol), " international" * 8000
    assert len(asyncio.run(tokenizer.encode(text, 8000, special_tokens=False))) == 8000
    with pytest.raises(RequestError, match="too long for the context of 8000"):
        asyncio.run(tokenizer.encode(" cat" * 80000, 8000, special_tokens=False))
