"""Moves what a template leaves out to a place where it shows it."""

from collections import deque
from dataclasses import replace
from itertools import groupby

from pdserve.api.input.chat_template.conversation import (
    ADDED_SYSTEM,
    ChatTurn,
    Conversation,
    TemplateTool,
    joined,
    json_text,
    paragraphs,
)
from pdserve.api.input.chat_template.formats import TemplateFormat
from pdserve.api.input.chat_template.tags import TagSource

TOOLS_HEADING = "You can call these tools:"


def restore(conversation: Conversation, missing: list[TagSource], format: TemplateFormat) -> Conversation:
    """Rewrites only the kinds of thing that are `missing`, so the rest keeps the template's own format."""
    turns = conversation.turns
    texts = {source.index for source in missing if source.kind == "text"}
    kinds = {source.kind for source in missing}
    roles = {turn.role for turn in turns if turn.index in texts and not turn.calls}

    # Tool calls, and the text beside them
    if "call" in kinds and not format.shows_calls:
        turns = [calls_as_text(turn) for turn in turns]
    if format.text_precedes_calls:
        turns = _text_before_calls(turns, {source.index for source in missing if source.kind != "tool"})
    else:
        turns = [turn for exchange in _exchanges(turns) for turn in _text_into_answer(exchange, texts)]

    # System messages, tools and unknown roles. What the template shows in no other way becomes the user's.
    as_user = {turn.index for turn in turns if turn.index in texts and turn.role not in ("system", "user", "assistant")}
    if "system" in roles or "tool" in kinds:  # a system message that lists the tools could displace a later one
        turns = move_later_system(turns, format)
    if "tool" in kinds:
        turns = add_to_system(turns, list_tools(conversation.tools))
    if ("system" in roles or "tool" in kinds) and turns[0].role == "system" and not format.shows_system:
        as_user.add(turns[0].index)
        if format.system_goes_last:
            last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=1)
            turns = [*turns[1:last_question], turns[0], *turns[last_question:]]
    turns = as_user_turns(turns, as_user)
    return replace(conversation, turns=_join_neighbours(turns, roles & {"user", "assistant"}))


def one_call_a_turn(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Each call becomes a turn of its own, which its result follows. Results are in the order of their calls."""
    result: list[ChatTurn] = []
    waiting: deque[ChatTurn] = deque()
    for turn in turns:
        if waiting and turn.role == "tool":
            result.append(waiting.popleft())
        else:
            result += waiting
            waiting.clear()
        if len(turn.calls) > 1:
            waiting.append(replace(turn, calls=turn.calls[:1]))
            waiting += [ChatTurn(turn.index, turn.role, calls=(call,)) for call in turn.calls[1:]]
        else:
            result.append(turn)
    return [*result, *waiting]


def move_later_system(turns: list[ChatTurn], format: TemplateFormat) -> list[ChatTurn]:
    """Leaves one system message, at the start. Later ones stay at their place, as the user's.

    After a tool result, a question could make the template change the turns before it. There they join that result.
    """
    result: list[ChatTurn] = []
    for is_system, group in groupby(turns, key=lambda turn: turn.role == "system"):
        run = list(group)
        if not is_system:
            result += run
        elif result and result[-1].role == "tool" and format.question_changes_history:
            result[-1] = result[-1].with_text(result[-1].text, f"system: {joined(run).text}")
        else:
            result.append(joined(run))
    return as_user_turns(result, {turn.index for turn in result[1:] if turn.role == "system"})


def calls_as_text(turn: ChatTurn) -> ChatTurn:
    """As the JSON array in which a model with no tool format makes its calls."""
    if not turn.calls:
        return turn
    calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
    return replace(turn.with_text(turn.text, json_text(calls)), calls=())


def _text_before_calls(turns: list[ChatTurn], missing: set[int]) -> list[ChatTurn]:
    """Splits each turn that is `missing` its text or calls into a turn for the text and one for the calls."""
    result = []
    for turn in turns:
        if turn.calls and turn.text and turn.index in missing:
            result += [ChatTurn(turn.index, turn.role, turn.parts), replace(turn, parts=())]
        else:
            result.append(turn)
    return result


def _exchanges(turns: list[ChatTurn]) -> list[list[ChatTurn]]:
    """Runs of the user's turns, and the runs of other turns between them."""
    return [list(run) for _, run in groupby(turns, key=lambda turn: turn.role == "user")]


def _text_into_answer(exchange: list[ChatTurn], missing: set[int]) -> list[ChatTurn]:
    """For templates that allow one answer to each question: the text beside calls becomes part of that answer."""
    moved = [at for at, turn in enumerate(exchange) if turn.calls and turn.text and turn.index in missing]
    if not moved:
        return exchange
    result = list(exchange)
    for at in moved:
        result[at] = replace(exchange[at], parts=())
    answers = [at for at, turn in enumerate(exchange) if turn.role == "assistant" and not turn.calls]
    if answers:
        texts = (exchange[at].text for at in sorted([*moved, answers[-1]]))
        result[answers[-1]] = exchange[answers[-1]].with_text(*texts)
        return result

    # With no answer yet, the first text stands for it. To add later ones to that would change the prompt's earlier
    # turns at every step of a tool loop, so each goes before its call's result.
    first, *later = moved
    texts_of_answer = [exchange[first].text]
    for at in later:
        if at + 1 < len(exchange) and exchange[at + 1].role == "tool":
            result[at + 1] = exchange[at + 1].with_text(f"assistant: {exchange[at].text}", exchange[at + 1].text)
        else:
            texts_of_answer.append(exchange[at].text)
    result.insert(first, ChatTurn(exchange[first].index, "assistant", (paragraphs(texts_of_answer),)))
    return result


def list_tools(tools: list[TemplateTool]) -> str:
    return "\n".join([TOOLS_HEADING, *(json_text(tool.as_json()["function"]) for tool in tools)])


def add_to_system(turns: list[ChatTurn], text: str) -> list[ChatTurn]:
    """Appends a text to the first system message, which is added if there is none."""
    if turns[0].role == "system":
        return [turns[0].with_text(turns[0].text, text), *turns[1:]]
    return [ChatTurn(ADDED_SYSTEM, "system", (text,)), *turns]


def as_user_turns(turns: list[ChatTurn], indexes: set[int]) -> list[ChatTurn]:
    """These turns become the user's, and join the user's turns beside them, since roles may have to alternate."""
    result: list[ChatTurn] = []
    for _, group in groupby(turns, key=lambda turn: turn.role == "user" or turn.index in indexes):
        run = list(group)
        if any(turn.index in indexes for turn in run):
            result.append(joined([_as_user(turn) for turn in run]))
        else:
            result += run
    return result


def _as_user(turn: ChatTurn) -> ChatTurn:
    label = {"user": "", "system": "", "tool": "Tool result: "}.get(turn.role, f"{turn.role}: ")
    return ChatTurn(turn.index, "user", (label + turn.text,), calls=turn.calls)


def _join_neighbours(turns: list[ChatTurn], roles: set[str]) -> list[ChatTurn]:
    """Consecutive turns of one of these roles become one."""
    result: list[ChatTurn] = []
    for joins, group in groupby(turns, key=lambda turn: turn.role in roles and turn.role):
        run = list(group)
        result += [joined(run)] if joins else run
    return result
