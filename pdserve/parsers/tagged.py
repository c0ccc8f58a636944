"""The parser for outputs that are reasoning between two tags, then content and tool calls: all but gpt-oss's."""

from dataclasses import dataclass, field

from pdserve.parsers.call_format import ToolCallFormat
from pdserve.parsers.call_reader import CallReader, NotAToolCall, skip_words
from pdserve.parsers.cursor import Parse, TextSink
from pdserve.parsers.deltas import ContentDelta
from pdserve.parsers.fixed_text import words
from pdserve.parsers.model_formats import ReasoningFormat, ReasoningState
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.stream_parser import StreamParser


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
        super().__init__(options, in_reasoning=state in (ReasoningState.OPEN, ReasoningState.MIDWAY))
        self._reasoning_format = reasoning_format
        self._state = state
        self._call_variants = call_variants if options.tools else ()
        self._before_text = before_text  # of the format, if the prompt ends in its start marker
        self._drafted = DraftedCalls()
        markers = call_variants[0].markers if options.tools else ()
        self._call_reader = CallReader(self._cursor, options.tools, markers, self._begin_call, lambda: self._stop_cause)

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
            if is_opened := (yield from skip_words(self._cursor, call_format.after_start)):
                break
        try:
            if call_format.start_is_common and not is_opened:
                raise NotAToolCall
            while True:
                yield from self._call_reader.read(call_format, is_marked=is_marked)
                yield from skip_words(self._cursor, call_format.after_call)
                if self.in_reasoning and not call_format.end:  # free text follows, up to the next trigger
                    break
                yield from cursor.take_whitespace()
                cursor.start_recording()
                is_marked = yield from self._skip_separator(call_format)
                if not is_marked and not (call_format.start_is_optional and (yield from cursor.peek_any("{"))):
                    break
            cursor.stop_recording()
            yield from skip_words(self._cursor, call_format.end)
        except NotAToolCall:
            self._give_up_call()

    def _skip_separator(self, call_format: ToolCallFormat) -> Parse[bool]:
        """Passes over what stands between two calls, and returns whether another follows."""
        if words(call_format.separator):
            is_separated = yield from skip_words(self._cursor, call_format.separator)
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
