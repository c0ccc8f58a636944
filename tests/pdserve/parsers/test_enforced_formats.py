"""In every format of calls, the grammar allows what is valid, and what it allows is read back as valid."""

import functools
import importlib.util
import json
import os
import random
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import jsonschema
import pytest

from pdserve.grammars.errors import GrammarError
from pdserve.parsers.call_format import ID
from pdserve.parsers.call_writer import Call, write_calls
from pdserve.parsers.detection import detect_tools
from pdserve.parsers.model_formats import REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningState
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_format import OutputPlan
from pdserve.parsers.output_grammar import output_grammar
from pdserve.parsers.tagged import TaggedParser
from pdserve.parsers.template_calls import TemplateCalls
from tests.pdserve.parsers.test_detection import DERIVED
from tests.support.calls import INVALID_ARGUMENTS, STRICT_TOOLS, VALID_CALLS, XML_TEMPLATE, Speller
from tests.support.needs import cases, need
from tests.support.parsers import read
from tests.support.schemas import whole

FORMATS = {
    f"{name}-{index}" if index else name: variant
    for name, variants in TOOL_CALL_FORMATS.items()
    for index, variant in enumerate(variants)
}
USUAL = [f"{name} llguidance special" for name in ("deepseekv32", "glm47", "gemma4", "kimi_k2")]
USUAL += ["qwen3_coder llguidance text", "pythonic llguidance text"]
EVERY = list(map(" ".join, product([*FORMATS, *DERIVED], ("llguidance", "xgrammar"), ("special", "text"))))
DEEPSEEK_END = TOOL_CALL_FORMATS["deepseekv3"][0].end
WALKS = 6  # of each grammar
TEMPLATES = {"xml": XML_TEMPLATE}
if folder := os.environ.get("PDSERVE_TEST_TEMPLATES"):
    TEMPLATES |= {path.stem: path.read_text(encoding="utf-8") for path in sorted(Path(folder).glob("*.jinja"))}
# Mends what some templates get wrong about their own format, and what no model should be led to repeat.
MISTAKES = {
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": lambda turn: turn.removesuffix(DEEPSEEK_END) + DEEPSEEK_END,
    "tool_chat_template_deepseekv31": lambda turn: re.sub(r"(?<=end.>)\s+", "", turn),
}
LOOSE_TOOLS = tuple(replace(tool, strict=False) for tool in STRICT_TOOLS)
OPTIONS = {
    "required": OutputOptions(LOOSE_TOOLS, "required"),
    "named": OutputOptions(LOOSE_TOOLS[:1], "required", parallel_tool_calls=False),
    "strict": OutputOptions(STRICT_TOOLS, "auto"),
    "auto": OutputOptions(LOOSE_TOOLS, "auto"),
    "auto, one call": OutputOptions(LOOSE_TOOLS, "auto", parallel_tool_calls=False),
}


class Case:
    """One format on one backend, with markers that are special tokens or plain text."""

    def __init__(self, call_format, backend, kind):
        need(backend != "xgrammar" or importlib.util.find_spec(backend), "pdserve[xgrammar]")
        self.format = call_format
        self.matcher = functools.cache(lambda name: self.load(OPTIONS[name]))
        self.speller = Speller(backend, self.format, special=kind == "special")

    def load(self, options):
        return self.speller.load(output_grammar(options, None, ReasoningState.CLOSED, self.format))

    def read(self, options, text):
        return read(OutputPlan(None, lambda: TaggedParser(options, None, ReasoningState.CLOSED, (self.format,))), text)

    def write(self, *calls):
        written_id = "0" if re.fullmatch(self.format.id_pattern, "0") else "abcdefghi"
        return write_calls(self.format, calls, numbered=False).replace(ID, written_id)

    def allows(self, name, text):
        return self.speller.allows(self.matcher(name), text)


@pytest.fixture(scope="module", params=cases(*USUAL, rest=[case for case in EVERY if case not in USUAL]))
def case(request):
    name, backend, kind = request.param.rsplit(maxsplit=2)
    return Case(FORMATS.get(name) or detect_tools(DERIVED[name]).call_format, backend, kind)


def test_valid_calls_are_allowed_alone_and_together(case):
    for name in ("required", "strict", "auto"):
        for calls in [*([call] for call in VALID_CALLS), VALID_CALLS[-3:]]:
            assert case.allows(name, case.write(*calls)), (name, case.write(*calls))


def test_arguments_that_break_the_schema_are_allowed_only_where_it_is_not_enforced(case):
    for call in INVALID_ARGUMENTS:
        text = case.write(call)
        assert [name for name in ("required", "strict", "auto") if case.allows(name, text)] == ["auto"], text


def test_the_choice_of_tools_and_the_number_of_calls_are_enforced(case):
    first, other = VALID_CALLS[0], VALID_CALLS[-1]
    assert case.allows("named", case.write(first)) and case.allows("auto, one call", case.write(other))
    assert not case.allows("named", case.write(other))
    assert not case.allows("named", case.write(first, first))
    assert not case.allows("auto, one call", case.write(other, other))
    assert not case.allows("required", case.write(Call("unknown", {})))
    assert not case.allows("required", "Hello.") and not case.allows("required", "")
    assert case.allows("strict", "Hello [1] <b>.") and case.allows("strict", "Let me see.\n" + case.write(first))


def test_a_call_may_follow_reasoning_or_end_it(case):
    call, invalid = case.write(VALID_CALLS[1]), case.write(INVALID_ARGUMENTS[1])
    reasoning = REASONING_FORMATS["qwen3"]
    for options in OPTIONS["required"], OPTIONS["strict"]:
        matcher = case.speller.load(output_grammar(options, reasoning, ReasoningState.OPEN, case.format))
        assert case.speller.allows(matcher, f"Hm.</think>\n\n{call}")
        assert not case.speller.allows(matcher, f"Hm.</think>\n\n{invalid}")
        if call.startswith(case.format.triggers_in_reasoning):
            assert case.speller.allows(matcher, f"Hm.\n{call}") and not case.speller.allows(matcher, f"Hm.\n{invalid}")
            parser = functools.partial(TaggedParser, options, reasoning, ReasoningState.OPEN, (case.format,))
            ((_, arguments),) = read(OutputPlan(None, parser), f"Hm.\n{call}").calls
            assert json.loads(arguments) == VALID_CALLS[1].arguments


@pytest.mark.parametrize("name", OPTIONS)
def test_every_finished_output_is_read_back_as_valid_calls(case, name):
    options, chance, num_calls = OPTIONS[name], random.Random(name), 0
    schemas = {tool.name: tool.parameters or {"const": {}} for tool in options.tools}
    for _ in range(WALKS):
        tool = chance.choice(list(schemas))
        lead = case.write(Call(tool, {})).partition(tool)[0] + tool if options.allows_free_text else ""
        lead += case.format.before_arguments(tool).partition(tool)[2].partition(ID)[0] if lead else ""
        text = case.speller.walk(case.matcher(name), chance, lead)
        if text is None:
            continue
        output = case.read(options, text)
        assert output.calls and (options.parallel_tool_calls or len(output.calls) == 1), text
        assert options.allows_free_text or not output.content, text
        for tool, arguments in output.calls:
            schema = {"type": "object"} if name.startswith("auto") else schemas[tool]
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments)), (text, arguments)
        num_calls += len(output.calls)
    assert num_calls >= WALKS // 2


@pytest.mark.parametrize("backend", cases("llguidance", rest=["xgrammar"]))
@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "pythonic"])
def test_keywords_on_the_arguments_as_a_whole_are_enforced(name, backend):
    case = Case(FORMATS[name], backend, "special")
    one_of_two = {"properties": {"a": whole(), "b": whole()}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    by_pattern = {
        "patternProperties": {"^x[0-9]$": {"type": "string"}},
        "additionalProperties": False,
        "maxProperties": 2,
    }
    for parameters, valid, invalid in [
        (one_of_two, [{"a": 1}, {"b": 2}, {"a": 1, "b": 2}], [{}]),
        (by_pattern, [{}, {"x1": "12", "x2": "b"}], [{"y1": "a"}, {"x1": "a", "x2": "b", "x3": "c"}]),
        ({"properties": {"a<b": whole(), "c": whole()}}, [{"c": 1}], [{"a<b": 1}]),
    ]:
        options = OutputOptions((ToolSpec("f", parameters, strict=True),), "required")
        matcher = case.load(options)
        texts = [case.write(Call("f", arguments)) for arguments in valid + invalid]
        outputs = [case.read(options, written) for written in texts if case.speller.allows(matcher, written)]
        assert [json.loads(output.calls[0][1]) for output in outputs] == valid
    with pytest.raises(GrammarError, match="cannot spell the name 'a<b'"):
        case.load(OutputOptions((ToolSpec("f", {"required": ["a<b"]}, strict=True),), "required"))


def test_a_free_string_may_be_closed_without_its_line_break():
    case = Case(FORMATS["qwen3_coder"], "llguidance", "text")
    call = Call("edit", {"code": "pass", "line": 1})
    written = case.write(call).replace("pass\n", "pass")
    for name in ("required", "auto"):
        assert case.allows(name, written)
        assert json.loads(case.read(OPTIONS[name], written).calls[0][1]) == call.arguments


def test_where_the_prompt_has_begun_a_call_text_must_call_that_off():
    case = Case(FORMATS["functionary-v3.2"], "llguidance", "text")
    call = case.write(VALID_CALLS[1])
    texts = [call.removeprefix(">>>"), "all\nHello.", f"all\nLet me see.{call}", "Hello.", call]
    for name, num_allowed in ("required", 1), ("strict", 3):
        spec = output_grammar(OPTIONS[name], None, ReasoningState.CLOSED, case.format, "all\n")
        matcher = case.speller.load(spec)
        assert [text for text in texts if case.speller.allows(matcher, text)] == texts[:num_allowed]


@pytest.mark.parametrize("backend", cases("llguidance", rest=["xgrammar"]))
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_for_valid_calls_is_allowed(name, backend):
    call_format = detect_tools(TEMPLATES[name]).call_format
    template = TemplateCalls(TEMPLATES[name])
    if call_format is None or not template.styles():
        pytest.skip("it writes no calls in a format of the tables")
    case = Case(call_format, backend, "special")
    for calls in [*([call] for call in VALID_CALLS), VALID_CALLS[1:3]]:
        turns = [MISTAKES.get(name, str)(template.turn(calls, style)) for style in template.styles()]
        assert not any(turns) or any(case.allows("required", turn) and case.allows("auto", turn) for turn in turns), (
            turns
        )
