"""Reshapes a conversation that a template would refuse, so that it keeps that template's rules.

Only what breaks a rule is changed. How a turn is changed depends on no later step of the conversation, so an agent's
next prompt still begins with its last, and hits the prefix cache.
"""

import re
from dataclasses import replace
from itertools import groupby, takewhile

from pdserve.api.input.chat_template import rewrites
from pdserve.api.input.chat_template.conversation import EMPTY_TURN, ChatTurn, joined, short_id
from pdserve.api.input.chat_template.formats import CallIds, TemplateFormat

SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def conform(turns: list[ChatTurn], format: TemplateFormat) -> list[ChatTurn]:
    """The turns in a shape that the template takes. Applying it again changes nothing."""
    rules = format.rules
    if rules.no_results:
        turns = [rewrites.calls_as_text(turn) for turn in turns]
        turns = rewrites.as_user_turns(turns, {turn.index for turn in turns if turn.role == "tool"})
    if rules.one_call_a_turn:
        turns = rewrites.one_call_a_turn(turns)
    if rules.call_ids is not CallIds.ANY:
        turns = _with_ids(turns, rules.call_ids)
    if rules.results_have_names:
        turns = _with_result_names(turns)
    if rules.no_later_system or rules.no_system:
        turns = rewrites.move_later_system(turns, format)
    if rules.no_system and turns[0].role == "system":
        turns = rewrites.as_user_turns(turns, {turns[0].index})
    if rules.needs_question:
        turns = _with_question(turns)
    if rules.roles_alternate:
        turns = _alternating(turns)
    if rules.no_empty_answer:
        turns = [turn.with_text(" ") if _is_empty_answer(turn) else turn for turn in turns]
    return turns


def _with_ids(turns: list[ChatTurn], form: CallIds) -> list[ChatTurn]:
    """Gives each call an id of this form, unless it has one, and gives its result the same."""
    new_ids: dict[str | None, str] = {}
    num_calls = 0
    result = []
    for turn in turns:
        calls = []
        for call in turn.calls:
            if form is CallIds.SHORT:
                new_ids[call.id] = _as_short_id(call.id)
            else:
                prefix = f"functions.{call.name}:"
                new_ids[call.id] = call.id if call.id.startswith(prefix) else f"{prefix}{num_calls}"
            calls.append(replace(call, id=new_ids[call.id]))
            num_calls += 1
        answered_id = new_ids.get(turn.tool_call_id, turn.tool_call_id)
        if turn.role == "tool" and form is CallIds.SHORT:
            answered_id = _as_short_id(answered_id or "")
        result.append(replace(turn, calls=tuple(calls), tool_call_id=answered_id))
    return result


def _as_short_id(call_id: str) -> str:
    return call_id if SHORT_ID.fullmatch(call_id) else short_id(call_id)


def _with_result_names(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Each result is named for the tool that gave it."""
    names: dict[str | None, str] = {}
    result = []
    for turn in turns:
        names |= {call.id: call.name for call in turn.calls}
        is_unnamed = turn.role == "tool" and not turn.name
        result.append(replace(turn, name=names.get(turn.tool_call_id)) if is_unnamed else turn)
    return result


def _with_question(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Adds an empty question if there is none, or if the agent began to call tools without one."""
    opening = list(takewhile(lambda turn: turn.role != "user", turns))
    if len(opening) < len(turns) and not any(turn.calls for turn in opening):
        return turns
    system = list(takewhile(lambda turn: turn.role == "system", turns))
    return [*system, ChatTurn(EMPTY_TURN, "user"), *turns[len(system) :]]


def _alternating(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Questions and answers take turns, with any calls before the answer. An empty turn stands in for a missing one."""
    result: list[ChatTurn] = []
    expected = "user"
    for role, run in groupby(turns, key=lambda turn: turn.role):
        if role not in ("user", "assistant"):
            result += run
            continue
        turn = joined(list(run))
        if role != expected:
            result.append(ChatTurn(EMPTY_TURN, expected))
        result.append(turn)
        expected = "assistant" if role == "user" or turn.calls else "user"
    return result


def _is_empty_answer(turn: ChatTurn) -> bool:
    return turn.role == "assistant" and not (turn.text or turn.reasoning or turn.calls)
