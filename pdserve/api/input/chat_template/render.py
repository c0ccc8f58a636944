"""Renders a chat's prompt, and makes sure that the chat template left nothing of the chat out.

The template is given the messages in the format and the order that it wants. A tagged copy is rendered first, to see
what it leaves out. That is moved to where the template does show it, or else the request is refused.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from pdserve.api.input.bodies import ChatMessage, ToolDefinition
from pdserve.api.input.chat_template import formats, rewrites, rules, tool_schemas
from pdserve.api.input.chat_template.budget import render_budget
from pdserve.api.input.chat_template.conversation import ADDED_SYSTEM, Conversation, TemplateTool, read_tool, read_turns
from pdserve.api.input.chat_template.formats import ReasoningPlacement, TemplateFormat
from pdserve.api.input.chat_template.pairing import pair_results, restore_written_ids
from pdserve.api.input.chat_template.probes import USER, detect_format
from pdserve.api.input.chat_template.quoted_markers import hide_markers, show_markers
from pdserve.api.input.chat_template.tags import TAG, TaggedConversation, TagSource
from pdserve.api.input.chat_template.tools_in_prompt import explain_tools, write_past_calls
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import RequestError
from pdserve.parsers.output_format import OutputFormat

ONE_CALL_A_TURN = ("llama3", "gpt-oss")  # their templates refuse or drop a second
MAX_SEARCHED_TURNS = 256  # finding the message that a template refuses takes several renders


def render_prompt(
    tokenizer: Tokenizer,
    output_format: OutputFormat,
    messages: list[ChatMessage],
    *,
    tools: list[ToolDefinition] | None,
    variables: dict[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    """The prompt of a chat. `variables` are the client's, for the template."""
    offered_tools = [read_tool(tool) for tool in tools or ()]
    is_listed_by_us = output_format.explains_calls and not output_format.template_tools.shows_tools
    template_tools = [] if is_listed_by_us else offered_tools
    format = detect_format(
        tokenizer, with_tools=bool(template_tools), prefer_text_arguments=output_format.arguments_as_text
    )
    turns = pair_results([hide_markers(turn) for turn in read_turns(messages)])
    turns = restore_written_ids(turns, output_format.call_format)
    turns = explain_tools(turns, offered_tools, output_format)
    if not (continue_final_message and turns[-1].calls):  # which is refused below
        turns = write_past_calls(turns, format, output_format)
    turns = rules.conform(turns, format)
    if format.reasoning is ReasoningPlacement.INLINE:
        turns = [formats.inline_reasoning(turn) for turn in turns]
    if output_format.tool_format in ONE_CALL_A_TURN:
        turns = rewrites.one_call_a_turn(turns)
    conversation = Conversation(turns, template_tools, variables, add_generation_prompt, continue_final_message)
    num_calls = sum(len(turn.calls) for turn in turns)
    with render_budget(len(turns) + num_calls + len(template_tools)):
        return show_markers(_render_with_usable_tools(tokenizer, format, conversation))


def _render_with_usable_tools(tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation) -> str:
    """Tries the tools one by one only if the template refuses the conversation."""
    try:
        return _render_whole(tokenizer, format, conversation)
    except RequestError:
        usable_tools = _usable_tools(tokenizer, format, conversation)
        if usable_tools == conversation.tools:
            raise
    return _render_whole(tokenizer, format, replace(conversation, tools=usable_tools))


def _usable_tools(tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation) -> list[TemplateTool]:
    """The tools, with a simpler schema for each one on which the template fails."""

    def renders(tool: TemplateTool) -> bool:
        try:
            formats.render(tokenizer, format, Conversation([USER], [tool], variables={}))
        except RequestError:
            return False
        return True

    return [tool if renders(tool) else tool_schemas.simplified(tool) for tool in conversation.tools]


def _render_whole(tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation) -> str:
    """Renders a tagged copy to see what the template leaves out, moves that, and renders the real prompt."""
    tags = TaggedConversation(conversation)
    tagged_prompt = _render_or_name_refusal(tokenizer, format, tags.tagged)
    missing = tags.missing(tagged_prompt)
    if missing:
        _check_restorable(tokenizer, format, tags, missing)
        conversation = rewrites.restore(conversation, missing, format)
    return _render_or_name_refusal(tokenizer, format, conversation)


def _check_restorable(
    tokenizer: Tokenizer, format: TemplateFormat, tags: TaggedConversation, missing: list[TagSource]
) -> None:
    """Refuses the request unless the rewrites bring back all that is `missing`, and lose nothing else."""
    tagged = tags.tagged
    last = tagged.turns[-1].index
    if tagged.continue_final_message and TagSource("call", last) in missing:
        raise RequestError(
            f"continue_final_message goes on from the text of messages[{last}], which would cut off its tool calls. "
            "Send it without them."
        )
    try:
        prompt = formats.render(tokenizer, format, rewrites.restore(tagged, missing, format))
    except RequestError as error:
        raise _left_out(tagged, missing[0]) from error
    if still_missing := tags.missing(prompt):
        raise _left_out(tagged, still_missing[0])


def _left_out(conversation: Conversation, source: TagSource) -> RequestError:
    """The error for a part of the chat that cannot be brought into the prompt."""
    if source.kind == "tool":
        what = f"tools[{source.index}]"
    elif source.index == ADDED_SYSTEM:
        what = "the list of tools"
    else:
        role = next(turn.role for turn in conversation.turns if turn.index == source.index)
        part = "a tool call" if source.kind == "call" else "the text"
        what = f"{part} of messages[{source.index}] (role {role[:80]!r})"
    return RequestError(
        f"the model's chat template leaves {what} out of the prompt. "
        "Remove it, or start the workers with a --chat-template that shows it."
    )


def _render_or_name_refusal(tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation) -> str:
    """Renders the prompt. A template that refuses seldom says which message it means, so that is added."""
    try:
        return formats.render(tokenizer, format, conversation)
    except RequestError as error:
        index = _refused_message(tokenizer, format, conversation, str(error))
        cause = TAG.sub("", str(error))
        raise RequestError(cause if index is None else f"messages[{index}]: {cause}") from error


def _refused_message(
    tokenizer: Tokenizer, format: TemplateFormat, conversation: Conversation, cause: str
) -> int | None:
    """The index of the message from which on the template refuses for this cause, if a message is the cause."""
    turns = conversation.turns

    def is_refused(count: int) -> bool:
        """For the first `count` turns; 0 stands for a plain question, which any usable template takes."""
        start = replace(conversation, turns=turns[:count] or [USER], continue_final_message=False)
        try:
            formats.render(tokenizer, format, start)
        except RequestError as error:
            return str(error) == cause
        return False

    if len(turns) > MAX_SEARCHED_TURNS or is_refused(0):
        return None
    count = bisect_left(range(len(turns)), True, lo=1, key=is_refused)
    index = turns[count - 1].index
    return index if index >= 0 else None
