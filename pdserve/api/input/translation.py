"""What the Messages and Responses APIs share in being translated to a chat."""

import base64
from typing import Any

from pdserve.api.input.bodies import ChatBody, ChatMessage, Json, ToolCall, TopLevelSamplingFields
from pdserve.api.input.limits import MAX_MESSAGES, MAX_TOOLS
from pdserve.errors import RequestError

ENCODED_REASONING_PREFIX = "pdserve:"


class ChatExtensions(TopLevelSamplingFields, kw_only=True):
    """The fields of a chat that both APIs take as they are, though they define only a few of them."""

    chat_template_kwargs: Json | None = None


def chat_body(body: ChatExtensions, messages: list[ChatMessage], **translated: Any) -> ChatBody:
    """The chat that has these messages and `translated` fields, and the body's `ChatExtensions`."""
    if body.n not in (None, 1):
        raise RequestError("n is not supported on this route: use /v1/chat/completions")
    if not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(f"a conversation needs from 1 to {MAX_MESSAGES} messages and tool results")
    if len(translated.get("tools") or ()) > MAX_TOOLS:
        raise RequestError(f"there are more than {MAX_TOOLS} tools")
    kept = {name: getattr(body, name) for name in ChatExtensions.__struct_fields__}
    return ChatBody(messages=messages, **kept | translated)


def assistant_message(reasoning: list[str], texts: list[str], calls: list[ToolCall]) -> ChatMessage:
    """One turn of the assistant's. Its texts are joined as a chat's answer would have had them."""
    if len(calls) > MAX_TOOLS:
        raise RequestError(f"a turn has more than {MAX_TOOLS} tool calls")
    return ChatMessage("assistant", "".join(texts), "".join(reasoning) or None, tool_calls=calls or None)


def encode_reasoning(text: str) -> str:
    """Reasoning as an opaque string, for clients that send back only that. It hides nothing: it is base64."""
    return ENCODED_REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """The reverse of `encode_reasoning`. What another provider has encrypted cannot be read, and gives no text."""
    if encoded is None or not encoded.startswith(ENCODED_REASONING_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(ENCODED_REASONING_PREFIX), validate=True).decode()
    except ValueError as error:
        raise RequestError(f"the encoded reasoning of an earlier turn is damaged: {error}") from error
