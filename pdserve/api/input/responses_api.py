"""The body of OpenAI's Responses API, and its translation to a chat.

By now `input` holds the whole conversation: `router/protocol/response_store.py` has put in what was stored.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdserve.api.input import bodies
from pdserve.api.input.bodies import CalledFunction, ChatBody, ChatMessage, Json, Name, ToolCall, Unsupported
from pdserve.api.input.parsing import refuse_unsupported
from pdserve.api.input.translation import ChatExtensions, assistant_message, chat_body, decode_reasoning
from pdserve.errors import RequestError

# A custom tool takes free text. The model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


class ItemPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class InputItem(Struct):
    """An item of `input`, with the fields of every type that is supported."""

    type: str | None = None
    id: str | None = None
    # message, reasoning
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    # function_call, custom_tool_call, and their outputs
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[ItemPart] | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: str
    name: bodies.ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None  # of a custom tool
    tools: list[Json] | None = None  # in a namespace


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: str
    name: bodies.ToolName | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponsesTool] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Unsupported = None


class ReasoningEffort(Struct):
    effort: Name | None = None


class ResponsesBody(ChatExtensions, kw_only=True):
    """The body of `/v1/responses`, and of `/v1/responses/input_tokens`."""

    input: str | list[InputItem] | None = None
    instructions: str | None = None
    max_output_tokens: bodies.Count | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningEffort | None = None
    include: list[str] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: Annotated[dict[Name, Name], Meta(max_length=16)] | None = None
    top_logprobs: bodies.TopLogprobs | None = None
    background: Unsupported = None
    context_management: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    prompt: Unsupported = None
    response_format: Unsupported = None  # these are a chat's spellings
    max_tokens: Unsupported = None
    max_completion_tokens: Unsupported = None


class OfferedTool(NamedTuple):
    """A tool as the client knows it, and as the model does."""

    namespace: str | None
    name: str
    is_custom: bool
    function: bodies.Function


def responses_to_chat(body: ResponsesBody) -> ChatBody:
    """The same request as a chat. Its length is left to the caller."""
    if body.max_tokens is not None or body.max_completion_tokens is not None:
        raise RequestError("on this route, the limit on an answer is spelled max_output_tokens")
    refuse_unsupported(body)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        raise RequestError("logprobs are not supported on this route: use /v1/chat/completions")
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    if not items:
        raise RequestError("input is missing or empty")
    instructions = [ChatMessage("system", body.instructions)] if body.instructions else []

    text = body.text or TextOptions()
    refuse_unsupported(text)
    text_format = text.format or TextFormat("text")
    if text_format.type == "json_schema" and text_format.schema is None:
        raise RequestError("a text.format of the type json_schema needs a schema")
    tools = offered_tools(body.tools)
    return chat_body(
        body,
        instructions + _chat_messages(items),
        tools=[bodies.ToolDefinition(tool.function) for tool in tools],
        tool_choice=_tool_choice(body.tool_choice, tools),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        response_format=bodies.ResponseFormat(text_format.type, schema=text_format.schema),
    )


# Input items


@dataclass
class _AssistantItems:
    """The items of one answer, which a chat has in one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


def _chat_messages(items: list[InputItem]) -> list[ChatMessage]:
    turns: list[ChatMessage | _AssistantItems] = []

    def answer(*, is_new: bool = False) -> _AssistantItems:
        """The answer that an item of the assistant's belongs to."""
        last = turns[-1] if turns else None
        if is_new or not isinstance(last, _AssistantItems):
            last = _AssistantItems()
            turns.append(last)
        return last

    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item:
            case InputItem(type=None | "message", role="assistant"):
                follows_message = index > 0 and items[index - 1].role is not None  # one answer never has two in a row
                answer(is_new=follows_message).texts.append(_text_of(item.content, where))
            case InputItem(type=None | "message", role=str(role)):
                turns.append(ChatMessage(role, _text_of(item.content, where)))
            case InputItem(type="reasoning"):
                text = _text_of(item.content, where) or decode_reasoning(item.encrypted_content)
                answer().reasoning.append(text or _text_of(item.summary, where))
            case InputItem(type="function_call" | "custom_tool_call", name=str(name)):
                arguments = item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input or ""}
                function = CalledFunction(_full_name(item.namespace, name), arguments)
                answer().calls.append(ToolCall(function, item.call_id))
            case InputItem(type="function_call_output" | "custom_tool_call_output"):
                turns.append(ChatMessage("tool", _text_of(item.output, where), tool_call_id=item.call_id))
            case InputItem(type=None, id=str()):
                raise RequestError(f'{where}: a reference to a stored item needs the type "item_reference"')
            case InputItem(type=None | "message" | "function_call" | "custom_tool_call"):
                raise RequestError(f"{where}: a message needs a role, and a call needs a name")
            case _:
                raise RequestError(f"{where}: an item of the type {str(item.type)[:100]!r} is not supported")
    return [
        turn if isinstance(turn, ChatMessage) else assistant_message(turn.reasoning, turn.texts, turn.calls)
        for turn in turns
    ]


def _text_of(content: str | list[ItemPart] | None, where: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise RequestError(f"{where}: only content parts with text are supported, not {part.type[:100]!r}")
        texts.append(text)
    return "\n".join(texts)


# Tools


def offered_tools(tools: list[ResponsesTool] | None, namespace: ResponsesTool | None = None) -> list[OfferedTool]:
    """The functions and custom tools of a request, with those in its namespaces."""
    offered = []
    for tool in tools or ():
        if tool.type not in ("function", "custom", "namespace") or (tool.type == "namespace" and namespace):
            raise _hosted_tool_error(tool.type)
        if tool.name is None:
            raise RequestError(f"a tool of the type {tool.type} needs a name, beside its type")
        if tool.type == "namespace":
            offered += offered_tools(_namespace_members(tool), tool)
            continue

        is_custom = tool.type == "custom"
        # A namespace is described once, with its first tool.
        descriptions = [namespace.description if namespace and not offered else None, tool.description]
        if is_custom and tool.format and tool.format.get("definition"):
            descriptions.append(f"The input follows this {tool.format.get('syntax')} grammar:")
            descriptions.append(str(tool.format["definition"]))
        namespace_name = namespace.name if namespace else None
        function = bodies.Function(
            name=_full_name(namespace_name, tool.name),
            description="\n".join(filter(None, descriptions)),
            parameters=CUSTOM_TOOL_SCHEMA if is_custom else tool.parameters,
            strict=tool.strict,
        )
        offered.append(OfferedTool(namespace_name, tool.name, is_custom, function))
    return offered


def _namespace_members(namespace: ResponsesTool) -> list[ResponsesTool]:
    try:
        return msgspec.convert(namespace.tools or [], list[ResponsesTool])
    except msgspec.ValidationError as error:
        raise RequestError(f"invalid tool in the namespace {namespace.name}: {error}") from error


def _full_name(namespace: str | None, name: str) -> str:
    """A tool's name for the model."""
    return f"{namespace}__{name}" if namespace else name


def _tool_choice(choice: str | ResponsesToolChoice | None, tools: list[OfferedTool]) -> Any:
    # A choice names no namespace. A tool outside any goes before one of the same name within one.
    full_names = {tool.name: tool.function.name for tool in tools}
    full_names |= {tool.function.name: tool.function.name for tool in tools}

    def chosen(name: str) -> bodies.Function:
        return bodies.Function(full_names.get(name, name))

    match choice:
        case ResponsesToolChoice(type="function" | "custom", name=str(name)):
            return bodies.ToolChoice(function=chosen(name))
        case ResponsesToolChoice(type="allowed_tools", mode=mode, tools=allowed):
            definitions = [bodies.ToolDefinition(chosen(tool.function.name)) for tool in offered_tools(allowed)]
            return bodies.ToolChoice("allowed_tools", allowed_tools=bodies.AllowedTools(mode or "auto", definitions))
        case ResponsesToolChoice(type="function" | "custom"):
            raise RequestError("a tool_choice that asks for one tool needs a name, beside its type")
        case ResponsesToolChoice(type=hosted):
            raise _hosted_tool_error(hosted)
    return choice


def _hosted_tool_error(tool_type: str) -> RequestError:
    return RequestError(
        f"the tool {tool_type[:100]!r} is not supported, since this server runs no tools: "
        "offer it as a function, and run it in the client"
    )
