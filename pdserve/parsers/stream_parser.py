"""The base of the reasoning and tool-call parsers: it collects deltas, and trims whitespace at markers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from pdserve.parsers.cursor import Parse, TextCursor, TextSink
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, Delta, ReasoningDelta, StopCause, ToolCallStart
from pdserve.parsers.options import OutputOptions


class TextChannel:
    """The reasoning or the content of an output, without the whitespace around markers.

    Whitespace is held back until the next word, since a marker may come instead.
    """

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._pending_whitespace: list[str] = []
        self._has_text = False
        self._after_marker = False

    def write(self, text: str) -> None:
        """Passes text on, up to its last word."""
        if self._after_marker:
            text = text.lstrip()
        words = text.rstrip()
        if words:
            self._sink("".join(self._pending_whitespace) + words)
            self._pending_whitespace = []
            self._has_text = True
            self._after_marker = False
        self._pending_whitespace.append(text[len(words) :])

    def break_at_marker(self) -> None:
        """Drops the whitespace on both sides of a marker. If more text follows, it starts a new line."""
        self._pending_whitespace = ["\n"] if self._has_text else []
        self._after_marker = True

    def finish(self) -> None:
        """Passes on the whitespace that the output ends with, unless that follows a marker."""
        whitespace = "".join(self._pending_whitespace)
        if whitespace and not self._after_marker:
            self._sink(whitespace)


class StreamParser(ABC):
    """Splits the text of one choice into reasoning, content and tool calls, as it is generated.

    A subclass writes `_parse` as if it had the whole text; see `cursor.py`. The deltas, once merged, do not depend on
    how the text is cut into pushes. "The answer" is all that follows the reasoning: content and tool calls.
    """

    def __init__(self, options: OutputOptions, in_reasoning: bool) -> None:
        self.in_reasoning = in_reasoning  # the text so far ends inside reasoning
        self.answer_started = False
        self._answer_offset: int | None = 0  # None while all that is consumed comes before the answer
        self._stop_cause: StopCause = "model"
        self._options = options
        self._tool_names = frozenset(tool.name for tool in options.tools)
        self._cursor = TextCursor()
        self._deltas: list[Delta] = []  # of the push in progress
        self._num_calls = 0
        self._reasoning = TextChannel(self._sink_for(ReasoningDelta))
        self._content = TextChannel(self._sink_for(ContentDelta))
        self._parsing = self._parse()

    @property
    def num_chars_before_answer(self) -> int:
        """The characters that are known so far to be reasoning, or the markers and whitespace around it."""
        return self._cursor.position if self._answer_offset is None else self._answer_offset

    def push(self, text: str, *, last: bool, ending: StopCause = "model") -> list[Delta]:
        """Takes the next text, and returns the deltas that are certain by now. `ending` goes with the `last` text."""
        self._stop_cause = ending
        self._cursor.feed(text, last)
        next(self._parsing, None)
        if last:
            self._content.finish()
        deltas = merge_deltas(self._deltas)
        self._deltas.clear()
        return deltas

    @abstractmethod
    def _parse(self) -> Parse[None]:
        """Parses the whole output."""

    def _sink_for(self, make_delta: Callable[[str], Delta]) -> TextSink:
        """A sink that emits each text as a delta, whitespace and all."""
        return lambda text: self._deltas.append(make_delta(text))

    def _begin_answer(self) -> None:
        """Notes that the reasoning is over, and where. Only the first call counts."""
        if not self.answer_started:
            self.answer_started = True
            self._answer_offset = self.num_chars_before_answer

    def _begin_call(self, name: str, call_id: str | None = None) -> TextSink:
        """Emits the start of a tool call, and returns the sink for its arguments."""
        index = self._num_calls
        self._num_calls += 1
        self._cursor.stop_recording()  # it can no longer turn out to be text
        self._content.break_at_marker()
        self._deltas.append(ToolCallStart(index, name, call_id))
        return self._sink_for(lambda text: ArgumentsDelta(index, text))

    def _read_formatted_answer(self) -> Parse[None]:
        """The rest of an output that is held to a response format, so whatever looks like a marker belongs to it."""
        self._begin_answer()
        sink = self._sink_for(ContentDelta) if self._options.keeps_whitespace else self._content.write
        yield from self._cursor.read_until((), sink)


def merge_deltas(deltas: list[Delta]) -> list[Delta]:
    """A new list, in which neighbouring texts of one kind are joined."""
    if len(deltas) < 2:
        return deltas.copy()
    merged: list[Delta] = []
    for _, group in groupby(deltas, type):
        alike = list(group)
        if isinstance(alike[0], ToolCallStart):
            merged += alike
        else:
            text = "".join(delta.text for delta in alike if not isinstance(delta, ToolCallStart))
            merged.append(replace(alike[0], text=text))
    return merged
