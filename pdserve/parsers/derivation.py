"""Derives a format from the text that a template writes for `SIMPLE_CALLS`, for models that no table has.

The names, keys and values of those calls are known, so all between them is the format's fixed text. What stands before
both calls belongs to a call, and the rest to the list around them; and so again for the arguments. The results are only
candidates: `detection.py` accepts one if it reads other calls back.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pdserve.parsers.call_format import ID, KeyValues, ToolCallFormat, ValueSyntax
from pdserve.parsers.call_writer import Call
from pdserve.parsers.fixed_text import TAG, common_prefix, common_suffix, loose_pattern, words
from pdserve.parsers.template_calls import CALL_IDS, SAMPLE_PREFIX

_LONE_DIGIT = re.compile(r"(?<!\d)\d(?!\d)")
_USUAL_OBJECT = re.compile(r'\{"name": "\*", "(arguments|parameters)": ')


def derive_formats(turn: str, calls: Sequence[Call]) -> Iterator[ToolCallFormat]:
    """The formats in which `turn` might be these calls: both of `SIMPLE_CALLS`, or the first."""
    if CALL_IDS[0] in turn:
        for call_format in _derive(re.sub("|".join(CALL_IDS), ID, turn), calls):
            yield replace(call_format, id_pattern="[a-zA-Z0-9_-]{1,64}", history_id="{id}")
        return
    yield from _derive(turn, calls)
    yield from _derive(_LONE_DIGIT.sub(ID, turn), calls)  # the template may number the calls


def _derive(turn: str, calls: Sequence[Call]) -> Iterator[ToolCallFormat]:
    # With arguments in JSON
    known = [pattern for call in calls for pattern in (call.name, _json_pattern(call))]
    if gaps := _gaps(turn, known):
        head, after_name, *rest = gaps
        yield from _list_of_calls(head, after_name, rest[0] if len(calls) > 1 else None, rest[-1], None)
        return

    # With keys and values. The first call has a string, a number and a string.
    known = []
    for call in calls:
        known += [call.name, *(str(part) for argument in call.arguments.items() for part in argument)]
    if not (gaps := _gaps(turn, known)):
        return
    head, after_name, before_string, after_string, before_number, after_number, _, after_last = gaps[:8]
    quote = after_string.removesuffix(after_number)
    before_key = common_suffix(after_name, after_number)
    after_value = common_prefix(after_number.removesuffix(before_key), after_last.removeprefix(quote))
    separator = after_number.removesuffix(before_key).removeprefix(after_value)
    between = after_last.removeprefix(quote + after_value) if len(calls) > 1 else None
    tail = gaps[-1].removeprefix(quote + after_value)
    pairs = KeyValues(before_key, before_number, after_value, separator)
    for key_values in _with_string_syntax(pairs, before_string, quote):
        yield from _list_of_calls(head, after_name.removesuffix(before_key), between, tail, key_values)


def _with_string_syntax(pairs: KeyValues, before_string: str, quote: str) -> list[KeyValues]:
    """The ways in which strings might be written, given what stands between a key and a string, and its quote."""
    if quote in ("'", '"'):
        return [replace(pairs, syntax=ValueSyntax.PYTHON, quote=unescaped) for unescaped in ("", quote)]
    if quote:
        return [replace(pairs, syntax=ValueSyntax.QUOTED, quote=quote)]
    if pairs.after_key == "=" and not pairs.after_value:  # Python's keywords, whose quotes the template forgot
        return [replace(pairs, syntax=ValueSyntax.PYTHON)]
    if before_string != pairs.after_key:
        return [replace(pairs, after_string_key=before_string)]
    return [replace(pairs, python_literals=True)]


def _list_of_calls(
    head: str, after_name: str, between: str | None, tail: str, key_values: KeyValues | None
) -> Iterator[ToolCallFormat]:
    """The format with this text before the first name, between two calls, and after the last arguments, if any."""
    if not words(head):  # nothing would tell a call from an answer
        return
    if between is None:  # the template shows one call in a turn
        between = tail + head
    before_name = common_suffix(head, between)
    after_call = common_prefix(between.removesuffix(before_name), tail)
    separator = between.removesuffix(before_name).removeprefix(after_call)
    start = words(head)[0]
    after_start = head.removesuffix(before_name).removeprefix(start)
    if before_name == head:  # each call has the start marker
        before_name = head.removeprefix(start).lstrip()
        after_start = head.removeprefix(start).removesuffix(before_name)
        separator += start + after_start
    end = tail.removeprefix(after_call)
    if SAMPLE_PREFIX in head + after_name + between + tail:  # a name or a key occurs twice, as in <name>...</name>
        return
    if ID in start + after_start + after_call + separator + end:
        return

    fixed = [head, after_name, between, tail]
    if key_values:
        fixed += [key_values.before_key, key_values.after_key, key_values.after_value, key_values.quote]
    markers = (word for text in fixed for word in words(text) if TAG.fullmatch(word) or re.match("<.", word))
    call_format = ToolCallFormat(
        start,
        tuple(dict.fromkeys(markers)),
        around_name=(before_name, after_name),
        key_values=key_values,
        after_start=after_start,
        after_call=after_call,
        separator=separator,
        end=end,
        start_is_common=not TAG.fullmatch(start),
    )
    # As an object, a call may have further fields, and have them in any order.
    usual_object = _USUAL_OBJECT.fullmatch(f"{before_name}*{after_name}")
    if usual_object and after_call.startswith("}") and not key_values:
        yield replace(call_format, arguments_key=usual_object[1], around_name=("", ""), after_call=after_call[1:])
    else:
        yield call_format


def _json_pattern(call: Call) -> str:
    """A regex for a call's arguments, however they are indented."""
    return loose_pattern(json.dumps(call.arguments)).removeprefix(r"\s*+")


def _gaps(text: str, patterns: list[str]) -> list[str]:
    """The texts before, between and after these regexes, or nothing unless they occur in this order."""
    found = re.fullmatch("(.*?)".join(["", *patterns, ""]), text, re.DOTALL)
    return list(found.groups()) if found else []
