"""The parser for outputs that are reasoning between two tags, then content and tool calls: all but gpt-oss's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import regex

from pdserve.parsers.argument_types import ArgumentTypes
from pdserve.parsers.call_format import ID, ToolCallFormat
from pdserve.parsers.cursor import Parse, TextSink, discard
from pdserve.parsers.deltas import ContentDelta
from pdserve.parsers.fixed_text import words
from pdserve.parsers.key_values import KeyValueReader
from pdserve.parsers.model_formats import CALL_ID, ReasoningFormat, ReasoningState
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.stream_parser import StreamParser

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
WRITTEN_ID = regex.compile(r"([\w-]*+)[^\w-]")


class NotAToolCall(Exception):
    """What began like a tool call is none."""


@dataclass
class DraftedCalls:
    """The last tool calls inside the reasoning. They count only if the output ends without an answer."""

    calls: list[tuple[str, str | None, list[str]]] = field(default_factory=list)  # name, id and parts of the arguments
    text: list[str] = field(default_factory=list)  # as they were written
    text_after: list[str] = field(default_factory=list)  # the reasoning that follows them


class TaggedParser(StreamParser):
    """Parses any format of `model_formats.py`.

    A marker counts only where it has a meaning: that of reasoning at the start, and that of a call before a call.
    Anywhere else it is text.
    """

    def __init__(
        self,
        options: OutputOptions,
        reasoning_format: ReasoningFormat | None,
        state: ReasoningState,
        call_variants: tuple[ToolCallFormat, ...],
        before_text: str = "",
    ) -> None:
        markers = call_variants[0].markers if options.tools else ()
        super().__init__(options, markers, in_reasoning=state in (ReasoningState.OPEN, ReasoningState.MIDWAY))
        self._reasoning_format = reasoning_format
        self._state = state
        self._call_variants = call_variants if options.tools else ()
        self._before_text = before_text  # of the format, if the prompt ends in its start marker
        self._drafted = DraftedCalls()
        self._schemas = {tool.name: tool.parameters for tool in options.tools}
        self._argument_types: dict[str, ArgumentTypes] = {}  # of the tools that have been called

    def _parse(self) -> Parse[None]:
        reasoning_format = self._reasoning_format
        if reasoning_format is None or self._state is ReasoningState.CLOSED:
            self._begin_answer()
        if self._state is not ReasoningState.MIDWAY:
            yield from self._read_opening()
        answer_ends: tuple[str, ...] = ()
        if reasoning_format:
            has_reasoning = self.in_reasoning
            if has_reasoning:
                yield from self._read_reasoning(reasoning_format)
            answer_ends = yield from self._read_answer_marker(reasoning_format, has_reasoning)
        self._begin_answer()
        yield from self._read_content_and_calls(answer_ends)

    # Reasoning

    def _read_opening(self) -> Parse[None]:
        """The whitespace that the output begins with, and the marker of reasoning if the model writes it there."""
        if self.in_reasoning or not self._options.keeps_whitespace:
            whitespace = yield from self._cursor.take_whitespace()
            self._content.write(whitespace)
        if self._reasoning_format and not self.answer_started:
            marker = yield from self._cursor.take_any(self._reasoning_format.begin)
            if marker:
                self.in_reasoning = True
        self._reasoning.break_at_marker()

    def _read_reasoning(self, reasoning_format: ReasoningFormat) -> Parse[None]:
        """The reasoning and its closing marker."""
        cursor = self._cursor
        self._answer_offset = None
        self._content.break_at_marker()

        # An answer under a regex or the like may itself begin with the marker. Keep a copy until that is ruled out.
        might_be_answer = self._options.keeps_whitespace and self._state is ReasoningState.OPTIONAL
        copied = [reasoning_format.begin]
        cursor.copy_to = copied.append if might_be_answer else None
        is_closed = yield from self._read_reasoning_text(reasoning_format.end)
        cursor.copy_to = None

        if is_closed:
            cursor.advance(len(reasoning_format.end))
            self.in_reasoning = False
            if not self._options.keeps_whitespace:
                yield from cursor.take_whitespace()
        elif might_be_answer and not self._drafted.calls and self._stop_cause == "model":
            self._deltas.append(ContentDelta("".join(copied)))  # only the answer's own grammar lets the text end here

        if self._drafted.calls and not (yield from cursor.peek()) and self._stop_cause == "model":
            self._emit_drafted_calls()
        else:
            self._keep_drafted_as_reasoning()

    def _read_reasoning_text(self, end: str) -> Parse[bool]:
        """Reasoning up to the marker `end`, and whether that came.

        From a tool call on, the text is held back until we know whether an answer follows.
        """
        cursor = self._cursor
        triggers = self._call_variants[0].triggers_in_reasoning if self._call_variants else ()
        sink: TextSink = self._reasoning.write
        while (found := (yield from cursor.read_until((end, *triggers), sink))) in triggers:
            if "".join(self._drafted.text_after).strip():  # the model went on thinking, so those were sketches
                self._keep_drafted_as_reasoning()
            self._drafted.text += self._drafted.text_after
            self._drafted.text_after.clear()
            cursor.copy_to = self._drafted.text.append
            yield from self._read_calls()
            cursor.copy_to = None
            sink = self._drafted.text_after.append
            if not self._drafted.calls:  # the marker was only mentioned
                self._keep_drafted_as_reasoning()
                sink = self._reasoning.write
        return bool(found)

    def _keep_drafted_as_reasoning(self) -> None:
        self._reasoning.write("".join(self._drafted.text + self._drafted.text_after))
        self._drafted = DraftedCalls()

    def _emit_drafted_calls(self) -> None:
        self._reasoning.break_at_marker()
        self._reasoning.write("".join(self._drafted.text_after))
        calls = self._drafted.calls if self._options.parallel_tool_calls else self._drafted.calls[-1:]
        for name, call_id, arguments in calls:
            write_arguments = super()._begin_call(name, call_id)
            write_arguments("".join(arguments))

    def _begin_call(self, name: str, call_id: str | None = None) -> TextSink:
        """Inside reasoning, a call is only drafted."""
        if not self.in_reasoning:
            return super()._begin_call(name, call_id)
        arguments: list[str] = []
        self._drafted.calls.append((name, call_id, arguments))
        return arguments.append

    # The answer

    def _read_answer_marker(self, reasoning_format: ReasoningFormat, has_reasoning: bool) -> Parse[tuple[str, ...]]:
        """Passes over a marker before the answer, and returns those that may close it."""
        if not reasoning_format.answer_begin:
            return reasoning_format.answer_end if has_reasoning else ()
        # An ordinary tag such as <response> might be the answer's own XML, unless it follows reasoning.
        markers = [marker for marker in reasoning_format.answer_begin if has_reasoning or marker.startswith("<|")]
        if self._options.response_format is None and markers and (yield from self._cursor.take_any(*markers)):
            self._content.break_at_marker()
            return reasoning_format.answer_end
        return ()

    def _read_content_and_calls(self, answer_ends: tuple[str, ...]) -> Parse[None]:
        """All the rest of the output."""
        cursor = self._cursor
        call_format = self._call_variants[0] if self._call_variants else None
        starts = (call_format.start,) if call_format else ()

        # Only at the very start may a call come without its marker, or take the place of a formatted answer.
        unmarked_starts = ("{",) if call_format and call_format.start_is_optional else ()
        if self._before_text:
            if not (yield from cursor.take_any(self._before_text)) and call_format:
                yield from self._read_calls(start_is_in_prompt=True)
        elif call_format and (yield from cursor.peek_any(*starts, *unmarked_starts)):
            yield from self._read_calls_or_mention(call_format)
        if self._options.response_format is not None and not self._num_calls:
            yield from self._read_formatted_answer()

        while found := (yield from cursor.read_until((*starts, *answer_ends), self._content.write)):
            if call_format and found == call_format.start:
                yield from self._read_calls_or_mention(call_format)
                continue
            # A marker closes the answer only at the end of the output, or before calls.
            marker = cursor.advance(len(found))
            whitespace = yield from cursor.take_whitespace()
            if (yield from cursor.peek()) and not (yield from cursor.peek_any(*starts)):
                self._content.write(marker + whitespace)
            else:
                self._content.break_at_marker()

    # Tool calls

    def _read_calls_or_mention(self, call_format: ToolCallFormat) -> Parse[None]:
        """What a start marker or an unmarked object begins. A textual marker that words follow is content."""
        cursor = self._cursor
        if not call_format.markers_are_text or (yield from cursor.peek_any(*call_format.triggers)):
            yield from self._read_calls()
        elif self._options.response_format is None or self._num_calls:
            self._content.write(cursor.advance(len(call_format.start)))

    def _read_calls(self, *, start_is_in_prompt: bool = False) -> Parse[None]:
        """A list of calls, from a start marker or an unmarked object.

        What turns out to be no call is content. So is a call that the output ends in before its arguments.
        """
        cursor = self._cursor
        cursor.start_recording()
        start = yield from cursor.take_any(self._call_variants[0].start)
        is_marked = bool(start) or start_is_in_prompt or self._options.tool_choice == "required"
        for call_format in self._call_variants:
            if is_opened := (yield from self._skip(call_format.after_start)):
                break
        try:
            if call_format.start_is_common and not is_opened:
                raise NotAToolCall
            while True:
                if call_format.arguments_key:
                    yield from self._read_object_call(call_format, is_marked)
                else:
                    yield from self._read_named_call(call_format)
                yield from self._skip(call_format.after_call)
                if self.in_reasoning and not call_format.end:  # free text follows, up to the next trigger
                    break
                yield from cursor.take_whitespace()
                cursor.start_recording()
                is_marked = yield from self._skip_separator(call_format)
                if not is_marked and not (call_format.start_is_optional and (yield from cursor.peek_any("{"))):
                    break
            cursor.stop_recording()
            yield from self._skip(call_format.end)
        except NotAToolCall:
            self._give_up_call()

    def _skip_separator(self, call_format: ToolCallFormat) -> Parse[bool]:
        """Passes over what stands between two calls, and returns whether another follows."""
        if words(call_format.separator):
            is_separated = yield from self._skip(call_format.separator)
            if not is_separated and (yield from self._cursor.peek()):  # text began with some of its words
                self._give_up_call()
                self._cursor.start_recording()
            if not is_separated or not call_format.end:
                return is_separated
            yield from self._cursor.take_whitespace()
        end = words(call_format.end)[:1]
        is_at_end = (yield from self._cursor.peek_any(*end)) or (yield from self._cursor.ends_within(*end))
        return not is_at_end

    def _give_up_call(self) -> None:
        """Emits the text of what was no call as content."""
        text = self._cursor.stop_recording()
        if self.in_reasoning or not text:  # in reasoning, the draft has it
            return
        if self._options.keeps_whitespace and not self._num_calls:
            self._deltas.append(ContentDelta(text))
        else:
            self._content.write(text)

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
        reader = KeyValueReader(cursor, call_format, types, self._tool_names, lambda: self._stop_cause)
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
        name = yield from cursor.take_any(*self._tool_names)
        if not name:
            raise NotAToolCall
        if CALL_ID in call_format.markers and ID not in after_name and (yield from self._skip(CALL_ID)):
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
                if name not in self._tool_names:
                    raise NotAToolCall
            elif key not in ARGUMENT_KEYS:
                yield from self._read_json_value(discard)
            else:
                opening = yield from self._expect("{", '"', "null")
                if opening == "{" and name is not None:  # the usual order, in which the arguments can be streamed
                    yield from self._read_json_value(self._begin_call(name))
                    break
                arguments = yield from self._buffer_arguments(opening)

            if name is not None and arguments is not None:
                self._begin_call(name)(arguments)
                break
            if (yield from self._expect(",", "}")) == "}":
                if name is None or not is_marked:
                    raise NotAToolCall
                self._begin_call(name)("{}")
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

    def _skip(self, spelling: str) -> Parse[bool]:
        """Passes over the words of `spelling`, however they are spaced. Returns whether all were there."""
        found_all = True
        for word in words(spelling):
            yield from self._cursor.take_whitespace()
            if not (yield from self._cursor.take_any(word)):
                found_all = False
                if (yield from self._cursor.ends_within(word)):
                    yield from self._cursor.read_until((), discard)
        return found_all

    def _skip_around_id(self, spelling: str) -> Parse[tuple[bool, str]]:
        """As `_skip`, for a spelling that may have an `ID`. Also returns the id that was written."""
        before, has_id, after = spelling.partition(ID)
        found_before = yield from self._skip(before)
        written = ""
        if has_id:
            yield from self._cursor.take_whitespace()
            found = yield from self._cursor.peek_match(WRITTEN_ID)
            if found and not found.partial:
                written = self._cursor.advance(len(found[1]))
        found_after = yield from self._skip(after)
        return found_before and found_after, written

    def _expect(self, *expected: str) -> Parse[str]:
        """Which of `expected` follows any whitespace. It is not consumed. Raises NotAToolCall if none does."""
        yield from self._cursor.take_whitespace()
        found = yield from self._cursor.peek_any(*expected)
        if not found:
            raise NotAToolCall
        return found

    def _collect(self, read: Callable[[TextSink], Parse[None]]) -> Parse[str]:
        """All that `read` passes to its sink."""
        parts: list[str] = []
        yield from read(parts.append)
        return "".join(parts)

    def _decode_json_string(self) -> Parse[str]:
        """The value of the JSON string that comes next. Raises NotAToolCall if there is no valid one."""
        yield from self._expect('"')
        quoted = yield from self._collect(self._read_json_string)
        try:
            text: str = json.loads(quoted)
            text.encode()  # half of a surrogate pair could not be sent
        except ValueError:
            raise NotAToolCall from None
        return text
