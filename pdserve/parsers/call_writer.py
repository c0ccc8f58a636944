"""Writes tool calls in a format, as a model would: to compare with a template's, and to show a model in its prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pdserve.parsers.call_format import ID, KeyValues, ToolCallFormat, ValueSyntax


@dataclass(frozen=True)
class Call:
    """A tool call."""

    name: str
    arguments: dict[str, Any]


EXAMPLE_CALL = Call("tool_name", {"parameter_name": "value"})


def write_calls(call_format: ToolCallFormat, calls: Sequence[Call], *, numbered: bool = True) -> str:
    """The calls of one turn. Where the format has ids, they are `numbered`, or else left as `ID`."""
    written = []
    for number, call in enumerate(calls):
        head = call_format.before_arguments(call.name)
        if numbered:
            head = head.replace(ID, str(number))
        written.append(head + _arguments(call_format.key_values, call.arguments) + call_format.after_arguments)
    start = "" if call_format.start_is_optional else call_format.start
    return start + call_format.after_start + call_format.separator.join(written) + call_format.end


def _arguments(pairs: KeyValues | None, arguments: dict[str, Any]) -> str:
    if pairs is None:
        return json.dumps(arguments, ensure_ascii=False)
    written = []
    for key in sorted(arguments) if pairs.sorts_keys else arguments:
        is_marked_string = pairs.after_string_key and isinstance(arguments[key], str)
        after_key = pairs.after_string_key if is_marked_string else pairs.after_key
        written.append(pairs.before_key + key + after_key + _value(pairs, arguments[key]) + pairs.after_value)
    return pairs.separator.join(written)


def _value(pairs: KeyValues, value: Any) -> str:
    if isinstance(value, str) and (pairs.quote or pairs.syntax is ValueSyntax.BARE):
        return pairs.quote + value + pairs.quote
    if pairs.syntax is ValueSyntax.PYTHON and (value is None or isinstance(value, bool)):
        return str(value)
    if pairs.syntax is ValueSyntax.QUOTED and isinstance(value, list):
        return "[" + ",".join(_value(pairs, item) for item in value) + "]"
    if pairs.syntax is ValueSyntax.QUOTED and isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_value(pairs, item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
