import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.errors import RequestError
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.formats import MAX_GRAMMAR_BYTES, ebnf, json_object, json_schema, regex, structural_tag
from tests.support.grammars import CALL, END, SPECIAL, accepts, allowed, sample, tokenize
from tests.support.schemas import record, whole


def kind(name, **fields):
    return {"type": name, **fields}


def tag(begin, content, end):
    return kind("tag", begin=begin, content=content, end=end)


def sequence(*elements):
    return kind("sequence", elements=list(elements))


def triggered(triggers, *tags, **options):
    return kind("triggered_tags", triggers=triggers, tags=list(tags), **options)


TEXT, ARGUMENTS, A = kind("any_text"), json_schema(record(a=whole())), '{"a": 1}'
THINKING = sequence(tag("", TEXT, "</think>"), regex(r"\s{0,2}"))
HERMES = triggered(["<tool_call>"], tag("<tool_call>\n", ARGUMENTS, "</tool_call>"))
ONE_CALL = f"<tool_call>\n{A}</tool_call>"
LISTS = r"""
# A list of lists, words and strings
root  ::= "[" ( item ("," " "? item)* )? "]"
item  ::= root
        | [a-z\u00e9-]{1,3} "a"
        | "\"" ( [^"\\] | "\\" . )* "\""
"""
CASES = {
    "reasoning, then JSON": (
        sequence(THINKING, ARGUMENTS),
        [f"a </thin </think>\n{A}", f"<</think>{A}"],
        [A, "</think>", f"</think></think>{A}", f"[TOOL_CALLS]</think>{A}", f"</think>   {A}"],
    ),
    "reasoning, then calls": (
        sequence(THINKING, HERMES),
        ["</think>", f"<tool_call>?</think>\n\nSo <tool{ONE_CALL} and {ONE_CALL}."],
        ["So", "</think><tool_call>?", f"</think><tool_call>\n{A}"],
    ),
    "at least one call": (HERMES | {"at_least_one": True}, [ONE_CALL, f"{ONE_CALL} {ONE_CALL}"], ["", f" {ONE_CALL}"]),
    "at most one call": (HERMES | {"stop_after_first": True}, ["", f"So {ONE_CALL}"], [f"{ONE_CALL} ", ONE_CALL * 2]),
    "special triggers and empty ends": (
        triggered(
            ["[TOOL_CALLS]", SPECIAL[-1][:5]], tag("[TOOL_CALLS]f", ARGUMENTS, ""), tag(SPECIAL[-1], ARGUMENTS, "")
        ),
        [f"So[TOOL_CALLS]f{A}[TOOL_CALLS]f{A} then", f"{SPECIAL[-1]}{A}"],
        ["[TOOL_CALLS]", "[TOOL_CALLS]g", "<|channel|>", list(b"[TOOL_CALLS]g")],
    ),
    "special tokens among text, and an end that ends the text": (
        sequence(tag("", TEXT, "\n<|channel|>final<|message|>"), tag("", ARGUMENTS, "<|call|>")),
        [f"a\n\n<|channel|>final<|message|>{A}<|call|>"],
        [f"a<|channel|>final<|message|>{A}<|call|>", f"\n<|channel|>final<|message|>{A}"],
    ),
    "overlapping triggers": (
        triggered(
            ["<f", "<fn", "\n<f"], tag("<f>", regex("a+"), "a"), tag("<fn>", TEXT, [";", "."]), tag("\n<f!", TEXT, "!")
        ),
        ["<<f>aa<fn>b.\n<f>aaa\n<f!!"],
        ["<f>a", "<fx", "<fn>b", "<f!!"],
    ),
    "many tags": (
        triggered(["<f"], *(tag(f"<f{n}>", ARGUMENTS, "</f>") for n in range(40))),
        [f"<<f1>{A}</f><f12>{A}</f> <"],
        [f"<f40>{A}</f>", "<f1"],
    ),
    "an answer, or a call that looks like one": (
        kind("or", elements=[tag('{"name": "f", "with": ', ARGUMENTS, "}"), json_object()]),
        [A, '{"name": "f"}', '{"name":\n1}', f'{{"name": "f", "with": {A}}}'],
        ['{"name": "f"'],
    ),
    "a call, or an answer that looks like one": (
        kind("or", elements=[tag('{"name": "f", "with": ', ARGUMENTS, "}"), json_schema(record(name=whole()))]),
        ['{"name": 1}', '{"name":  1}', f'{{"name": "f", "with": {A}}}'],
        ['{"name": "f"}', A],
    ),
    "separators": (
        kind("tags_with_separator", tags=[tag("f", ARGUMENTS, ""), tag("ff", ARGUMENTS, ";")], separator=", "),
        ["", f"f{A}, ff{A};, f{A}"],
        [f"f{A}, ", f"ff{A}"],
    ),
    "few repeats": (kind("repeat", min=2, max=3, content=ARGUMENTS), [A * 2, A * 3], [A, A * 4]),
    "many repeats": (kind("repeat", min=2, max=5000, content=tag("<", ARGUMENTS, ">")), [f"<{A}>" * 3], [f"<{A}>"]),
    "tokens": (
        tag(kind("token", token=259), TEXT, kind("token", token="[TOOL_CALLS]")),
        ["<|channel|>a[TOOL_CALLS]"],
        ["a"],
    ),
    "structures": (
        structural_tag({"structures": [{"begin": "<f>", "schema": record(a=whole()), "end": "."}], "triggers": ["<f"]}),
        [f"a<f>{A}.b"],
        ["<f>{}."],
    ),
    "no special token in JSON": (json_object(), [list(b'{"[TOOL_CALLS]": 1}')], ['{"[TOOL_CALLS]": 1}']),
    "a regex": (regex(r"^(?<n>\p{Lu}|(?i:x))/.\d$"), ["É/世1", "x/a1"], ["é/a1", "X/\n1", "X/[TOOL_CALLS]1"]),
    "EBNF": (ebnf(LISTS), ['[[], é-a,aaaa, "]\\"世"]'], ["[a]", '["]', "[[]"]),
    "EBNF that a longest match gets wrong": (ebnf('root ::= "a" root "a" | "aa"'), ["aa", "aaaaaa"], ["aaa"]),
    "EBNF whose quotes are ambiguous": (ebnf('root ::= "<" [^>]* ">" | "<b" root'), ["<b<b>", "<b>"], ["<b"]),
    "Lark": (ebnf('start: "hello" WORD+\nWORD: / [a-z]+/'), ["hello a b"], ["hello"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_format_accepts_its_texts_and_no_others(library, case):
    format, good, bad = CASES[case]
    matcher = library.load(format)
    assert [text for text in good + bad if accepts(matcher, text)] == good


words = st.lists(st.sampled_from(["a", "b", "<", "[TOOL_CALLS]"]), max_size=3).map("".join)
leaves = st.one_of(
    words.map(lambda word: kind("const_string", value=word)),
    st.lists(words.filter(bool), max_size=2).map(lambda excludes: TEXT | {"excludes": excludes}),
    st.sampled_from(["a*", "(ab|b)?", "[<b-z]{1,2}"]).map(regex),
)


def combined(inner):
    tags, flag = st.lists(st.builds(tag, words, inner, words), min_size=1, max_size=2), st.booleans()
    calls = st.builds(
        lambda trigger, tags, **options: triggered(
            [trigger], *(t | {"begin": trigger + t["begin"]} for t in tags), **options
        ),
        words.filter(bool),
        tags,
        at_least_one=flag,
        stop_after_first=flag,
    )
    return st.one_of(
        st.builds(kind, st.sampled_from(["sequence", "or"]), elements=st.lists(inner, min_size=1, max_size=3)),
        st.builds(kind, st.sampled_from(["optional", "star", "plus"]), content=inner),
        st.builds(kind, st.just("repeat"), min=st.integers(0, 2), max=st.sampled_from([-1, 2, 3]), content=inner),
        st.builds(kind, st.just("tags_with_separator"), tags=tags, separator=words, at_least_one=flag),
        st.builds(tag, words, inner, words),
        calls,
    )


@pytest.fixture(scope="module", params=["xgrammar", "outlines"])
def other_library(request):
    return request.getfixturevalue(request.param)


@given(st.recursive(leaves, combined, max_leaves=5), st.randoms(use_true_random=True))
def test_all_backends_allow_the_same_tokens(llguidance, other_library, format, random):
    starts = [llguidance.load(format), other_library.load(format)]
    watched = {END, *(tokenize(word)[0] for word in ("a", "b", "c", "<", "ab", "ba", "[TOOL_CALLS]", "<|channel|>"))}
    for _ in range(4):
        matchers, path = [start.copy() for start in starts], []
        while len(path) < 12 and END not in path:
            ours, theirs = (sorted(watched.intersection(allowed(matcher).tolist())) for matcher in matchers)
            assert ours == theirs, path
            path.append(random.choice(ours))
            for matcher in matchers:
                matcher.accept_token(path[-1])


@pytest.mark.parametrize(
    "pattern", [r"[a-c]{2,4}(\.\d+)?", r"[^\W\d]\S\s\D.", r"(?s)(a|b*|)c??[]/\-^].", "(?i)é?[k-m]"]
)
def test_what_a_regex_writes_matches_it(library, pattern):
    texts = sample(library.load(regex(pattern)), 20)
    assert texts
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in texts)


def test_every_end_of_text_is_allowed_at_the_end_and_after_it(library):
    matcher = library.load(regex("a"))
    for token in (ord("a"), CALL, END):
        matcher.accept_token(token)
        assert allowed(matcher).tolist() == [END, CALL]
    assert len(matcher.next_token_mask()) == 36


def test_copies_move_on_their_own_threads(library):
    start = library.load(sequence(THINKING, HERMES))
    texts = [f"{n}</think>{ONE_CALL * (n % 3)}{'<tool_call>' * (n % 2)}" for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: accepts(start, text), texts)) == [True, False] * 12


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (kind("dispatch", rules=[]), "dispatch"),
        (ARGUMENTS | {"style": "qwen_xml"}, "qwen_xml"),
        (TEXT | {"max_tokens": 5}, "max_tokens"),
        (sequence(kind("const_string")), "value"),
        (triggered(["<a"], tag("<b", TEXT, ">")), "none of the triggers"),
        (kind("repeat", min=2, max=1, content=TEXT), "in order"),
        (regex("(a"), "regex is invalid"),
        (regex(r"(a)\1"), "backreference"),
        (ebnf("root ::= other"), "no rule named other"),
        (ebnf('root ::= "a\n'), "line 1"),
        (ebnf('root ::= "a" root'), "can never end"),
        (ebnf("start: other"), "other"),
    ],
)
def test_an_invalid_format_is_refused_with_its_cause(library, format, cause):
    with pytest.raises(GrammarError, match=cause):
        library.load(format)


def test_text_that_would_swallow_the_json_after_it_is_refused(llguidance):
    assert accepts(llguidance.load(sequence(TEXT | {"excludes": ["{"]}, ARGUMENTS)), f"So {A}")
    with pytest.raises(GrammarError, match="any_text"):
        llguidance.load(sequence(TEXT, ARGUMENTS))


def test_json_may_come_as_a_string_with_a_byte_order_mark():
    assert structural_tag("\ufeff" + json.dumps({"type": "structural_tag", "format": TEXT})) == TEXT
    assert json_schema("true") == json_schema(True)


@pytest.mark.parametrize(
    ("make", "given", "cause"),
    [
        (json_schema, "{", "not valid JSON"),
        (json_schema, "[" * 100_000, "too deeply"),
        (json_schema, "3", "object or a boolean"),
        (regex, "a" * (MAX_GRAMMAR_BYTES + 1), "limit"),
        (structural_tag, {"structures": []}, "triggers"),
    ],
    ids=range(5),
)
def test_a_malformed_field_is_a_request_error(make, given, cause):
    with pytest.raises(RequestError, match=cause):
        make(given)
