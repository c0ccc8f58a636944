import re

import pytest
import transformers

from pdserve.errors import RequestError, StartupError
from pdserve.grammars import formats
from pdserve.replies.dialects import CALLING, HARMONY
from pdserve.replies.opening import PromptEnd
from pdserve.replies.pieces import Tool, Wanted
from pdserve.replies.style import Style, check
from tests.support import markers
from tests.support.replies import read

TOOLS = (Tool("get", None, False),)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("deepseekv32", "auto"), "--tool-call-parser deepseekv32 .* deepseekv31, gpt-oss, hermes"),
        (("auto", "hunyuan"), "--reasoning-parser hunyuan .* deepseek-r1"),
        (("hermes", "gpt-oss"), "one format for both"),
    ],
)
def test_a_parser_that_we_lack_is_refused_with_the_known_names(names, message):
    with pytest.raises(StartupError, match=message):
        check(*names)


@pytest.mark.parametrize("name", [*CALLING, HARMONY])
def test_the_format_is_found_in_the_template_and_reads_the_calls_that_it_renders(name, tmp_path):
    markers.save_tokenizer(tmp_path, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    style = Style("auto", "auto", tokenizer.chat_template)
    assert style.tool_format == name
    assert style.arguments_as_text == name.startswith("deepseek")
    plan = style.plan(PromptEnd(""), Wanted(TOOLS, "auto"))
    assert set(plan.markers) <= {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    call = {"function": {"name": "get", "arguments": '{"a": 1}' if style.arguments_as_text else {"a": 1}}}
    turn = tokenizer.apply_chat_template([{"role": "assistant", "tool_calls": [call]}], tokenize=False)
    text = turn.removeprefix("<role>assistant\n").removesuffix("<end>")
    assert read(plan, text).calls == [("get", '{"a": 1}')]


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ messages }}",
        "{{ tools }}<tool_call><function=f>",
        "{{ tools }}<tool_call>f<arg_key>",
        markers.template("deepseekv31").replace("tools", "nothing"),
    ],
)
def test_without_a_format_calls_can_be_forced_but_not_offered(template):
    style = Style("auto", "auto", template)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        style.plan(PromptEnd(""), Wanted(TOOLS, "auto"))
    forced = style.plan(PromptEnd(""), Wanted(TOOLS, "required"))
    assert read(forced, '[{"name": "get", "arguments": {}}]').calls == [("get", "{}")]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ((), "at least one tool"),
        (TOOLS * 2, "same name"),
        ((Tool("a b", None, False),), "cannot name a tool"),
        ((Tool("", None, False),), "cannot name a tool"),
        ((Tool("get", {"type": "array"}, False),), '"type": "object"'),
    ],
)
def test_tools_that_cannot_be_called_are_refused(tools, message):
    with pytest.raises(RequestError, match=message):
        Style("hermes", "auto", None).plan(PromptEnd(""), Wanted(tools, "required"))


def test_a_plain_request_gets_no_grammar_and_an_answer_gets_only_its_own():
    answer = formats.json_object()
    assert Style("hermes", "qwen3", None).plan(PromptEnd(""), Wanted(TOOLS, "none")).format is None
    assert Style("hermes", "auto", None).plan(PromptEnd(""), Wanted(answer=answer)).format == answer
    assert Style("hermes", "qwen3", None).plan(PromptEnd("<think></think>"), Wanted(answer=answer)).format == answer


def test_either_flag_turns_on_both_sides_of_gpt_oss():
    for style in Style("gpt-oss", "auto", None), Style("auto", "gpt-oss", None):
        assert (style.tool_format, style.reasoning_format) == ("gpt-oss", "gpt-oss")


def test_call_ids_repeat_on_another_worker_and_suit_mistrals_templates():
    places = [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0)]
    ids = [Style("mistral", "auto", None).call_id(*place) for place in places]
    assert ids == [Style("mistral", "auto", None).call_id(*place) for place in places]
    assert len(set(ids)) == len(places) and all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)
