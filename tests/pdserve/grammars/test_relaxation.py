"""A tool that is not strict loses only the keywords that cannot be enforced. Any other schema is refused for them."""

import asyncio
import contextlib
import json

import pytest

from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import MAX_GRAMMAR_BYTES, json_schema
from pdserve.grammars.sandbox import compiler as limits
from pdserve.grammars.sandbox.compiler import GrammarCompiler
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_grammar import any_call
from tests.pdserve.grammars.test_compiler import endless
from tests.support.grammars import VOCABULARY, accepts
from tests.support.needs import cases
from tests.support.schemas import NULL, array, record, text, whole

# The schema of a parameter, the keyword that stands in the way, a valid value, and one that is still ruled out.
CASES = [
    (array(text(2)) | {"uniqueItems": True}, "uniqueItems", ["a", "b"], ["long"]),
    (text(3) | {"pattern": r"^(a)\1$"}, "pattern", "aa", "aaaa"),
    (text(3) | {"pattern": r"^\Ga"}, "pattern", "a", 1),  # only the library finds fault with this one
    ({"oneOf": [whole(0, 5), whole(3, 9)]}, "oneOf", 8, 10),
    (record(b=whole()) | {"if": {"required": ["b"]}, "then": {"required": ["b"]}}, "if", {"b": 1}, {"b": 100}),
    ({"type": "array", "items": {"$ref": "other.json"}, "maxItems": 1}, r"\$ref", [1], [1, 2]),
    ({"type": "int", "enum": [1, 2]}, "type", 1, 3),
    (text(3) | {"required": True}, "required", "abc", "abcd"),
    ({"type": "object", "properties": {"b": "string"}, "required": ["b"]}, "the value", {"b": "x"}, {}),
]


@pytest.fixture(scope="module", params=cases("llguidance", rest=["xgrammar"]))
def load(request):
    library = request.getfixturevalue(request.param)
    compiler = GrammarCompiler(request.param, VOCABULARY, any_whitespace=True)
    with asyncio.Runner() as runner, contextlib.closing(compiler):
        yield lambda spec: library.backend.load(runner.run(compiler.compile(spec)).source)


def calls_of(parameters, *, strict):
    tools = (ToolSpec("odd", parameters, strict), ToolSpec("plain", record(a=NULL), strict=False))
    return any_call(OutputOptions(tools, "required"), lambda name: name)


@pytest.mark.parametrize(("schema", "keyword", "valid", "invalid"), CASES)
def test_only_the_keyword_in_the_way_is_left_out(load, caplog, schema, keyword, valid, invalid):
    matcher = load(calls_of(record(a=schema, n=whole(1, 2)), strict=False))
    assert accepts(matcher, "odd" + json.dumps({"a": valid, "n": 1}))
    assert not accepts(matcher, "odd" + json.dumps({"a": invalid, "n": 1}))
    assert not accepts(matcher, "odd" + json.dumps({"a": valid, "n": 3}))
    assert accepts(matcher, 'plain{"a": null}') and not accepts(matcher, 'plain{"a": 1}')
    assert keyword.replace("\\", "") + " at #/properties/a" in caplog.text


@pytest.mark.parametrize(("schema", "keyword"), [case[:2] for case in CASES])
def test_a_strict_tool_or_a_response_format_is_refused_with_the_keyword_named(load, schema, keyword):
    with pytest.raises(RequestError, match=rf"cannot enforce {keyword} at #/properties/a\S* of the tool 'odd': "):
        load(calls_of(record(a=schema), strict=True))
    with pytest.raises(RequestError, match=f"cannot enforce {keyword} at #/properties/a"):
        load(json_schema(record(a=schema)))


def test_a_tool_whose_parameters_are_no_object_still_takes_one(load):
    assert accepts(load(calls_of({"type": "array", "items": NULL}, strict=False)), "odd{}")


def test_a_schema_that_is_too_large_gives_way_to_any_object(load):
    parameters = record(a=NULL) | {"description": "a" * MAX_GRAMMAR_BYTES}
    assert accepts(load(calls_of(parameters, strict=False)), 'odd{"b": 1}')
    with pytest.raises(RequestError, match="larger than the limit"):
        load(calls_of(parameters, strict=True))


@pytest.mark.matrix
def test_a_schema_that_is_too_costly_gives_way_to_any_object(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.5)
    matcher = load(calls_of(endless()["json_schema"], strict=False))
    assert accepts(matcher, 'odd{"b": 1}') and not accepts(matcher, "odd[]")
    with pytest.raises(RequestError, match="simplify it"):
        load(calls_of(endless()["json_schema"], strict=True))
