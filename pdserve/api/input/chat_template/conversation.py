"""A chat's messages and tools in one form, whichever way the client spelled them."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from pdserve.api.input.bodies import ChatMessage, ContentPart, ToolDefinition
from pdserve.api.input.limits import MAX_VALUES
from pdserve.api.input.parsing import check_json_size, refuse_unsupported
from pdserve.errors import RequestError

Json = dict[str, Any]

# The indexes of turns that the client did not send
ADDED_SYSTEM = -1
EMPTY_TURN = -2

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THINKING_PARTS = ("thinking", "reasoning")


@dataclass(frozen=True)
class PastToolCall:
    """A tool call in an earlier turn. Some templates take its arguments as an object, and some as JSON text."""

    id: str
    name: str
    arguments: Json
    arguments_text: str


@dataclass(frozen=True)
class ChatTurn:
    """One message. `index` is its place in the request's `messages`."""

    index: int
    role: str
    parts: tuple[str, ...] = ()
    reasoning: str = ""
    calls: tuple[PastToolCall, ...] = ()
    name: str | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(self.parts)

    def with_text(self, *texts: str) -> "ChatTurn":
        """The same turn, with these paragraphs in place of its text."""
        return replace(self, parts=(paragraphs(texts),))


@dataclass(frozen=True)
class TemplateTool:
    """A tool's definition, as a template is given it."""

    name: str
    description: str
    parameters: Json

    def as_json(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Conversation:
    """All that a template is given. `variables` are the client's own, from `chat_template_kwargs`."""

    turns: list[ChatTurn]
    tools: list[TemplateTool]
    variables: Json
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def joined(turns: list[ChatTurn]) -> ChatTurn:
    """One turn with the text, reasoning and calls of all these."""
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0].with_text(*(turn.text for turn in turns)),
        reasoning=paragraphs(turn.reasoning for turn in turns),
        calls=tuple(call for turn in turns for call in turn.calls),
    )


def short_id(source: str) -> str:
    """A call id of nine letters and digits, which every template takes. It depends only on `source`."""
    return hashlib.sha256(source.encode()).hexdigest()[:9]


def json_text(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def read_tool(definition: ToolDefinition) -> TemplateTool:
    """Normalizes a tool, so that the prompt is the same however a router has filled in its defaults."""
    function = definition.function
    return TemplateTool(
        function.name, function.description or "", function.parameters or {"type": "object", "properties": {}}
    )


def read_turns(messages: list[ChatMessage]) -> list[ChatTurn]:
    """Validates and normalizes a request's messages."""
    # Arguments are JSON within JSON, so the limits on a body hold for them too.
    arguments = (call.function.arguments for message in messages for call in message.tool_calls or ())
    parsed = [text for text in arguments if isinstance(text, str) and _is_parsable(text)]
    check_json_size(" ".join(parsed).encode(), MAX_VALUES)
    return [_read_turn(index, message) for index, message in enumerate(messages)]


def _read_turn(index: int, message: ChatMessage) -> ChatTurn:
    refuse_unsupported(message)
    if message.content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"messages[{index}], a {message.role!r} message, has no content")
    parts, thoughts = _read_content(index, message)
    if message.refusal and message.refusal not in parts:
        parts.append(message.refusal)
    # Clients that serve several APIs send the same reasoning under each of its names.
    reasoning = paragraphs(dict.fromkeys([message.reasoning_content or "", message.reasoning or "", *thoughts]))
    if reasoning and message.role != "assistant":  # templates look for reasoning only in the assistant's turns
        parts.insert(0, reasoning)
        reasoning = ""
    calls = (read_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ())
    role = "system" if message.role == "developer" else message.role
    return ChatTurn(index, role, tuple(parts), reasoning, tuple(calls), message.name, message.tool_call_id)


def _read_content(index: int, message: ChatMessage) -> tuple[list[str], list[str]]:
    """A message's text parts, and its thinking parts."""
    if not isinstance(message.content, list):
        return [message.content] if message.content else [], []
    parts: list[str] = []
    thoughts: list[str] = []
    for part in message.content:
        if part.type == "redacted_thinking":  # encrypted, for the model of another provider
            continue
        text = _part_text(part)
        if text is None or part.type not in TEXT_PARTS + THINKING_PARTS:
            raise RequestError(f"messages[{index}]: only content parts with text are supported, not {part.type!r}")
        (thoughts if part.type in THINKING_PARTS else parts).append(text)
    return parts, thoughts


def _part_text(part: ContentPart) -> str | None:
    if isinstance(part.thinking, list):
        return "".join(chunk.text for chunk in part.thinking)
    return next((text for text in (part.text, part.refusal, part.thinking) if text is not None), None)


def read_call(id: str | None, name: str, arguments: str | Json | None) -> PastToolCall:
    arguments = arguments or "{}"
    if isinstance(arguments, str):
        return PastToolCall(id or "", name, _as_object(arguments), arguments)
    return PastToolCall(id or "", name, arguments, json_text(arguments))


def _as_object(arguments: str) -> Json:
    """Parses a call's arguments. Text that is no JSON object, as when `max_tokens` cut it, is kept under one key."""
    if arguments.strip() in ("", "null"):
        return {}
    if _is_parsable(arguments):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(arguments, type=Json)
    return {"arguments": arguments}


def _is_parsable(text: str) -> bool:
    """Whether a text is valid JSON within the limits. It builds no values, so it is cheap for any text."""
    try:
        check_json_size(text.encode(), MAX_VALUES)
        msgspec.json.decode(text, type=msgspec.Raw)
    except (RequestError, msgspec.DecodeError):
        return False
    return True
