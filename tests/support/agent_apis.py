"""Answers of the Messages and Responses APIs through their real SDKs, with every event validated and in order."""

import json
import re

import anthropic
import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
EVENT_TYPES = {
    MESSAGES: TypeAdapter(anthropic.types.RawMessageStreamEvent),
    RESPONSES: TypeAdapter(ResponseStreamEvent),
}
_PART = r"content_part\.added ({0}\.delta )+{0}\.done content_part\.done "
_CALL = r"({0}\.delta )*{0}\.done "
_ITEMS = [*map(_PART.format, ("output_text", "reasoning_text"))]
_ITEMS += map(_CALL.format, ("function_call_arguments", "custom_tool_call_input"))
EVENT_ORDERS = {
    MESSAGES: "message_start (content_block_start (content_block_delta )*content_block_stop )*"
    "message_delta message_stop ",
    RESPONSES: rf"created in_progress (output_item\.added ({'|'.join(_ITEMS)})output_item\.done )*"
    "(completed|incomplete) ",
}


def sdk(path, server):
    options = {"api_key": server.flags.get("api_key", "none"), "max_retries": 0, "timeout": 300}
    if path == MESSAGES:
        return anthropic.Anthropic(base_url=server.url, **options)
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


def ask(server, path, content):
    """The final message or response, as JSON. A stream is folded by the SDK's own accumulator too."""
    content = {"model": "any"} | content
    required = ("model", "messages", "max_tokens") if path == MESSAGES else ("model", "input")
    arguments = {name: content[name] for name in required} | {"extra_body": content}
    with sdk(path, server) as client:
        resource = client.messages if path == MESSAGES else client.responses
        if not content.get("stream"):
            answer = resource.with_raw_response.create(**arguments).http_response.content
            (anthropic.types.Message if path == MESSAGES else Response).model_validate_json(answer, strict=True)
            return json.loads(answer)
        events = [event.to_dict(mode="json") for event in resource.create(**arguments, stream=True)]
        return fold(path, events)


def named_events(stream):
    """The JSON of each event in a stream's bytes."""
    *blocks, rest = stream.split(b"\n\n")
    assert not rest
    events = []
    for block in blocks:
        name, data = re.fullmatch(rb"event: (.*)\ndata: (.*)", block).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name.decode()
    return events


def fold(path, events):
    """Checks a whole stream, and returns the answer that its events add up to."""
    for event in events:
        EVENT_TYPES[path].validate_json(json.dumps(event), strict=True)
    names = "".join(event["type"].removeprefix("response.") + " " for event in events)
    assert re.fullmatch(EVENT_ORDERS[path], names), names
    return _fold_message(events) if path == MESSAGES else _fold_response(events)


def _fold_message(events):
    blocks = []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            blocks.append(dict(event["content_block"]))
        assert event["index"] == len(blocks) - 1
        for name, text in event.get("delta", {}).items():
            if name != "type":
                blocks[-1][name] = blocks[-1].get(name, "") + text
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return events[0]["message"] | events[-2]["delta"] | {"content": blocks, "usage": events[-2]["usage"]}


def _fold_response(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert {(event["response"]["id"], event["response"]["created_at"]) for event in events[:2]} == {
        (response["id"], response["created_at"])
    }
    assert [event["item"] for event in events if event["type"].endswith("output_item.done")] == response["output"]
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in own) == text
    return response


def essence(answer):
    """What must not depend on who served an answer, or on whether it was streamed."""
    usage = answer["usage"]
    tokens = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), usage["output_tokens"]
    if "content" in answer:
        return answer["content"], answer["stop_reason"], answer["stop_sequence"], tokens
    return [item | {"id": None} for item in answer["output"]], answer["status"], tokens
