"""Reads arguments that are written one by one (XML, `key:value` or Python's keywords), and streams them as JSON.

Most of these formats escape nothing, so a string may contain the very marker that ends it. A marker therefore ends a
value only if the next argument, or the end of the call, follows it.
"""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache

import regex

from pdserve.parsers.argument_types import JSON_TYPES, ArgumentTypes, ValueTypes
from pdserve.parsers.argument_values import BareValue
from pdserve.parsers.call_format import ID, KeyValues, ToolCallFormat, ValueSyntax
from pdserve.parsers.cursor import Parse, TextCursor, TextSink
from pdserve.parsers.deltas import StopCause
from pdserve.parsers.fixed_text import loose_pattern, words
from pdserve.parsers.literals import ESCAPE, escape_as_json, json_characters

STRING = ValueTypes(frozenset({"string"}))
NOT_A_STRING = ValueTypes(JSON_TYPES - {"string"})
PYTHON_QUOTES = ('"""', "'''", '"', "'")
OPENING_BRACKETS = ("[", "{", "(")
CLOSING_BRACKETS = ("]", "}", ")")

_ESCAPE = regex.compile(ESCAPE)


@dataclass(frozen=True)
class _Patterns:
    """The regexes of one format."""

    key: regex.Pattern[str]  # an argument up to its value
    no_more_keys: regex.Pattern[str]  # the start of what closes the call
    after_value: regex.Pattern[str]  # what must follow a value: another `key`, or the end of the call
    after_quoted: regex.Pattern[str]  # the same, behind the format's quote
    value_ends: tuple[str, ...]  # the texts with which `after_value` may begin


class _ParenthesisCounter:
    """Passes a value's text on, and knows whether it has left a parenthesis open."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._num_open = 0

    @property
    def is_in_parentheses(self) -> bool:
        return self._num_open > 0

    def write(self, text: str) -> None:
        self._num_open += text.count("(") - text.count(")")
        self._sink(text)


class KeyValueReader:
    """Reads the arguments of one call. `stop_cause` tells what ended the text, once it has ended."""

    def __init__(
        self,
        cursor: TextCursor,
        call_format: ToolCallFormat,
        types: ArgumentTypes,
        tool_names: Container[str],
        stop_cause: Callable[[], StopCause],
    ) -> None:
        assert call_format.key_values
        self._cursor = cursor
        self._format: KeyValues = call_format.key_values
        self._patterns = _patterns(call_format)
        self._types = types
        self._tool_names = tool_names
        self._stop_cause = stop_cause
        self._keys: set[str] = set()

    def arguments_follow(self) -> Parse[bool]:
        """Whether the text goes on as a call does after its name."""
        for pattern in (self._patterns.key, self._patterns.no_more_keys):
            found = yield from self._cursor.peek_match(pattern)
            if found and not found.partial:
                return True
        # A stop string may have taken the marker that closes a call without arguments.
        return bool(found) and self._stop_cause() == "stop rule"

    def read(self, sink: TextSink) -> Parse[None]:
        """Passes on a JSON object. It stays unfinished only if a limit cuts the arguments short, or a stop a value."""
        cursor = self._cursor
        sink("{")
        while (found := (yield from cursor.peek_match(self._patterns.key))) and not found.partial:
            cursor.advance(len(found[0]))
            key = found["key"].strip()
            sink(f'{", " if self._keys else ""}"{json_characters(key)}": ')
            self._keys.add(key)
            if not (yield from self._read_value(key, found["string"] is not None, sink)):
                return
            closing = yield from cursor.peek_match(_loose(self._format.after_value))
            if closing:
                cursor.advance(len(closing[0]))
        if found and self._stop_cause() == "limit":
            return
        ending = yield from cursor.peek_match(self._patterns.no_more_keys)
        if ending and not ending.partial:
            cursor.advance(len(ending["separator"]))
        sink("}")

    def _read_value(self, key: str, is_marked_string: bool, sink: TextSink) -> Parse[bool]:
        """Passes on one value, and returns whether it is whole."""
        if self._format.syntax is not ValueSyntax.BARE:
            return (yield from self._read_literal(key, sink))
        types = self._types.of(key)
        if self._format.after_string_key:
            types = STRING if is_marked_string else NOT_A_STRING
        after_key = self._format.after_string_key if is_marked_string else self._format.after_key
        yield from self._cursor.take_any(after_key[len(after_key.rstrip()) :])  # only the format's own whitespace
        value = BareValue(sink, types, python_literals=self._format.python_literals)
        is_whole = yield from self._read_bare(value.write)
        value.finish(is_whole=is_whole)
        return is_whole

    def _read_literal(self, key: str, sink: TextSink) -> Parse[bool]:
        """A value whose spelling shows its type. The schema decides only for a bare word, such as 123 or Paris."""
        cursor = self._cursor
        own_quote = self._format.quote
        whitespace = yield from cursor.take_whitespace()
        quote = (yield from cursor.take_any(own_quote)) or (yield from cursor.take_any(*PYTHON_QUOTES))
        if quote:
            sink('"')
            read_string = self._read_unescaped_string if quote == own_quote else self._read_escaped_string
            is_whole = yield from read_string(quote, sink)
            if is_whole:
                sink('"')
            return is_whole

        nested_quote = own_quote if self._format.syntax is ValueSyntax.QUOTED else ""
        is_nested = bool((yield from cursor.peek_any(*OPENING_BRACKETS)))
        types = self._types.of(key)
        if is_nested or (yield from cursor.peek_any("None", "null")):
            types = NOT_A_STRING
        value = BareValue(sink, types, python_literals=True, quote=nested_quote)
        if is_nested:
            yield from self._read_brackets(nested_quote, value.write)
        elif whitespace and types.names == STRING.names:
            value.write(whitespace)
        is_whole = yield from self._read_unquoted(value.write)
        value.finish(is_whole=is_whole)
        return is_whole

    def _read_bare(self, sink: TextSink) -> Parse[bool]:
        """Text up to what follows a value."""
        cursor = self._cursor
        while (yield from cursor.read_until(self._patterns.value_ends, sink)):
            found = yield from cursor.peek_match(self._patterns.after_value)
            if found and self._is_next_part(found):
                return True
            sink(cursor.advance(1))
        return self._stop_cause() == "model"

    def _read_unquoted(self, sink: TextSink) -> Parse[bool]:
        """A value whose quotes a template forgot. Code such as `print(a, end=b)` has what looks like its end."""
        cursor = self._cursor
        text = _ParenthesisCounter(sink)
        while (yield from cursor.read_until(self._patterns.value_ends, text.write)):
            found = yield from cursor.peek_match(self._patterns.after_value)
            if found and self._is_next_part(found):
                if found.partial or not text.is_in_parentheses or self._is_expected_key(found["key"]):
                    return True
                if (yield from cursor.ends_after(found[0])):
                    return True
            text.write(cursor.advance(1))
        return self._stop_cause() == "model"

    def _read_unescaped_string(self, quote: str, sink: TextSink) -> Parse[bool]:
        """A string from behind its opening quote. Code such as `print('a', end='')` has what looks like its end."""
        cursor = self._cursor
        text = _ParenthesisCounter(lambda part: sink(json_characters(part)))
        while (yield from cursor.read_until((quote,), text.write)):
            found = yield from cursor.peek_match(self._patterns.after_quoted)
            cursor.advance(len(quote))
            if found and self._is_next_part(found):
                key = None if found.partial else found["key"]
                if key is None or self._is_expected_key(key):
                    return True
                if quote not in PYTHON_QUOTES or not text.is_in_parentheses:
                    return True
            text.write(quote)
        return self._stop_cause() == "model"

    def _read_escaped_string(self, quote: str, sink: TextSink) -> Parse[bool]:
        """A Python string from behind its opening quote."""
        cursor = self._cursor
        while found := (yield from cursor.read_until((quote, "\\"), lambda text: sink(json_characters(text)))):
            if found == quote:
                cursor.advance(len(quote))
                return True
            escape = yield from cursor.peek_match(_ESCAPE)
            if escape and not escape.partial:
                sink(escape_as_json(cursor.advance(len(escape[0]))))
            else:
                sink(json_characters(cursor.advance(1)))
        return self._stop_cause() == "model"

    def _read_brackets(self, own_quote: str, sink: TextSink) -> Parse[None]:
        """A list or an object, as it is written, up to its closing bracket."""
        cursor = self._cursor
        quotes = (own_quote,) if own_quote else ('"', "'")
        depth = 0
        while found := (yield from cursor.read_until((*quotes, *OPENING_BRACKETS, *CLOSING_BRACKETS), sink)):
            sink(cursor.advance(len(found)))
            if found not in quotes:
                depth += 1 if found in OPENING_BRACKETS else -1
                if not depth:
                    return
                continue
            string_ends = (found,) if own_quote else (found, "\\")
            while end := (yield from cursor.read_until(string_ends, sink)):
                sink(cursor.advance(len(end)))
                if end == found:
                    break
                if (yield from cursor.peek()):  # the escaped character
                    sink(cursor.advance(1))

    def _is_expected_key(self, key: str | None) -> bool:
        """Whether the tool's schema has this key, and the call has not had it yet."""
        return key is not None and self._types.is_listed(key) and key not in self._keys

    def _is_next_part(self, found: regex.Match[str]) -> bool:
        """Whether a match of what follows a value is real. If it has another call, that must be of a known tool."""
        return found.partial or found["name"] is None or found["name"] in self._tool_names


@cache
def _loose(text: str) -> regex.Pattern[str]:
    return regex.compile(loose_pattern(text))


@cache
def _patterns(call_format: ToolCallFormat) -> _Patterns:
    pairs = call_format.key_values
    assert pairs
    separator = loose_pattern(pairs.separator)
    key = _key_pattern(pairs)
    closing = words(call_format.after_call + call_format.end)[:1]
    no_more_keys = rf"(?P<separator>(?:{separator})?)" + (loose_pattern(closing[0]) if closing else r"\s*+\Z")

    call_end = loose_pattern(call_format.after_call)
    if call_format.end:
        before_name = loose_pattern(call_format.separator + call_format.before_name).replace(ID, r"[\w-]*+")
        after_name = re.escape(call_format.around_name[1].strip()[:1]) or r"[\s<]"
        next_call = rf"{before_name}\s*+(?P<name>[^\s\"<>()\[\]{{}}]+?){after_name}"
        call_end += f"(?:(?:{loose_pattern(call_format.separator)})?{loose_pattern(call_format.end)}|{next_call})"
    else:  # models sometimes leave out an inner closing tag
        last_word = "".join(words(call_format.after_call)[-1:])
        call_end = (
            f"(?:{call_end}|{loose_pattern(last_word)})(?P<name>(?!))?" if last_word else r"\s*+\Z(?P<name>(?!))?"
        )
    after_value = f"{loose_pattern(pairs.after_value)}(?:{separator}{key}|(?:{separator})?{call_end})"

    value_ends: list[str] = []
    for following in (pairs.separator + pairs.before_key, call_format.after_call + call_format.end):
        text = pairs.after_value + following
        first_word = "".join(words(text)[:1])
        value_ends += [text[: len(text) - len(text.lstrip())] + first_word, first_word]
    return _Patterns(
        key=regex.compile(f"(?:{separator})?{key}"),
        no_more_keys=regex.compile(no_more_keys),
        after_value=regex.compile(after_value),
        after_quoted=regex.compile(re.escape(pairs.quote) + after_value),
        value_ends=tuple(filter(None, dict.fromkeys(value_ends))),
    )


def _key_pattern(pairs: KeyValues) -> str:
    """An argument up to its value, with the groups `key` and, where the format marks the value so, `string`."""
    delimiter = re.escape(pairs.after_key.strip()[:1])
    if words(pairs.before_key):
        key = rf"{loose_pattern(pairs.before_key)}(?P<key>[^\n<{delimiter}]++)"
    else:
        quote = f"(?:{re.escape(pairs.quote)})?" if pairs.syntax is ValueSyntax.QUOTED else ""
        key = rf"""\s*+{quote}(?P<key>[^\n<>(){{}},'"{delimiter}]++){quote}"""
    marked_string = loose_pattern(pairs.after_string_key) or "(?!)"
    after_key = loose_pattern(pairs.after_key) or r"\n"
    return f"{key}(?:(?P<string>{marked_string})|{after_key})"
