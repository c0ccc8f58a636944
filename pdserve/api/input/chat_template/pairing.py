"""Puts each tool result right after its call, in the order of the calls.

Most templates print no ids, so a model can tell which call a result answers only by its place. Agents send results in
the order in which their tools finish.
"""

import re
from collections import defaultdict, deque
from dataclasses import replace
from itertools import groupby

from pdserve.api.input.chat_template.conversation import ChatTurn, PastToolCall, joined, short_id
from pdserve.parsers.call_format import ToolCallFormat
from pdserve.parsers.call_ids import written_id


def pair_results(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Orders each run of the assistant's turns with the messages after it. Later runs never change earlier ones."""
    paired: list[ChatTurn] = []
    answer: list[ChatTurn] = []
    for is_assistant, run in groupby(turns, key=lambda turn: turn.role == "assistant"):
        if is_assistant:
            answer = list(run)
        else:
            paired += _pair_step(answer, list(run))
            answer = []
    return paired + answer


def restore_written_ids(turns: list[ChatTurn], call_format: ToolCallFormat) -> list[ChatTurn]:
    """Gives calls and their results the ids that the model wrote. Those may repeat, so pair the results first."""
    if not call_format.history_id:
        return turns
    restored: dict[str | None, str] = {}
    result = []
    for turn in turns:
        for call in turn.calls:
            written = written_id(call.id)
            if written and re.fullmatch(call_format.id_pattern, written):
                restored[call.id] = call_format.history_id.format(name=call.name, id=written)
        calls = tuple(replace(call, id=restored.get(call.id, call.id)) for call in turn.calls)
        result.append(replace(turn, calls=calls, tool_call_id=restored.get(turn.tool_call_id, turn.tool_call_id)))
    return result


def _pair_step(answer: list[ChatTurn], replies: list[ChatTurn]) -> list[ChatTurn]:
    """The calls of `answer` become one turn. Their results follow it, and then the other replies."""
    first_call = next((at for at, turn in enumerate(answer) if turn.calls), None)
    results = [turn for turn in replies if turn.role == "tool"]
    if first_call is None or not results:
        return answer + replies
    turn = joined(answer[first_call:])
    matches = _match(turn.calls, results)

    calls = []
    ordered = []
    for call_position, result_position in sorted(matches.items()):
        call = turn.calls[call_position]
        result = results[result_position]
        call_id = call.id or result.tool_call_id or short_id(f"{turn.index} {call_position}")
        calls.append(replace(call, id=call_id))
        ordered.append(replace(result, tool_call_id=call_id))
    calls += [call for position, call in enumerate(turn.calls) if position not in matches]  # last, to shift no result
    matched = set(matches.values())
    ordered += [result for position, result in enumerate(results) if position not in matched]
    others = [reply for reply in replies if reply.role != "tool"]
    return [*answer[:first_call], replace(turn, calls=tuple(calls)), *ordered, *others]


def _match(calls: tuple[PastToolCall, ...], results: list[ChatTurn]) -> dict[int, int]:
    """For each call that has a result, that result's position. What no id matches is matched in order."""
    calls_by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for position, call in enumerate(calls):
        calls_by_id[call.id].append(position)
    matches: dict[int, int] = {}
    unmatched_results = []
    for position, result in enumerate(results):
        if result.tool_call_id and calls_by_id[result.tool_call_id]:
            matches[calls_by_id[result.tool_call_id].popleft()] = position
        else:
            unmatched_results.append(position)
    unmatched_calls = [position for position in range(len(calls)) if position not in matches]
    for call_position, position in zip(unmatched_calls, unmatched_results, strict=False):
        if not (calls[call_position].id and results[position].tool_call_id):
            matches[call_position] = position
    return matches
