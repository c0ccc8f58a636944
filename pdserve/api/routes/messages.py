"""`/v1/messages`: Anthropic's Messages API."""

import msgspec

from pdserve.api.input.bodies import Json
from pdserve.api.input.generate_input import GenerateInput
from pdserve.api.input.messages_api import MessagesBody, messages_to_chat
from pdserve.api.input.parsing import parse
from pdserve.api.input.translation import encode_reasoning
from pdserve.api.output.assistant_turn import model_ended_turn
from pdserve.api.output.choice import Choice
from pdserve.api.routes.blocks import BlockHandler, OutputBlock
from router.protocol.apis import MESSAGES

DELTA_FIELDS = {  # by the kind of block: the delta's type, and the field with its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesHandler(BlockHandler):
    """One request to `/v1/messages`."""

    api = MESSAGES

    def parse_body(self, raw: bytearray) -> list[GenerateInput]:
        body = parse(raw, MessagesBody)
        self._id = self._name_response("msg_")
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        return self._accept(messages_to_chat(body), body.max_tokens)

    def _whole_answer(self, choice: Choice) -> Json:
        content = [self._content_block(block) for block in self.blocks]
        return self._message(choice) | self._stop(choice) | {"content": content, "timings": self._timings(choice)}

    def _first_events(self, choice: Choice) -> list[Json]:
        return [{"type": "message_start", "message": self._message(choice)}]

    def _open_events(self, block: OutputBlock) -> list[Json]:
        empty: Json
        if block.kind == "call":
            empty = _tool_use(block, {})
        elif block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            empty = {"type": "text", "text": ""}
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _delta_events(self, block: OutputBlock, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._omits_thinking:
            return []
        delta_type, field = DELTA_FIELDS[block.kind]
        return [_delta_event(block, {"type": delta_type, field: text})]

    def _close_events(self, block: OutputBlock, choice: Choice) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            events.append(_delta_event(block, {"type": "signature_delta", "signature": self._signature(block)}))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _last_events(self, choice: Choice) -> list[Json]:
        totals = {"usage": _usage(choice), "timings": self._timings(choice)}
        return [{"type": "message_delta", "delta": self._stop(choice), **totals}, {"type": "message_stop"}]

    def _message(self, choice: Choice) -> Json:
        """The message as it begins."""
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(choice),
        }

    def _content_block(self, block: OutputBlock) -> Json:
        if block.kind == "call":
            return _tool_use(block, _input_object(block.text))
        if block.kind == "reasoning":
            thinking = "" if self._omits_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}
        return {"type": "text", "text": block.text}

    def _signature(self, block: OutputBlock) -> str:
        """It proves nothing, but some clients drop thinking that has none. Thinking that is omitted travels in it."""
        return encode_reasoning(block.text if self._omits_thinking else "")

    def _stop(self, choice: Choice) -> Json:
        """Why the answer ended. One that was aborted has no reason that this API can name."""
        finish_reason = choice.finish_reason or {}
        matched = finish_reason.get("matched")
        reason = None
        sequence = None
        if model_ended_turn(choice, self.model):
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        elif isinstance(matched, str):
            reason = "stop_sequence"
            sequence = matched
        elif finish_reason.get("type") == "stop":
            reason = "end_turn"
        elif finish_reason.get("type") == "length":
            reason = "max_tokens" if len(choice.tokens) >= self._max_tokens else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta_event(block: OutputBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _tool_use(block: OutputBlock, input: Json) -> Json:
    return {"type": "tool_use", "id": block.call_id, "name": block.tool_name, "input": input}


def _input_object(arguments: str) -> Json:
    """A call's `input`, which must be an object. Text that is none, as when `max_tokens` cut it, goes under one key."""
    try:
        return msgspec.json.decode(arguments or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": arguments}


def _usage(choice: Choice) -> Json:
    """In this API, `input_tokens` leaves out those that came from the cache."""
    cached_tokens = choice.prompt.prefill_stats.cached_tokens
    return {
        "input_tokens": len(choice.prompt.request.prompt) - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"thinking_tokens": choice.num_reasoning_tokens},
    }
