"""A model whose chat template has no place for tools is told of them, and of the format in which its calls are read."""

import json

import msgspec
import pytest

from pdserve.api.input.bodies import ChatMessage, ToolDefinition
from pdserve.api.input.chat_template.render import render_prompt
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support import markers, models, templates
from tests.support.parsers import read
from tests.support.tool_calls import OPTIONS, TOOLS

QUESTION = {"role": "user", "content": "Save it."}
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system message') }}{% endif %}"
PLAIN = templates.template(head="", calls="[]")
HERMES = '<tool_call>\n{"name": "write", "arguments": {"zip": "1"}}\n</tool_call>'
LFM2 = '<|tool_call_start|>[write(zip="1")]<|tool_call_end|>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    models.save_tokenizer(folder)
    return folder


def prompt_of(folder, source, messages, *, tools=TOOLS, parser="auto"):
    return render_prompt(
        Tokenizer(folder, source),
        OutputFormat(parser, "auto", source),
        msgspec.convert(messages, list[ChatMessage]),
        tools=msgspec.convert(tools, list[ToolDefinition] | None),
        variables={},
        add_generation_prompt=True,
        continue_final_message=False,
    )


@pytest.mark.parametrize(
    ("source", "parser", "call"),
    [
        (PLAIN, "auto", HERMES),
        (NO_SYSTEM + PLAIN, "auto", HERMES),
        ("{{ raise_exception('no tools') if tools }}" + PLAIN, "auto", HERMES),
        (templates.template(calls="[]"), "auto", HERMES),
        (PLAIN, "lfm2", LFM2),
    ],
    ids=["knows no tools", "refuses a system message", "fails on tools", "shows only tools", "a named format"],
)
def test_a_tool_loop_goes_on_from_the_text_that_the_model_wrote(folder, source, parser, call):
    first = prompt_of(folder, source, [QUESTION], parser=parser)
    assert first.count('"write_all"') == 1
    assert call.replace("write", "tool_name").replace("zip", "parameter_name").replace('"1"', '"value"') in first

    output = read(OutputFormat(parser, "auto", source).plan(PromptEnd(first), OPTIONS), f"Saving.\n{call}")
    calls = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in output.calls]
    answer = {"role": "assistant", "content": output.content, "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": "a", "content": "Saved."}
    second = prompt_of(folder, source, [QUESTION, answer, result], parser=parser)
    assert second.startswith(f"{first}Saving.\n{call}<end>") and "Saved." in second


def test_a_template_that_renders_calls_but_no_tools_has_its_own_format_explained(folder):
    source = markers.template("deepseekv31").replace("if tools", "if false")
    prompt = prompt_of(folder, source, [QUESTION])
    example = read(
        OutputFormat("deepseekv31", "none", None).plan(PromptEnd(""), OPTIONS), prompt.replace("tool_name", "write")
    )
    assert example.decoded_calls == [("write", {"parameter_name": "value"})]
    assert json.dumps(TOOLS[0]["function"]) in prompt


def test_nothing_is_added_without_tools_or_to_a_template_that_has_its_own_format(folder):
    assert prompt_of(folder, PLAIN, [QUESTION], tools=None) == "<user>Save it.<end><assistant>"
    assert "tool_name" not in prompt_of(folder, markers.template("hermes"), [QUESTION])
