import asyncio
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pdserve.api.input.sampling import TextRules, compile_stop_patterns
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.text_stream import TextStream
from pdserve.errors import RequestError
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support.models import END
from tests.support.tokenizers import save_sentencepiece


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    return save_sentencepiece(tmp_path_factory.mktemp("spaced"))


@pytest.fixture(scope="module", params=["tiny", "spaced", pytest.param("smol", marks=pytest.mark.matrix)])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


def encode(tokenizer, text):
    return asyncio.run(tokenizer.encode(text, 1000, special_tokens=False))


def stream(tokenizer, text, prompt="b", reasoning_parser=None, **rules):
    ids, deltas = encode(tokenizer, text), []
    out = TextStream(tokenizer, encode(tokenizer, prompt), TextRules(**rules), reasoning_parser)
    for index, token in enumerate(ids):
        deltas.append(out.push(token, last=index == len(ids) - 1))
        if out.matched:
            break
    return deltas, out.matched


def compile_pattern(pattern):
    return compile_stop_patterns([pattern])[pattern]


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
def test_the_bytes_of_tokens_are_those_of_their_text(tokenizer, text):
    assert b"".join(map(tokenizer.token_bytes, encode(tokenizer, text))) == text.encode()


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
        len(compile_stop_patterns([r'\{"id": 123456\}', r"\w{8}(-\w{4}){3}-\w{12}", "a{4000}", "a{4000}", "b{4000}"]))
        == 4
    )
    with pytest.raises(RequestError, match="written out"):
        compile_stop_patterns(["a{4000}", "b{4000}", "c{4000}"])


def test_a_stop_pattern_that_backtracks_without_end_fails_its_own_request(tiny):
    with pytest.raises(RequestError, match="takes too long"):
        stream(Tokenizer(tiny), "a" * 200, patterns=(compile_pattern(r"(a|aa)+(?!a)\1b"),))


def test_a_run_of_broken_characters_keeps_flowing(tiny):
    tokenizer = Tokenizer(tiny)
    (lead, tail), out = encode(tokenizer, "é"), TextStream(tokenizer, [1], TextRules())
    early = "".join(out.push(lead, last=False) for _ in range(100))
    assert (len(early) > 90, early + out.push(tail, last=True)) == (True, "\ufffd" * 99 + "é")


def test_markers_stay_where_other_special_tokens_are_skipped(tiny):
    out = TextStream(Tokenizer(tiny), [1], TextRules(markers=("<begin>",)))
    assert [out.push(token, last=False) for token in (END - 2, END - 1, END, 64, 9999)] == ["", "<begin>", "", "a", ""]


def test_only_a_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(smol):
    tokenizer, text = Tokenizer(smol), " international" * 8000
    assert len(asyncio.run(tokenizer.encode(text, 8000, special_tokens=False))) == 8000
    with pytest.raises(RequestError, match="too long for the context of 8000"):
        asyncio.run(tokenizer.encode(" cat" * 80000, 8000, special_tokens=False))


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        ({"stop": ("<role>",)}, "a<begin>b<role>c", ("ab", "<role>")),
        ({"stop": ("<role>",), "keep_stop": True}, "a<role>c", ("a<role>", "<role>")),
        ({"stop": ("\n<role>user",)}, "a\n<role>us\n<role>user b", ("a\nus", "\n<role>user")),
        ({"stop": ("<role>user",)}, "a<role>use", ("ause", None)),
        ({"stop": ("ab", "role")}, "<role>a<role>b", ("", "ab")),
        ({"patterns": (compile_pattern(r"\<role\>\d"),)}, "a<role>b<role>1c", ("ab", r"\<role\>\d")),
    ],
)
def test_a_stop_rule_sees_a_skipped_special_token_only_if_it_spells_it(tiny, rules, text, expected):
    deltas, matched = stream(Tokenizer(tiny), text, **rules)
    assert ("".join(deltas), matched) == expected


def test_the_special_tokens_of_a_grammar_are_part_of_its_text(tiny):
    assert "".join(stream(Tokenizer(tiny), "<begin>a", under_grammar=True)[0]) == "<begin>a"


ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


def stream_with_reasoning(tokenizer, text, parser="qwen3", prompt="", **rules):
    plan = OutputFormat("auto", parser, None).plan(PromptEnd(prompt), OutputOptions())
    deltas, matched = stream(tokenizer, text, reasoning_parser=plan.make_parser(), markers=plan.markers, **rules)
    return "".join(deltas), matched


@given(texts, texts, st.text("ab \n", min_size=1, max_size=2), st.data())
def test_stop_strings_pass_over_reasoning_and_hold_in_the_answer(tokenizer, thought, answer, stop, data):
    parser, prompt, lead = data.draw(
        st.sampled_from(
            [
                ("qwen3", "", f"\n<think>{thought}</think>\n\n"),
                ("qwen3", "<think>", f"{thought}</think>"),
                ("qwen3", "", ""),
                ("gpt-oss", "", ANALYSIS + thought + FINAL),
            ]
        )
    )
    answer = answer.lstrip() if lead and parser == "qwen3" else answer
    before, found, _ = answer.partition(stop)
    streamed = stream_with_reasoning(tokenizer, lead + answer, parser, prompt, stop=(stop,))
    assert streamed == (lead + before, found or None)


def test_a_stop_pattern_starts_with_the_answer_and_one_that_spells_a_marker_holds_in_reasoning(tiny):
    tokenizer, text = Tokenizer(tiny), "<think>a<role>b</think>\nab"
    assert stream_with_reasoning(tokenizer, text, patterns=(compile_pattern("^a"),))[0] == "<think>ab</think>\n"
    assert stream_with_reasoning(tokenizer, text, stop=("</think>",)) == ("<think>ab", "</think>")
    assert stream_with_reasoning(tokenizer, text, stop=("<role>",)) == ("<think>a", "<role>")
