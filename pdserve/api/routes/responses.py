"""`/v1/responses`: OpenAI's Responses API. `stored_responses.py` keeps its answers."""

from collections.abc import Callable

import msgspec

from pdserve.api.input.bodies import ChatBody, Json
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.parsing import parse
from pdserve.api.input.responses_api import CUSTOM_INPUT, ResponsesBody, TextFormat, offered_tools, responses_to_chat
from pdserve.api.input.translation import encode_reasoning
from pdserve.api.output.choice import Choice
from pdserve.api.routes.base import pre_encoded
from pdserve.api.routes.blocks import BlockHandler, OutputBlock
from pdserve.errors import RequestError
from router.protocol.apis import RESPONSES
from router.protocol.response_store import item_id

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}  # by the kind of block


class ResponsesHandler(BlockHandler):
    """One request to `/v1/responses`."""

    api = RESPONSES
    on_finished: Callable[[Json], None] | None = None  # gets the finished response, on any thread

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, ResponsesBody)
        if self.common.rid:  # whoever knows a response's id can read it, so that must be one that nobody can guess
            raise RequestError("rid is not supported on this route: abort a response by its id")
        self._id = self._name_response("resp_")
        self._tools = {tool.function.name: tool for tool in offered_tools(body.tools)}
        self._encodes_reasoning = "reasoning.encrypted_content" in (body.include or ())
        chat = responses_to_chat(body)
        inputs = self._accept(chat, body.max_output_tokens)
        self._settings = _echoed_settings(body, chat)
        return inputs

    # The response

    def _whole_answer(self, choice: Choice) -> Json:
        finish_type = (choice.finish_reason or {}).get("type")
        response = self._response() | {
            "status": _status(choice),
            "incomplete_details": {"reason": "max_output_tokens"} if finish_type == "length" else None,
            "output": [self._finished_item(block, choice) for block in self.blocks],
            "usage": _usage(choice),
            "timings": self._timings(choice),
        }
        if self.on_finished is not None:
            self.on_finished(response)
        return response

    def _response(self) -> Json:
        """The response as it begins."""
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._settings,
        }

    def _first_events(self, choice: Choice) -> list[Json]:
        return [{"type": name, "response": self._response()} for name in ("response.created", "response.in_progress")]

    def _last_events(self, choice: Choice) -> list[Json]:
        return [{"type": f"response.{_status(choice)}", "response": self._whole_answer(choice)}]

    # Its items

    def _empty_item(self, block: OutputBlock) -> Json:
        item = {"id": self._item_id(block), "status": "in_progress"}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": []}
        item |= {"call_id": block.call_id, "name": block.tool_name}
        tool = self._tools.get(block.tool_name)
        if tool is not None and tool.namespace is not None:
            item |= {"namespace": tool.namespace, "name": tool.name}
        if self._is_custom_call(block):
            return {"type": "custom_tool_call", **item, "input": ""}
        return {"type": "function_call", **item, "arguments": ""}

    def _finished_item(self, block: OutputBlock, choice: Choice) -> Json:
        item = self._empty_item(block)
        item["status"] = "completed" if block.is_whole else _status(choice)
        if self._is_custom_call(block):
            item["input"] = _custom_input(block.text)
        elif block.kind == "call":
            item["arguments"] = block.text
        else:
            item["content"] = [_content_part(block, block.text)]
        if block.kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(block.text)
        return item

    def _item_id(self, block: OutputBlock) -> str:
        return item_id(ID_PREFIXES[block.kind], self._id, block.index)

    def _is_custom_call(self, block: OutputBlock) -> bool:
        return block.tool_name in self._tools and self._tools[block.tool_name].is_custom

    # The events of an item

    def _open_events(self, block: OutputBlock) -> list[Json]:
        events = [{"type": "response.output_item.added", "output_index": block.index, "item": self._empty_item(block)}]
        if block.kind != "call":
            events.append(self._event("content_part.added", block, part=_content_part(block, "")))
        return events

    def _delta_events(self, block: OutputBlock, text: str) -> list[Json]:
        if block.kind == "reasoning":
            return [self._event("reasoning_text.delta", block, delta=text)]
        if block.kind == "text":
            return [self._event("output_text.delta", block, delta=text, logprobs=[])]
        if self._is_custom_call(block):
            return []  # its input is known only once its arguments are whole
        return [self._event("function_call_arguments.delta", block, delta=text)]

    def _close_events(self, block: OutputBlock, choice: Choice) -> list[Json]:
        item = self._finished_item(block, choice)
        if self._is_custom_call(block):
            events = [
                self._event("custom_tool_call_input.delta", block, delta=item["input"]),
                self._event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        elif block.kind == "call":
            events = [self._event("function_call_arguments.done", block, name=item["name"], arguments=block.text)]
        elif block.kind == "reasoning":
            events = [self._event("reasoning_text.done", block, text=block.text)]
        else:
            events = [self._event("output_text.done", block, text=block.text, logprobs=[])]
        if block.kind != "call":
            events.append(self._event("content_part.done", block, part=item["content"][0]))
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _event(self, name: str, block: OutputBlock, /, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": self._item_id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        return event


def _content_part(block: OutputBlock, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """The text for a custom tool. If the model did not put it under the one parameter, it is all that it wrote."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_INPUT]
    except (msgspec.DecodeError, KeyError):
        return arguments


def _status(choice: Choice) -> str:
    return "completed" if (choice.finish_reason or {}).get("type") == "stop" else "incomplete"


def _usage(choice: Choice) -> Json:
    input_tokens = len(choice.prompt.request.prompt)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": choice.prompt.prefill_stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
        "total_tokens": input_tokens + len(choice.tokens),
    }


def _echoed_settings(body: ResponsesBody, chat: ChatBody) -> Json:
    """The request's settings, which each response object repeats. `chat` has the model's sampling defaults."""
    text_format = (body.text and body.text.format) or TextFormat("text")
    named = {"name": text_format.name} if text_format.type == "json_schema" else {}
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "metadata": body.metadata or {},
        "tools": pre_encoded(body.tools or []),
        "tool_choice": pre_encoded(body.tool_choice or "auto"),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": msgspec.to_builtins(text_format) | named},
        "reasoning": {"effort": chat.reasoning_effort, "summary": None},
        "temperature": 1.0 if chat.temperature is None else chat.temperature,
        "top_p": 1.0 if chat.top_p is None else chat.top_p,
        "max_output_tokens": body.max_output_tokens,
        "truncation": "disabled",
    }
