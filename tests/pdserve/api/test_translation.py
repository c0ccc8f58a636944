"""Bodies of the Messages and Responses APIs become the chat that says the same."""

import json

import msgspec
import pytest

from pdserve.api.input.bodies import ChatMessage
from pdserve.api.input.messages_api import CountTokensBody, messages_to_chat
from pdserve.api.input.parsing import parse
from pdserve.api.input.responses_api import ResponsesBody, responses_to_chat
from pdserve.errors import RequestError

HELLO = {"role": "user", "content": "Hello"}


def from_messages(*messages, **fields):
    return messages_to_chat(parse(json.dumps({"messages": messages or [HELLO]} | fields).encode(), CountTokensBody))


def from_responses(*items, **fields):
    return responses_to_chat(parse(json.dumps({"input": items or [HELLO]} | fields).encode(), ResponsesBody))


def chat(*messages):
    return msgspec.convert(messages, list[ChatMessage])


def text(words, kind="text"):
    return {"type": kind, "text": words}


def call(name, arguments, id):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def test_blocks_become_turns_with_results_before_the_users_words():
    system = [text("x-anthropic-billing-header: cch=1;"), text("Rules") | {"cache_control": {"type": "ephemeral"}}]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain"}}
    found = {"type": "search_result", "title": "Sun", "source": "almanac", "content": [text("Warm")]}
    uses = [{"type": "tool_use", "id": id, "name": "look", "input": {"at": id}} for id in "ab"]
    thinking = [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [found]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such file", "is_error": True},
    ]
    translated = from_messages(
        {"role": "user", "content": [document]},
        HELLO,
        {"role": "assistant", "content": [*thinking, text("Wait"), uses[0]]},
        {"role": "assistant", "content": uses[1:]},
        {"role": "user", "content": [results[0], text("Hurry"), results[1]]},
        system=system,
    )
    calls = [call("look", {"at": id}, id) for id in "ab"]
    assert translated.messages == chat(
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "Notes\nRain\nHello"},
        {"role": "assistant", "content": "Wait", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "Sun\nalmanac\nWarm", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: No such file", "tool_call_id": "b"},
        {"role": "user", "content": "Hurry"},
    )
    assert not translated.continue_final_message


def test_a_last_message_of_the_assistant_is_continued_unless_it_is_empty():
    assert from_messages(HELLO, {"role": "assistant", "content": "Well,"}).continue_final_message
    assert from_messages(HELLO, {"role": "assistant", "content": []}) == from_messages(HELLO)


def test_the_items_of_one_answer_become_one_message():
    translated = from_responses(
        {"type": "message", "role": "developer", "content": [text("Rules", "input_text")]},
        HELLO,
        {"type": "reasoning", "summary": [text("Hm", "summary_text")], "encrypted_content": "another provider's"},
        {"role": "assistant", "content": [text("Wait", "output_text")]},
        {"type": "function_call", "call_id": "a", "namespace": "fs", "name": "look", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ line"},
        {"type": "function_call_output", "call_id": "a", "output": [text("Warm", "input_text")]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": "Two"},
        instructions="First",
    )
    calls = [call("fs__look", "{", "a"), call("patch", {"input": "+ line"}, "b")]
    assert translated.messages == chat(
        {"role": "system", "content": "First"},
        {"role": "developer", "content": "Rules"},
        HELLO,
        {"role": "assistant", "content": "Wait", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "Warm", "tool_call_id": "a"},
        {"role": "tool", "content": "Done", "tool_call_id": "b"},
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": "Two"},
    )


@pytest.mark.parametrize(
    ("translate", "fields", "cause"),
    [
        (from_messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (from_messages, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, r"messages\[0\].*'image'"),
        (from_messages, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (from_messages, {"tool_choice": {"type": "tool"}}, "needs a name"),
        (from_messages, {"n": 2}, "n is not supported"),
        (from_responses, {"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        (from_responses, {"tools": [{"type": "function", "function": {"name": "a"}}]}, "needs a name, beside"),
        (from_responses, {"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        (from_responses, {"input": [{"type": "web_search_call"}]}, r"input\[0\].*'web_search_call'"),
        (from_responses, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        (from_responses, {"input": [{"type": "reasoning", "encrypted_content": "pdserve:?"}]}, "damaged"),
        (from_responses, {"input": None}, "input is missing"),
        (from_responses, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (from_responses, {"max_tokens": 5}, "max_output_tokens"),
        (from_messages, {"guided_regex": "a"}, "guided_regex"),
        (from_responses, {"background": True}, "background"),
        (from_responses, {"top_logprobs": 2}, "logprobs"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(translate, fields, cause):
    with pytest.raises(RequestError, match=cause):
        translate(**fields)


def test_a_namespace_is_described_once_and_its_tools_can_be_chosen():
    members = [{"type": "function", "name": name, "description": name} for name in "ab"]
    tools = [{"type": "namespace", "name": "fs", "description": "Files", "tools": members}]
    translated = from_responses(tools=tools, tool_choice={"type": "function", "name": "b"}, sampling_seed=3)
    assert [tool.function.description for tool in translated.tools] == ["Files\na", "b"]
    assert (translated.tool_choice.function.name, translated.given_seed) == ("fs__b", 3)
