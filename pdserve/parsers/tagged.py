"""The reader of replies that are reasoning between two tags, then content and calls: all formats but gpt-oss's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from pdserve.parsers.cursor import Parse, TextSink, discard
from pdserve.parsers.deltas import ContentDelta, OutputOptions
from pdserve.parsers.model_formats import CALL_ID, ReasoningFormat, ReasoningState, ToolCallFormat
from pdserve.parsers.stream_parser import StreamParser

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)


class NotAToolCall(Exception):
    def __init__(self, cut: bool = False) -> None:
        self.cut = cut  # it would have been one, for all we know, had the text not ended


@dataclass
class DraftedCalls:
    """The last calls inside the reasoning. They count only if the reply ends without an answer."""

    calls: list[tuple[str, list[str]]] = field(default_factory=list)  # each name, and the parts of its arguments
    text: list[str] = field(default_factory=list)  # as they were written
    text_after: list[str] = field(default_factory=list)  # the reasoning that follows them


class TaggedParser(StreamParser):
    """A marker counts only where it has a meaning: that of reasoning at the start, and that of a call before a call."""

    def __init__(
        self,
        wanted: OutputOptions,
        thinking: ReasoningFormat | None,
        opening: ReasoningState,
        variants: tuple[ToolCallFormat, ...],
    ) -> None:
        reasoning = opening in (ReasoningState.OPEN, ReasoningState.MIDWAY)
        super().__init__(wanted, variants[0].markers if wanted.tools else (), reasoning)
        self._thinking, self._opening = thinking, opening
        self._variants = variants if wanted.tools else ()
        self._drafted = DraftedCalls()

    def _read(self) -> Parse[None]:
        cursor, thinking = self._cursor, self._thinking
        if thinking is None or self._opening is ReasoningState.CLOSED:
            self._begin_answer()
        if self._opening is not ReasoningState.MIDWAY:
            if self.in_reasoning or not self._wanted.keeps_whitespace:
                self._content.write((yield from cursor.take_whitespace()))
            if thinking and not self.answer_started and (yield from cursor.take_any(thinking.begin)):
                self.in_reasoning = True
            self._thought.break_at_marker()
        reasoned = self.in_reasoning
        if thinking and reasoned:
            yield from self._reasoning(thinking)
        answer_ends = (yield from self._open_answer(thinking, reasoned)) if thinking else ()
        self._begin_answer()
        yield from self._content_and_calls(answer_ends)

    def _open_answer(self, thinking: ReasoningFormat, reasoned: bool) -> Parse[tuple[str, ...]]:
        """Passes over a marker before the answer, and returns those that may close it."""
        if not thinking.answer_begin:
            return thinking.answer_end if reasoned else ()
        # An ordinary tag such as <response> might be the answer's own XML, unless it follows reasoning.
        markers = [marker for marker in thinking.answer_begin if reasoned or marker.startswith("<|")]
        if self._wanted.response_format is None and markers and (yield from self._cursor.take_any(*markers)):
            self._content.break_at_marker()
            return thinking.answer_end
        return ()

    def _reasoning(self, thinking: ReasoningFormat) -> Parse[None]:
        """Up to the answer. From a call on, it is held back until we know whether an answer follows."""
        cursor = self._cursor
        self._answer_start = None
        self._content.break_at_marker()
        might_be_answer = self._wanted.keeps_whitespace and self._opening is ReasoningState.OPTIONAL
        written = [thinking.begin]
        cursor.copy_to = written.append if might_be_answer else None
        triggers = self._variants[0].triggers_in_reasoning if self._variants else ()
        sink: TextSink = self._thought.write
        while (found := (yield from cursor.read_until((thinking.end, *triggers), sink))) in triggers:
            if "".join(self._drafted.text_after).strip():
                self._keep_drafted_as_reasoning()
            self._drafted.text += self._drafted.text_after
            self._drafted.text_after.clear()
            cursor.copy_to = self._drafted.text.append
            yield from self._run_of_calls()
            cursor.copy_to = None
            sink = self._drafted.text_after.append
        cursor.copy_to = None
        if not found and might_be_answer and not self._drafted.calls and self._ending == "model":
            self._sink(ContentDelta)("".join(written))  # only the answer's own grammar lets the text end here
        if found:
            cursor.advance(len(found))
            self.in_reasoning = False
            if not self._wanted.keeps_whitespace:
                yield from cursor.take_whitespace()
        if self._drafted.calls and not (yield from cursor.peek()) and self._ending == "model":
            self._make_drafted_calls()
        else:
            self._keep_drafted_as_reasoning()

    def _keep_drafted_as_reasoning(self) -> None:
        self._thought.write("".join(self._drafted.text + self._drafted.text_after))
        self._drafted = DraftedCalls()

    def _make_drafted_calls(self) -> None:
        self._thought.break_at_marker()
        self._thought.write("".join(self._drafted.text_after))
        calls = self._drafted.calls
        for name, arguments in calls if self._wanted.parallel_tool_calls else calls[-1:]:
            super()._begin_call(name)("".join(arguments))

    def _begin_call(self, name: str) -> TextSink:
        if not self.in_reasoning:
            return super()._begin_call(name)
        arguments: list[str] = []
        self._drafted.calls.append((name, arguments))
        return arguments.append

    def _content_and_calls(self, answer_ends: tuple[str, ...]) -> Parse[None]:
        cursor = self._cursor
        calling = self._variants[0] if self._variants else None
        if calling and (yield from cursor.peek_any(calling.start, *("{" if calling.start_is_optional else ""))):
            yield from self._call_or_mention(calling)
        elif self._wanted.tool_choice == "required" and (yield from cursor.ends_within(*self._markers)):
            return
        if self._wanted.response_format is not None and not self._calls:
            yield from self._answer()
        starts = (calling.start,) if calling else ()
        while found := (yield from cursor.read_until((*starts, *answer_ends), self._content.write)):
            if calling and found == calling.start:
                yield from self._call_or_mention(calling)
                continue
            text = cursor.advance(len(found)) + (yield from cursor.take_whitespace())
            if (yield from cursor.peek()):
                self._content.write(text)
            else:
                self._content.break_at_marker()

    def _call_or_mention(self, calling: ToolCallFormat) -> Parse[None]:
        """At a start marker, or a bare object."""
        cursor = self._cursor
        if not calling.markers_are_text or (yield from cursor.peek_any(*calling.triggers)):
            yield from self._run_of_calls()
        elif (yield from cursor.ends_within(*calling.triggers)) and self._ending == "limit":
            yield from cursor.read_until((), discard)
        elif self._wanted.response_format is None or self._calls:
            self._content.write(cursor.advance(len(calling.start)))

    def _run_of_calls(self) -> Parse[None]:
        """From a start marker or a bare object. What turns out to be no call is content."""
        cursor = self._cursor
        cursor.start_recording()
        marked = bool((yield from cursor.take_any(self._variants[0].start))) or self._wanted.tool_choice == "required"
        for calling in self._variants:
            if (yield from self._skip(calling.after_start)):
                break
        try:
            while True:
                yield from self._object(marked) if calling.arguments_key else self._named(calling)
                yield from self._skip(calling.after_call)
                if self.in_reasoning and not calling.end:  # free text follows, up to the next trigger
                    break
                yield from cursor.take_whitespace()
                cursor.start_recording()
                marked = yield from self._skip(calling.separator)
                if not marked and not (calling.start_is_optional and (yield from cursor.peek_any("{"))):
                    break
            cursor.stop_recording()
            yield from self._skip(calling.end)
        except NotAToolCall as failure:
            text = cursor.stop_recording()
            if self.in_reasoning:
                return
            closed = text.rstrip().endswith(tuple(_words(calling.after_call + calling.end)[-1:]))
            if failure.cut and marked and not closed:
                yield from cursor.read_until((), discard)
            else:
                (
                    self._sink(ContentDelta)
                    if self._wanted.keeps_whitespace and not self._calls
                    else self._content.write
                )(text)

    def _skip(self, spelling: str) -> Parse[bool]:
        """Pass over its words, however they are spaced. Returns whether all were there."""
        whole = True
        for word in _words(spelling):
            yield from self._cursor.take_whitespace()
            if not (yield from self._cursor.take_any(word)):
                whole = False
                if (yield from self._cursor.ends_within(word)):
                    yield from self._cursor.read_until((), discard)
        return whole

    def _expect(self, *words: str) -> Parse[str]:
        """Which of them follows any whitespace. It is not consumed."""
        yield from self._cursor.take_whitespace()
        if found := (yield from self._cursor.peek_any(*words)):
            return found
        raise NotAToolCall(cut=(yield from self._cursor.ends_within(*words)))

    def _named(self, calling: ToolCallFormat) -> Parse[None]:
        yield from self._skip(calling.around_name[0])
        yield from self._cursor.take_whitespace()
        if (yield from self._cursor.ends_within(*self._names)):
            raise NotAToolCall(cut=True)
        name = self._cursor.advance(len((yield from self._expect(*self._names))))
        if (yield from self._skip(CALL_ID)):  # the model's own id, which we replace
            yield from self._cursor.read_until(("{", *self._markers), discard)
        yield from self._skip(calling.around_name[1])
        yield from self._expect("{")
        yield from self._value(self._begin_call(name))

    def _object(self, marked: bool) -> Parse[None]:
        """Without a marker, only an object with a known name and with arguments is a call."""
        cursor = self._cursor
        name = arguments = None
        yield from self._expect("{")
        while True:
            cursor.advance(1)  # the brace, or a comma
            key = yield from self._decoded()
            if not marked and key not in CALL_KEYS:
                raise NotAToolCall
            yield from self._expect(":")
            cursor.advance(1)
            if key == "name":
                name = yield from self._decoded()
                if name not in self._names:
                    raise NotAToolCall
            elif key not in ARGUMENT_KEYS:
                yield from self._value(discard)
            elif (first := (yield from self._expect("{", '"', "null"))) == "{" and name is not None:
                yield from self._value(self._begin_call(name))
                break
            elif first == "{":
                arguments = yield from self._whole(self._value)
            elif first == '"':  # JSON within a string, as in OpenAI's own API
                arguments = yield from self._decoded()
                if not arguments.lstrip().startswith("{"):
                    raise NotAToolCall
            else:
                cursor.advance(len(first))
                arguments = "{}"
            if name is not None and arguments is not None:
                self._begin_call(name)(arguments)
                break
            if (yield from self._expect(",", "}")) == "}":
                if name is None or not marked:
                    raise NotAToolCall
                self._begin_call(name)("{}")
                break
        with suppress(NotAToolCall):  # further fields, such as Mistral's id
            while cursor.advance(len((yield from self._expect(",", ":", "}")))) != "}":
                yield from self._value(discard)

    def _whole(self, step: Callable[[TextSink], Parse[None]]) -> Parse[str]:
        parts: list[str] = []
        yield from step(parts.append)
        return "".join(parts)

    def _decoded(self) -> Parse[str]:
        yield from self._expect('"')
        quoted = yield from self._whole(self._string)
        try:
            text: str = json.loads(quoted)
            text.encode()  # half of a surrogate pair could not be sent
        except ValueError:
            raise NotAToolCall(cut=not (yield from self._cursor.peek())) from None
        return text


@cache
def _words(spelling: str) -> list[str]:
    return re.findall(r"<[^<>]+>|```|[^\s<]+", spelling)
