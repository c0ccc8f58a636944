"""The body of Anthropic's Messages API, and its translation to a chat.

Like any unknown field, `cache_control` is ignored: every prompt is cached anyway.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pdserve.api.input import bodies
from pdserve.api.input.bodies import CalledFunction, ChatBody, ChatMessage, Json, Name, ToolCall, Unsupported
from pdserve.api.input.limits import MAX_MESSAGES, MAX_STOPS
from pdserve.api.input.parsing import refuse_unsupported
from pdserve.api.input.translation import ChatExtensions, assistant_message, chat_body, decode_reasoning
from pdserve.errors import RequestError

BILLING_HEADER = "x-anthropic-billing-header:"


class InputBlock(Struct):
    """A content block, with the fields of every type that is supported."""

    type: str
    text: str | None = None
    # thinking
    thinking: str | None = None
    signature: str | None = None
    # tool_use
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    # tool_result, tool_reference
    tool_use_id: str | None = None
    content: str | list[Json] | Json | None = None  # further blocks
    is_error: bool | None = None
    tool_name: str | None = None
    # document, search_result
    source: str | Json | None = None
    title: str | None = None
    context: str | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class MessagesTool(Struct):
    name: bodies.ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: bodies.ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Name | None = None


class SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Name | None = None
    format: SchemaFormat | None = None


class CountTokensBody(ChatExtensions, kw_only=True):
    """The body of `/v1/messages/count_tokens`."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[InputBlock] | None = None
    stop_sequences: Annotated[list[bodies.StopString], Meta(max_length=MAX_STOPS)] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: SchemaFormat | None = None  # the earlier place of `output_config.format`
    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    thread: Unsupported = None


class MessagesBody(CountTokensBody, kw_only=True):
    """The body of `/v1/messages`."""

    max_tokens: bodies.Count


def messages_to_chat(body: CountTokensBody) -> ChatBody:
    """The same request as a chat. Its length is left to the caller."""
    refuse_unsupported(body)
    messages = [*_system_messages(body.system), *_chat_messages(body.messages)]
    last = messages[-1] if messages else None
    is_prefilled = last is not None and last.role == "assistant" and not last.tool_calls
    if last is not None and is_prefilled and not (last.content or last.reasoning_content):
        messages.pop()  # there is nothing to continue
        is_prefilled = False

    output = body.output_config or OutputConfig()
    schema_format = output.format or body.output_format
    response_format = (
        None if schema_format is None else bodies.ResponseFormat("json_schema", schema=schema_format.schema)
    )
    thinks = None if body.thinking is None else body.thinking.type != "disabled"
    choice = body.tool_choice or MessagesToolChoice("auto")
    return chat_body(
        body,
        messages,
        continue_final_message=is_prefilled,
        stop=body.stop_sequences or body.stop,
        tools=[_tool_definition(tool) for tool in body.tools or ()],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning=bodies.ReasoningOptions(effort=output.effort, enabled=thinks),
        response_format=response_format,
    )


def _system_messages(system: str | list[InputBlock] | None) -> list[ChatMessage]:
    # Claude Code's first block is for Anthropic's accounts. It changes with each request, so nothing would be cached.
    blocks = [block for block in _as_blocks(system) if not (block.text or "").startswith(BILLING_HEADER)]
    text = _text_of(blocks, "system")
    return [ChatMessage("system", text)] if text else []


def _chat_messages(messages: list[InputMessage]) -> Iterator[ChatMessage]:
    """In this API, consecutive messages of one role are one turn."""
    for role, group in groupby(enumerate(messages), key=lambda numbered: numbered[1].role):
        blocks = [(f"messages[{index}]", block) for index, message in group for block in _as_blocks(message.content)]
        if role == "assistant":
            yield _assistant_turn(blocks)
            continue
        # Templates want the results right after their calls, and so before any words of the user's.
        results = [_tool_result(block, where) for where, block in blocks if block.type == "tool_result"]
        texts = [_block_text(block, where) for where, block in blocks if block.type != "tool_result"]
        yield from results
        if texts or not results:
            yield ChatMessage(role, "\n".join(texts))


def _assistant_turn(blocks: list[tuple[str, InputBlock]]) -> ChatMessage:
    reasoning: list[str] = []
    texts: list[str] = []
    calls: list[ToolCall] = []
    for where, block in blocks:
        if block.type == "thinking":
            reasoning.append(block.thinking or decode_reasoning(block.signature))
        elif block.type == "tool_use":
            if not block.name:
                raise RequestError(f"{where}: a tool_use block needs a name")
            calls.append(ToolCall(CalledFunction(block.name, block.input), block.id))
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            texts.append(_block_text(block, where))
    return assistant_message(reasoning, texts, calls)


def _tool_result(block: InputBlock, where: str) -> ChatMessage:
    text = _text_of(_inner_blocks(block.content, where), where)
    if block.is_error:  # templates have no place for that flag
        text = f"Error: {text}"
    return ChatMessage("tool", text, tool_call_id=block.tool_use_id)


def _text_of(blocks: list[InputBlock], where: str) -> str:
    return "\n".join(_block_text(block, where) for block in blocks)


def _block_text(block: InputBlock, where: str) -> str:
    """The text of a block that holds nothing else."""
    parts: list[str | None]
    match block:
        case InputBlock(type="text", text=str(text)):
            return text
        case InputBlock(type="tool_reference", tool_name=str(name)):
            return name
        case InputBlock(type="search_result", source=str(source)):
            parts = [block.title, source, _text_of(_inner_blocks(block.content, where), where)]
        case InputBlock(type="document", source={"type": "text", "data": str(text)}):
            parts = [block.title, block.context, text]
        case InputBlock(type="document", source={"type": "content", "content": content}):
            parts = [block.title, block.context, _text_of(_inner_blocks(content, where), where)]
        case _:
            raise RequestError(f"{where}: a block of the type {block.type[:100]!r} is not supported, or has no text")
    return "\n".join(filter(None, parts))


def _as_blocks(content: str | list[InputBlock] | None) -> list[InputBlock]:
    return [InputBlock("text", content)] if isinstance(content, str) else content or []


def _inner_blocks(content: Any, where: str) -> list[InputBlock]:
    """The blocks within a block. They are validated only here, since the OpenAPI document cannot show recursion."""
    try:
        return _as_blocks(msgspec.convert(content, str | list[InputBlock] | None))
    except msgspec.ValidationError as error:
        raise RequestError(f"{where}: invalid content in a block: {error}") from error


def _tool_definition(tool: MessagesTool) -> bodies.ToolDefinition:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"the tool {str(tool.type)[:100]!r} is one of Anthropic's own, and is not supported: "
            "describe a tool with a name and an input_schema"
        )
    if tool.name is None:
        raise RequestError("a tool needs a name")
    examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples]))
    return bodies.ToolDefinition(bodies.Function(tool.name, description, tool.input_schema, tool.strict))


def _tool_choice(choice: MessagesToolChoice) -> str | bodies.ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise RequestError("a tool_choice of the type tool needs a name")
    return bodies.ToolChoice(function=bodies.Function(choice.name))
