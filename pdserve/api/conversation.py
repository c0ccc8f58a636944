"""A chat's messages and tools, in the forms that chat templates count on."""

from typing import Any

import msgspec

from pdserve.api.bodies import ContentPart, Message, ToolCall, ToolDefinition
from pdserve.api.limits import MAX_VALUES, check_shape
from pdserve.api.parsing import refuse_unsupported
from pdserve.api.tokenizer import Tokenizer
from pdserve.errors import RequestError
from pdserve.replies.style import Style

ONE_CALL_A_TURN = ("llama3", "gpt-oss")  # their templates refuse or drop a second

Plain = dict[str, Any]


def render(
    tokenizer: Tokenizer,
    style: Style,
    given: list[Message],
    *,
    tools: list[ToolDefinition] | None,
    variables: dict[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    """The prompt of a chat. `variables` are the client's, for the template."""
    return tokenizer.render_chat(
        messages(given, style),
        variables,
        tools=list(map(tool, tools)) if tools else None,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
    )


def tool(definition: ToolDefinition) -> Plain:
    """The same however a router has filled in its defaults."""
    function = definition.function
    parameters = function.parameters or {"type": "object", "properties": {}}
    about = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": about}


def messages(given: list[Message], style: Style) -> list[Plain]:
    arguments = (call.function.arguments for message in given for call in message.tool_calls or ())
    check_shape(" ".join(text for text in arguments if isinstance(text, str)).encode(), MAX_VALUES)  # JSON within JSON
    plain = [_plain(message, style) for message in given]
    return _one_call_a_turn(plain) if style.tool_format in ONE_CALL_A_TURN else plain


def _plain(message: Message, style: Style) -> Plain:
    refuse_unsupported(message)
    content = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"a {message.role!r} message has no content")
    text = "\n".join(map(_text, content)) if isinstance(content, list) else content or ""
    optional = {
        "name": message.name,
        "thinking" if style.tool_format == "gpt-oss" else "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_called(call, style.arguments_as_text) for call in message.tool_calls or ()],
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        # Most templates fail on a null, and DeepSeek's render calls only beside one.
        "content": None if message.tool_calls and style.arguments_as_text and not text else text,
        **{name: value for name, value in optional.items() if value},
    }


def _one_call_a_turn(plain: list[Plain]) -> list[Plain]:
    """Each call becomes a turn of its own, which its result follows."""
    turns: list[Plain] = []
    waiting: list[Plain] = []
    for message in plain:
        if waiting and message["role"] == "tool":
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            turns.append(
                waiting.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
            )
        else:
            turns += waiting
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            later = {"role": message["role"], "content": ""}
            waiting = [(later if index else message) | {"tool_calls": [call]} for index, call in enumerate(calls)]
        else:
            turns.append(message)
    return turns + waiting


def _text(part: ContentPart) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    if text is None:
        raise RequestError(f"only content parts with text are supported, not {part.type!r}")
    return text


def _called(call: ToolCall, as_text: bool) -> dict[str, Any]:
    name, arguments = call.function.name, call.function.arguments or "{}"
    if as_text and not isinstance(arguments, str):
        arguments = msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    elif not as_text and isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise RequestError(f"the arguments of an earlier call to {name} are not a JSON object: {error}") from error
    return {"id": call.id or "", "type": "function", "function": {"name": name, "arguments": arguments}}
