"""Every format of the tables reads back what is written in it, and gives each value the type of its schema."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.parsers.call_format import ValueSyntax
from pdserve.parsers.call_writer import Call, write_calls
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ToolCallStart
from pdserve.parsers.fixed_text import pieces
from pdserve.parsers.model_formats import TOOL_CALL_ALIASES, TOOL_CALL_FORMATS
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support.needs import cases
from tests.support.parsers import ParsedOutput, read
from tests.support.tool_calls import CALLS, OPTIONS

ONE_OF_A_KIND = ["qwen3_coder", "gemma4", "pythonic"]
each_format = pytest.mark.parametrize("name", TOOL_CALL_FORMATS)
main_formats = pytest.mark.parametrize(
    "name", cases(*ONE_OF_A_KIND, rest=[name for name in TOOL_CALL_FORMATS if name not in ONE_OF_A_KIND])
)
SHORT = [Call("write", {"text": "a\n<b>", "count": 12, "options": {"k": [True]}}), Call("write_all", {})]


def plan(name, parameters=None, prompt=""):
    options = OutputOptions((ToolSpec("f", parameters, False),), "auto") if parameters is not None else OPTIONS
    return OutputFormat(name, "qwen3", None).plan(PromptEnd(prompt), options)


def written(name, calls):
    return write_calls(TOOL_CALL_FORMATS[name][0], calls)


def as_pairs(calls):
    return [(call.name, call.arguments) for call in calls]


@each_format
def test_calls_are_read_back_after_reasoning_and_content(name):
    content = "" if TOOL_CALL_FORMATS[name][0].start_is_optional else "On it [now]."
    output = read(plan(name), f"<think>Hm.</think>{content}\n{written(name, CALLS)}\n")
    assert (output.reasoning, output.content, output.decoded_calls) == ("Hm.", content, as_pairs(CALLS))


@each_format
def test_a_call_of_an_unknown_tool_is_content(name):
    text = written(name, [Call("write_more", {"text": "a"})])
    assert read(plan(name), text) == ParsedOutput(content=text)


@pytest.mark.parametrize("name", [name for name, (first, *_) in TOOL_CALL_FORMATS.items() if first.key_values])
def test_a_string_may_contain_each_marker_of_its_format(name):
    markers = pieces(written(name, SHORT))
    calls = [Call("write", {"text": "".join(f"{marker} x " for marker in markers), "count": 1})]
    assert read(plan(name), written(name, calls)).decoded_calls == as_pairs(calls)


@each_format
def test_a_long_string_streams_as_it_comes(name):
    head, _ = written(name, [Call("write", {"note": "@"})]).split("@")
    parser = plan(name).make_parser()
    assert isinstance(parser.push(head + "A", last=False)[0], ToolCallStart)
    assert parser.push("b c", last=False) == [ArgumentsDelta(0, "b c")]


@main_formats
def test_an_output_cut_anywhere_loses_no_value_and_shows_no_unfinished_one_as_whole(name):
    calls = [Call("write", {"note": "XYZ", "options": {"k": "QJ"}}), Call("write", {"text": "VW"})]
    text = written(name, calls)
    fixed_letters = set(written(name, [Call("write", {"note": "", "count": 1})] * 2))
    for length in range(len(text)):
        output = read(plan(name), text[:length], cuts=[length // 2], ending="limit")
        returned = output.content + "".join(arguments for _, arguments in output.calls)
        assert all(letter in returned for letter in set("XYZQJVW") - fixed_letters if letter in text[:length]), length
        for (_, arguments), call in zip(output.calls, calls, strict=False):
            try:
                assert json.loads(arguments) == call.arguments, length
            except ValueError:
                assert arguments.startswith("{")


@main_formats
@given(data=st.data())
def test_a_damaged_output_is_read_alike_however_it_is_cut_and_its_arguments_are_json(name, data):
    parts = pieces(written(name, SHORT))
    scraps = st.lists(st.sampled_from([*parts, *"\\'\"\n x"]), max_size=4)
    for at, length, added in data.draw(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 4), scraps), max_size=3)):
        at = len(parts) * at // 100
        parts[at : at + length] = added
    output = read(plan(name), "".join(parts))
    if TOOL_CALL_FORMATS[name][0].key_values:
        assert all(isinstance(arguments, dict) for _, arguments in output.decoded_calls)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=4), values, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=2), st.text(max_size=12))
def test_what_python_prints_is_read_as_the_same_value(value, text):
    call = f"[f(a={value!r}, b={text!r})]"
    assert read(plan("pythonic", {}), call, cuts=[5]).decoded_calls == [("f", {"a": value, "b": text})]


DEFINITIONS = {"Id": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}}
OPTIONAL_STRING = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '\n "a" \n', '\n "a" \n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 123 ", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e-07", 1e-7),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None, (1, 2,)]", ["a", None, [1, 2]]),
        ({"type": "object"}, "{'a': ", "{'a': "),
        ({"type": "array"}, "[" * 3000, "[" * 3000),
        (OPTIONAL_STRING, "None", None),
        (OPTIONAL_STRING, "Nonesuch", "Nonesuch"),
        (OPTIONAL_STRING, "true", "true"),
        (OPTIONAL_STRING, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"]}, "[a] b", "[a] b"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/Id"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/Id"}]}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", "7"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "7", "7"),
        ({}, "7", 7),
        ({}, "007", "007"),
        ({}, '"a"', '"a"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    planned = plan("qwen3_coder", {"properties": {"a": schema}, "$defs": DEFINITIONS})
    ((_, arguments),) = read(planned, written("qwen3_coder", [Call("f", {"a": text})])).decoded_calls
    assert (arguments, type(arguments["a"])) == ({"a": value}, type(value))


def test_none_is_a_word_in_a_format_that_writes_null():
    planned = plan("glm47", {"properties": {"a": OPTIONAL_STRING}})
    assert read(planned, written("glm47", [Call("f", {"a": "None"})])).decoded_calls == [("f", {"a": "None"})]


def test_a_format_that_marks_strings_needs_no_schema():
    calls = [Call("f", {"a": "1", "b": 1})]
    assert read(plan("deepseekv32", {}), written("deepseekv32", calls)).decoded_calls == as_pairs(calls)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_coder", "<tool_call><function=f><parameter=a>x</parameter></function></tool_call>", {"a": "x"}),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</tool_call>", {"a": "x"}),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\nx", {"a": "x"}),
        ("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>", {"a": "x"}),
        ("pythonic", '[\n  f(a = """x\n"y" z""", b=true,),\n]', {"a": 'x\n"y" z', "b": True}),
        ("pythonic", r"[f(a='\ud83d\ude00 \d', b=Paris)]", {"a": "😀 \\d", "b": "Paris"}),
        ("gemma4", "<|tool_call>call:f{a:{x:y z:1,b:[]},b:None}<tool_call|>", {"a": {"x:y z": 1, "b": []}, "b": None}),
    ],
)
def test_a_call_may_be_spelled_more_loosely_than_templates_do(name, text, arguments):
    output = read(plan(name, {}), text)
    assert (output.content, output.decoded_calls) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "See [f] and [f(x)](url), or [1, 2]."),
        ("functionary-v3.2", "Try:\n>>> f\n{'a': 1}"),
        ("firefunction", "Import functools, then use functools[0]."),
        ("command-r", "Action: none."),
        ("glm47", "Write <tool_call> first."),
    ],
)
def test_ordinary_text_that_begins_like_a_call_is_content(name, text):
    assert read(plan(name, {}), text) == ParsedOutput(content=text)


def test_a_marker_that_reasoning_mentions_does_not_hold_the_stream_back():
    parser = plan("glm47", prompt="<think>").make_parser()
    assert "".join(delta.text for delta in parser.push("A <tool_call> is due", last=False)) == "A <tool_call> is due"


def test_kimis_calls_keep_the_numbers_that_the_model_wrote():
    text = written("kimi_k2", [Call("f", {})] * 3).replace(":0", ":7").replace(":1", ":x")
    assert read(plan("kimi_k2", {}), text).ids == ["7", None, "2"]


def test_functionary_goes_on_from_the_marker_that_ends_its_prompt():
    planned = plan("functionary-v3.2", {}, prompt=">>>")
    assert read(planned, "f\n{}") == ParsedOutput(calls=[("f", "{}")])
    assert read(planned, "all\nYes.>>>f\n{}") == ParsedOutput(content="Yes.", calls=[("f", "{}")])
    without_tools = OutputFormat("functionary-v3.2", "auto", None).plan(PromptEnd(">>>"), OutputOptions())
    assert without_tools.make_parser().push("all\nYes.", last=True) == [ContentDelta("Yes.")]


@pytest.mark.parametrize("name", [*ONE_OF_A_KIND, "minimax-m2"])
@pytest.mark.parametrize("key", ["text", "options"])
def test_a_push_does_no_more_work_late_in_a_long_value(name, key):
    pairs = TOOL_CALL_FORMATS[name][0].key_values
    head, _ = written(name, [Call("write", {key: "@" if key == "text" else ["@"]})]).split("@")
    unit = f"{pairs.after_value}{pairs.quote} (" if pairs.syntax is not ValueSyntax.PYTHON else "\\n ("
    unit += f"{pairs.quote} x"

    def steps():
        events = []
        sys.setprofile(lambda *event: events.append(None))
        parser.push(unit, last=False)
        sys.setprofile(None)
        return len(events), len(parser._cursor._buffer)

    parser = plan(name).make_parser()
    parser.push(head + unit * 3, last=False)
    early = steps()
    parser.push(unit * 500, last=False)
    assert steps() == early


def test_the_names_of_other_servers_select_the_same_formats():
    for alias, name in TOOL_CALL_ALIASES.items():
        described = [OutputFormat(parser, "auto", None).describe_tool_calls() for parser in (alias, name)]
        assert described[0] == described[1]
