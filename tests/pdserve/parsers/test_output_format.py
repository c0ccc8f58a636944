import re

import pytest
import transformers

from pdserve.errors import RequestError, StartupError
from pdserve.grammars.frontend import formats
from pdserve.parsers.model_formats import HARMONY
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_format import OutputFormat, check_parser_flags
from pdserve.parsers.prompt_end import PromptEnd
from tests.support import markers
from tests.support.parsers import read

TOOLS = (ToolSpec("get", None, False),)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("hunyuan", "auto"), "--tool-call-parser hunyuan .* gpt-oss, granite"),
        (("auto", "hunyuan"), "--reasoning-parser hunyuan .* deepseek-r1"),
        (("hermes", "gpt-oss"), "one format for both"),
    ],
)
def test_a_parser_that_we_lack_is_refused_with_the_known_names(names, message):
    with pytest.raises(StartupError, match=message):
        check_parser_flags(*names)


@pytest.mark.parametrize("name", [*markers.FORMATS, HARMONY])
def test_the_format_is_found_in_the_template_and_reads_the_calls_that_it_renders(name, tmp_path):
    markers.save_tokenizer(tmp_path, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    output_format = OutputFormat("auto", "auto", tokenizer.chat_template)
    assert output_format.tool_format == name
    assert output_format.arguments_as_text == name.startswith("deepseek")
    plan = output_format.plan(PromptEnd(""), OutputOptions(TOOLS, "auto"))
    assert set(plan.markers) <= {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    call = {"function": {"name": "get", "arguments": '{"a": 1}' if output_format.arguments_as_text else {"a": 1}}}
    turn = tokenizer.apply_chat_template([{"role": "assistant", "tool_calls": [call]}], tokenize=False)
    text = turn.removeprefix("<role>assistant\n").removesuffix("<end>")
    assert read(plan, text).calls == [("get", '{"a": 1}')]


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ needed.by_the_template }}",
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" + "{% endfor %}" * 2,
    ],
)
def test_without_a_format_calls_can_be_forced_but_not_offered(template):
    output_format = OutputFormat("auto", "auto", template)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        output_format.plan(PromptEnd(""), OutputOptions(TOOLS, "auto"))
    forced = output_format.plan(PromptEnd(""), OutputOptions(TOOLS, "required"))
    assert read(forced, '[{"name": "get", "arguments": {}}]').calls == [("get", "{}")]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ((), "at least one tool"),
        (TOOLS * 2, "same name"),
        ((ToolSpec("a b", None, False),), "cannot name a tool"),
        ((ToolSpec("", None, False),), "cannot name a tool"),
        ((ToolSpec("get", {"type": "array"}, True),), '"type": "object"'),
    ],
)
def test_tools_that_cannot_be_called_are_refused(tools, message):
    with pytest.raises(RequestError, match=message):
        OutputFormat("hermes", "auto", None).plan(PromptEnd(""), OutputOptions(tools, "required"))


def test_a_plain_request_gets_no_grammar_and_an_answer_gets_only_its_own():
    answer = formats.json_object()
    assert OutputFormat("hermes", "qwen3", None).plan(PromptEnd(""), OutputOptions(TOOLS, "none")).grammar_spec is None
    assert (
        OutputFormat("hermes", "auto", None).plan(PromptEnd(""), OutputOptions(response_format=answer)).grammar_spec
        == answer
    )
    assert (
        OutputFormat("hermes", "qwen3", None)
        .plan(PromptEnd("<think></think>"), OutputOptions(response_format=answer))
        .grammar_spec
        == answer
    )


def test_either_flag_turns_on_both_sides_of_gpt_oss():
    for output_format in OutputFormat("gpt-oss", "auto", None), OutputFormat("auto", "gpt-oss", None):
        assert (output_format.tool_format, output_format.reasoning_format) == ("gpt-oss", "gpt-oss")


def test_call_ids_repeat_on_another_worker_and_suit_mistrals_templates():
    places = [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0)]
    ids = [OutputFormat("mistral", "auto", None).tool_call_id(*place) for place in places]
    assert ids == [OutputFormat("mistral", "auto", None).tool_call_id(*place) for place in places]
    assert len(set(ids)) == len(places) and all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)


@pytest.mark.parametrize(
    ("reasoning", "before", "transient"),
    [
        ("qwen3", "assistant\n", "<think>\n"),
        ("qwen3", "assistant\n", "<think>\n\n</think>\n\n"),
        ("gemma4", "model\n", "<|channel>thought\n<channel|>"),
        ("qwen3", "Why <think>?\nA:", ""),
    ],
)
def test_the_reasoning_that_a_prompt_ends_in_is_transient_in_any_format(reasoning, before, transient):
    assert OutputFormat("auto", reasoning, None).transient_end(before + transient) == transient
