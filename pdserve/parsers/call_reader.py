"""Reads one tool call: its name, and then its arguments. `tagged.py` reads what stands around and between calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import regex

from pdserve.parsers.argument_types import ArgumentTypes
from pdserve.parsers.call_format import ID, ToolCallFormat
from pdserve.parsers.cursor import Parse, TextCursor, TextSink, discard
from pdserve.parsers.deltas import StopCause
from pdserve.parsers.fixed_text import words
from pdserve.parsers.json_values import read_json_string, read_json_value
from pdserve.parsers.key_values import KeyValueReader
from pdserve.parsers.model_formats import CALL_ID
from pdserve.parsers.options import ToolSpec

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
WRITTEN_ID = regex.compile(r"([\w-]*+)[^\w-]")


class NotAToolCall(Exception):
    """What began like a tool call is none."""


def skip_words(cursor: TextCursor, spelling: str) -> Parse[bool]:
    """Passes over the words of `spelling`, however they are spaced. Returns whether all were there."""
    found_all = True
    for word in words(spelling):
        yield from cursor.take_whitespace()
        if not (yield from cursor.take_any(word)):
            found_all = False
            if (yield from cursor.ends_within(word)):
                yield from cursor.read_until((), discard)
    return found_all


class CallReader:
    """Reads the calls of one output, one at a time.

    `begin_call` takes a call's name and written id, once it is surely a call, and returns the sink for its arguments.
    `markers` end JSON that is broken. `stop_cause` tells what ended the text, once it has ended.
    """

    def __init__(
        self,
        cursor: TextCursor,
        tools: Sequence[ToolSpec],
        markers: tuple[str, ...],
        begin_call: Callable[[str, str | None], TextSink],
        stop_cause: Callable[[], StopCause],
    ) -> None:
        self._cursor = cursor
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._markers = markers
        self._begin_call = begin_call
        self._stop_cause = stop_cause
        self._argument_types: dict[str, ArgumentTypes] = {}  # of the tools that have been called

    def read(self, call_format: ToolCallFormat, *, is_marked: bool) -> Parse[None]:
        """One call, up to `after_call`. Raises NotAToolCall if it is none. `is_marked`: a marker has announced it."""
        if call_format.arguments_key:
            yield from self._read_object_call(call_format, is_marked)
        else:
            yield from self._read_named_call(call_format)

    def _read_named_call(self, call_format: ToolCallFormat) -> Parse[None]:
        """A call whose name stands before its arguments."""
        cursor = self._cursor
        name, call_id = yield from self._read_name(call_format)
        if call_format.key_values is None:
            yield from self._expect("{")
            yield from self._read_json_value(self._begin_call(name, call_id))
            return
        if name not in self._argument_types:
            self._argument_types[name] = ArgumentTypes(self._schemas[name])
        types = self._argument_types[name]
        reader = KeyValueReader(cursor, call_format, types, self._schemas, self._stop_cause)
        if not (yield from reader.arguments_follow()):
            raise NotAToolCall
        yield from reader.read(self._begin_call(name, call_id))

    def _read_name(self, call_format: ToolCallFormat) -> Parse[tuple[str, str | None]]:
        """All of a call before its arguments. Returns the tool's name, and the call's id if the format gives one."""
        cursor = self._cursor
        before_name, after_name = call_format.around_name
        is_opened, id_before = yield from self._skip_around_id(before_name)
        if words(before_name + after_name) or not call_format.start_is_common:  # ">>> name" is a Python session
            yield from cursor.take_whitespace()
        name = yield from cursor.take_any(*self._schemas)
        if not name:
            raise NotAToolCall
        if CALL_ID in call_format.markers and ID not in after_name and (yield from skip_words(self._cursor, CALL_ID)):
            yield from cursor.read_until(("{", *self._markers), discard)  # an id that the template would not write
        is_closed, id_after = yield from self._skip_around_id(after_name)
        if call_format.start_is_common and not (is_opened and is_closed):
            raise NotAToolCall
        if call_format.key_values and not is_closed:  # the rest of a longer name would pass for a key
            raise NotAToolCall
        written_id = id_before or id_after
        is_kept = call_format.history_id and re.fullmatch(call_format.id_pattern, written_id)
        return name, written_id if is_kept else None

    def _read_object_call(self, call_format: ToolCallFormat, is_marked: bool) -> Parse[None]:
        """A call that is one JSON object. Without a marker, it must have a tool's name and arguments, to be a call."""
        cursor = self._cursor
        name: str | None = None
        arguments: str | None = None
        yield from self._expect("{")
        while True:
            cursor.advance(1)  # the brace, or a comma
            key = yield from self._decode_json_string()
            if not is_marked and key not in CALL_KEYS:
                raise NotAToolCall
            yield from self._expect(":")
            cursor.advance(1)

            if key == call_format.name_key:
                name = yield from self._decode_json_string()
                if name not in self._schemas:
                    raise NotAToolCall
            elif key not in ARGUMENT_KEYS:
                yield from self._read_json_value(discard)
            else:
                opening = yield from self._expect("{", '"', "null")
                if opening == "{" and name is not None:  # the usual order, in which the arguments can be streamed
                    yield from self._read_json_value(self._begin_call(name, None))
                    break
                arguments = yield from self._buffer_arguments(opening)

            if name is not None and arguments is not None:
                self._begin_call(name, None)(arguments)
                break
            if (yield from self._expect(",", "}")) == "}":
                if name is None or not is_marked:
                    raise NotAToolCall
                self._begin_call(name, None)("{}")
                break
        yield from self._skip_rest_of_object()

    def _buffer_arguments(self, opening: str) -> Parse[str]:
        """A call's whole arguments as a JSON object's text, where they begin with `opening` and cannot be streamed."""
        if opening == "{":
            return (yield from self._collect(self._read_json_value))
        if opening == "null":
            self._cursor.advance(len(opening))
            return "{}"
        arguments = yield from self._decode_json_string()  # JSON within a string, as in OpenAI's own API
        if not arguments.lstrip().startswith("{"):
            raise NotAToolCall
        return arguments

    def _skip_rest_of_object(self) -> Parse[None]:
        """Passes over the further fields of a call, such as Mistral's id, and its closing brace."""
        with suppress(NotAToolCall):
            while True:
                punctuation = yield from self._expect(",", ":", "}")
                self._cursor.advance(1)
                if punctuation == "}":
                    return
                yield from self._read_json_value(discard)

    # Words and strings

    def _skip_around_id(self, spelling: str) -> Parse[tuple[bool, str]]:
        """As `skip_words`, for a spelling that may have an `ID`. Also returns the id that was written."""
        before, has_id, after = spelling.partition(ID)
        found_before = yield from skip_words(self._cursor, before)
        written = ""
        if has_id:
            yield from self._cursor.take_whitespace()
            found = yield from self._cursor.peek_match(WRITTEN_ID)
            if found and not found.partial:
                written = self._cursor.advance(len(found[1]))
        found_after = yield from skip_words(self._cursor, after)
        return found_before and found_after, written

    def _expect(self, *expected: str) -> Parse[str]:
        """Which of `expected` follows any whitespace. It is not consumed. Raises NotAToolCall if none does."""
        yield from self._cursor.take_whitespace()
        found = yield from self._cursor.peek_any(*expected)
        if not found:
            raise NotAToolCall
        return found

    def _read_json_value(self, sink: TextSink) -> Parse[None]:
        return read_json_value(self._cursor, self._markers, sink)

    def _collect(self, read: Callable[[TextSink], Parse[None]]) -> Parse[str]:
        """All that `read` passes to its sink."""
        parts: list[str] = []
        yield from read(parts.append)
        return "".join(parts)

    def _decode_json_string(self) -> Parse[str]:
        """The value of the JSON string that comes next. Raises NotAToolCall if there is no valid one."""
        yield from self._expect('"')
        quoted = yield from self._collect(partial(read_json_string, self._cursor))
        try:
            text: str = json.loads(quoted)
            text.encode()  # half of a surrogate pair could not be sent
        except ValueError:
            raise NotAToolCall from None
        return text
