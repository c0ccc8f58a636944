import msgspec
import pytest

from pdserve.api import conversation
from pdserve.api.bodies import Message
from pdserve.errors import RequestError
from pdserve.replies.style import Style
from tests.support.markers import template


def shown(form, *messages):
    return conversation.messages(msgspec.convert(messages, list[Message]), Style(form, None, template(form)))


def calling(*ids, arguments='{"a": 1}'):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "done"}


def test_parallel_calls_become_turns_where_the_template_takes_one_at_a_time():
    def ids(form):
        turns = shown(form, calling("x", "y", "z"), result("y"), result("x"), {"role": "user", "content": "and?"})
        return [turn.get("tool_call_id") or [call["id"] for call in turn.get("tool_calls", ())] for turn in turns]

    assert ids("llama3") == ids("gpt-oss") == [["y"], "y", ["x"], "x", ["z"], []]
    assert ids("hermes") == [["x", "y", "z"], "y", "x", []]


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
def test_earlier_arguments_take_the_form_that_the_template_needs(arguments):
    turns = [shown(form, calling("x", arguments=arguments))[0] for form in ("hermes", "deepseekv3")]
    seen = [(turn["content"], turn["tool_calls"][0]["function"]["arguments"]) for turn in turns]
    assert seen == [("", {"a": 1}), (None, '{"a": 1}')]


@pytest.mark.parametrize(("arguments", "cause"), [("{", "not a JSON object"), ("[" * 9999, "nested")])
def test_earlier_arguments_that_are_broken_are_refused(arguments, cause):
    with pytest.raises(RequestError, match=cause):
        shown("hermes", calling("x", arguments=arguments))


def test_the_limits_on_a_bodys_json_hold_for_all_its_arguments_together():
    message = calling("x", arguments='{"a": [' + "{}," * 100_000 + "0]}")
    assert shown("hermes", message)
    with pytest.raises(RequestError, match="lists, objects and strings"):
        shown("hermes", *[message] * 3)
