"""The backend for regular languages. The tests of formats, schemas and drafts run on it too."""

import itertools
import json
import re
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.formats import ebnf, json_object, json_schema, regex
from pdserve.parsers.call_writer import Call, write_calls
from pdserve.parsers.model_formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningState
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_grammar import output_grammar
from tests.support.calls import CODE, STRING, Speller
from tests.support.grammars import CALL, END, accepts, allowed, sample, tokenize
from tests.support.needs import cases
from tests.support.schemas import BOOLEAN, NULL, SCHEMAS, array, record, text, whole

REGULAR_SCHEMAS = [schema for schema in SCHEMAS if "link" not in schema.get("$defs", {})]
FURTHER_SCHEMAS = [
    {},
    {"properties": {"": whole(), "a": whole(), "\n": NULL}, "additionalProperties": BOOLEAN},
    {"type": "string", "pattern": r'^(a"\\\n|b).[^a]$'},
    *({"type": "string", "format": name} for name in ("email", "ipv6", "uri")),
    {"type": "string", "pattern": "^(?!ab)[ab]+$", "minLength": 2, "maxLength": 20},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.25},
    whole(-(2**63), 2**63 - 1),
]


@pytest.mark.parametrize("any_whitespace", [True, False])
def test_every_finished_text_is_valid(outlines, any_whitespace):
    for schema in REGULAR_SCHEMAS + FURTHER_SCHEMAS:
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        texts = sample(outlines.load(json_schema(schema), any_whitespace), 8)
        assert texts, schema
        assert all(validator.is_valid(json.loads(written)) for written in texts), (schema, texts)


def test_it_accepts_what_llguidance_writes(llguidance, outlines):
    for schema in REGULAR_SCHEMAS:
        matcher = outlines.load(json_schema(schema), any_whitespace=False)
        for written in sample(llguidance.load(json_schema(schema), any_whitespace=False), 4):
            assert accepts(matcher, written) or "\\" in written or "-0" in written, (schema, written)


@pytest.mark.parametrize("pattern", ["a|ab", "a(bb)?", "a*?b??", "(a|b)*?", "(|a)(ab|b){0,2}", "\0n?|[\0-a]e|[\0]s"])
def test_a_regex_accepts_exactly_what_python_matches(outlines, pattern):
    matcher = outlines.load(regex(pattern))
    for written in all_texts("abnes\0" if "\0" in pattern else "ab", 3):
        assert accepts(matcher, written) == bool(re.fullmatch(pattern, written)), written


def all_texts(letters, max_length):
    return ["".join(each) for length in range(max_length + 1) for each in itertools.product(letters, repeat=length)]


@settings(max_examples=20)
@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_free_text_is_exactly_that_without_its_excludes(outlines, excludes):
    matcher = outlines.load({"type": "any_text", "excludes": excludes})
    for written in all_texts("ab", 5) + all_texts("abc", 3):
        assert accepts(matcher, written) == (not any(exclude in written for exclude in excludes)), written


bounds = st.one_of(st.integers(-1200, 1200), st.integers(-1200, 1200).map(lambda hundredths: hundredths / 100))


@settings(max_examples=20)
@given(
    st.sampled_from(["integer", "number"]),
    st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]), bounds, min_size=1
    ),
)
def test_a_number_is_accepted_exactly_within_its_bounds(outlines, kind, keywords):
    schema = {"type": kind} | keywords
    try:
        matcher = outlines.load(json_schema(schema))
    except GrammarError as error:
        assert "no JSON value" in str(error)
        reject()
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert all(is_valid(json.loads(written)) for written in sample(matcher, 4))
    steps = [1, 10, 100] if kind == "integer" else [1, Decimal("0.1"), Decimal("0.001")]
    for bound, step, sign in itertools.product([0, *keywords.values()], steps, [-1, 0, 1]):
        near = (int(bound) if kind == "integer" else Decimal(str(bound))) + sign * step
        if near not in map(Decimal, map(str, keywords.values())) or len(keywords) == 1:  # a lone value has one spelling
            assert accepts(matcher, str(near)) == is_valid(json.loads(str(near))), near


@pytest.mark.parametrize("required", ["", "a", "c", "e", "bd"])
def test_any_optional_properties_may_be_left_out(outlines, required):
    matcher = outlines.load(json_schema({"properties": dict.fromkeys("abcde", NULL), "required": list(required)}))
    for names in (names for count in range(6) for names in itertools.combinations("abcde", count)):
        assert accepts(matcher, json.dumps(dict.fromkeys(names))) == set(required).issubset(names), names


def test_many_optional_properties_compile(outlines):
    matcher = outlines.load(json_schema({"properties": {f"field {number}": BOOLEAN for number in range(60)}}))
    assert accepts(matcher, '{"field 7": true, "field 59": false}')


def test_a_listed_name_cannot_return_as_an_additional_one(outlines):
    matcher = outlines.load(json_schema({"properties": {"ab": NULL, "\n": NULL}, "additionalProperties": BOOLEAN}))
    assert accepts(matcher, '{"ab": null, "a": true, "abc": true, "": false}')
    assert not any(accepts(matcher, f'{{"{name}": true}}') for name in ("ab", r"a\u0062", r"\n", r"\u000a"))


def test_any_json_object_has_three_levels_and_single_spaces(outlines):
    matcher = outlines.load(json_object())
    assert accepts(matcher, '{ "a":[1.5e3, {"b" : "é\\n"}], "c": null }')
    assert not accepts(matcher, '{"a": [[[]]]}')
    assert not accepts(matcher, '{"a":  1}')


def test_reasoning_is_free_and_the_call_after_it_is_not(outlines):
    reasoning = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": "</think>"}
    call = {"type": "tag", "begin": "[TOOL_CALLS]f", "content": json_schema(record(a=whole())), "end": "<|call|>"}
    matcher = outlines.load({"type": "sequence", "elements": [reasoning, call]})
    good = '世 </thin <</think>[TOOL_CALLS]f{"a": 1}<|call|>'
    assert accepts(matcher, good)
    assert not accepts(matcher, good.replace("1", "100"))
    assert not accepts(matcher, "</think>" + good)
    assert not accepts(matcher, [*b"</think>[TOOL_CALLS]", *tokenize('f{"a": 1}<|call|>')])


@pytest.mark.usefixtures("outlines")
@pytest.mark.parametrize("name", cases("qwen3_coder", rest=["glm47", "deepseekv32", "gemma4", "pythonic"]))
def test_a_forced_call_is_held_to_its_schema_in_a_format_that_is_not_json(name):
    optional = {f"flag_{number:02}": BOOLEAN for number in range(12)}
    schema = {"properties": {"code": STRING, **optional, "line": whole(1, 500), "note": text(6)}, "required": ["line"]}
    options = OutputOptions((ToolSpec("edit", schema, strict=True),), "required")
    call_format = TOOL_CALL_FORMATS[name][0]
    speller = Speller("outlines", call_format, special=True)
    matcher = speller.load(output_grammar(options, REASONING_FORMATS["qwen3"], ReasoningState.OPEN, call_format))

    def allows(**arguments):
        call = write_calls(call_format, [Call("edit", arguments)], numbered=False)
        return speller.allows(matcher, f"Hm.</think>\n\n{call}")

    assert allows(code=CODE, flag_07=True, line=500, note="<b>")
    assert not allows(line=501) and not allows(code="") and not allows(line=1, note="seven x")


def test_every_end_of_text_is_allowed_at_the_end_and_nothing_else_after_it(outlines):
    matcher = outlines.load(regex("a+"))
    matcher.accept_token(ord("a"))
    for token in (CALL, END):
        matcher.accept_token(token)
        assert allowed(matcher).tolist() == [END, CALL]
    assert len(matcher.next_token_mask()) == 36


def test_ebnf_without_recursion_works(outlines):
    assert accepts(outlines.load(ebnf('root ::= word ("," word)*\nword ::= [a-z]+')), "ab,c")


DOUBLING = "\n".join(
    ["root ::= r0", *(f"r{level} ::= r{level + 1} r{level + 1}" for level in range(40)), 'r40 ::= "a"']
)


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (ebnf('root ::= "(" root ")" | "a"'), "recursive rule"),
        (ebnf('start: "a"'), "Lark"),
        (ebnf(DOUBLING), "longer than 4 MiB"),
        (regex("a{70000}"), "65,535 states"),
        (regex("(a" * 85 + ")?" * 85), "this deep"),
        (json_schema(array({"$ref": "#"})), r"recursive \$ref"),
        (json_schema(text(5001)), "maxLength above 5,000"),
        (json_schema({"pattern": "^a+$", "maxLength": 500}), "pattern, format and length together"),
        (json_schema({"patternProperties": {"^a$": NULL}}), "patternProperties"),
        (json_schema({"type": "object", "maxProperties": 2}), "maxProperties"),
        (json_schema({"type": "number", "multipleOf": 0.5}), "multipleOf"),
        (json_schema({"type": "integer", "multipleOf": 3}), "multipleOf"),
        (json_schema({"minimum": 1e-8, "maximum": 2e-8}), "6 decimals"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_enforce_is_refused_with_the_way_out(outlines, format, cause):
    with pytest.raises(GrammarError, match=f"{cause}.*try --grammar-backend llguidance"):
        outlines.load(format)
