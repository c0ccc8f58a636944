"""What every format's reader does: collect pieces, keep the whitespace at markers out of text, and follow JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from pdserve.parsers.cursor import Parse, TextCursor, TextSink
from pdserve.parsers.deltas import (
    ArgumentsDelta,
    ContentDelta,
    Delta,
    OutputOptions,
    ReasoningDelta,
    StopCause,
    ToolCallStart,
)


class TextChannel:
    """Reasoning or content. Whitespace waits for the next word, since a marker may come instead."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._gap: list[str] = []
        self._begun = self._at_marker = False

    def write(self, text: str) -> None:
        if self._at_marker:
            text = text.lstrip()
        if words := text.rstrip():
            self._sink("".join(self._gap) + words)
            self._gap, self._begun, self._at_marker = [], True, False
        self._gap.append(text[len(words) :])

    def break_at_marker(self) -> None:
        """At a marker. If more text follows, it starts a new line."""
        self._gap, self._at_marker = ["\n"] if self._begun else [], True

    def finish(self) -> None:
        if not self._at_marker and (gap := "".join(self._gap)):
            self._sink(gap)


class StreamParser(ABC):
    """Reads one choice. The pieces, merged, do not depend on how its text is cut into pushes."""

    def __init__(self, wanted: OutputOptions, markers: tuple[str, ...], reasoning: bool) -> None:
        self.in_reasoning = reasoning  # the text so far ends inside reasoning
        self.answer_started = False  # the content or the calls have begun
        self._answer_start: int | None = 0  # None while all that is consumed comes before the answer
        self._ending: StopCause = "model"
        self._wanted, self._markers = wanted, markers
        self._names = frozenset(tool.name for tool in wanted.tools)
        self._cursor = TextCursor()
        self._pieces: list[Delta] = []
        self._calls = 0
        self._thought, self._content = TextChannel(self._sink(ReasoningDelta)), TextChannel(self._sink(ContentDelta))
        self._steps = self._read()

    @property
    def num_chars_before_answer(self) -> int:
        """Those that are known so far to be reasoning, or the markers and whitespace around it."""
        return self._cursor.position if self._answer_start is None else self._answer_start

    def push(self, text: str, *, last: bool, ending: StopCause = "model") -> list[Delta]:
        self._ending = ending
        self._cursor.feed(text, last)
        next(self._steps, None)
        if last:
            self._content.finish()
        pieces = merge_deltas(self._pieces)
        self._pieces.clear()
        return pieces

    @abstractmethod
    def _read(self) -> Parse[None]: ...

    def _sink(self, kind: Callable[[str], Delta]) -> TextSink:
        return lambda text: self._pieces.append(kind(text))

    def _begin_answer(self) -> None:
        if not self.answer_started:
            self.answer_started, self._answer_start = True, self.num_chars_before_answer

    def _begin_call(self, name: str) -> TextSink:
        """Returns where its arguments go."""
        index, self._calls = self._calls, self._calls + 1
        self._cursor.stop_recording()
        self._content.break_at_marker()
        self._pieces.append(ToolCallStart(index, name))
        return self._sink(lambda text: ArgumentsDelta(index, text))

    def _answer(self) -> Parse[None]:
        """The rest is held to a format, so whatever looks like a marker belongs to it."""
        self._begin_answer()
        yield from self._cursor.read_until(
            (), self._sink(ContentDelta) if self._wanted.keeps_whitespace else self._content.write
        )

    def _string(self, sink: TextSink) -> Parse[None]:
        """A JSON string, from its opening quote."""
        sink(self._cursor.advance(1))
        while found := (yield from self._cursor.read_until(('"', "\\"), sink)):
            sink(self._cursor.advance(1))
            if found == '"':
                return
            if (yield from self._cursor.peek()):
                sink(self._cursor.advance(1))

    def _value(self, sink: TextSink) -> Parse[None]:
        """A JSON value, unchecked. Outside its strings, a marker or a code fence ends one that is broken."""
        depth = 0
        while True:
            ends = ("```", *self._markers, *(() if depth else ",}]"))
            found = yield from self._cursor.read_until((*ends, *'"{}[]'), sink)
            if not found or found in ends:
                return
            if found == '"':
                yield from self._string(sink)
            else:
                sink(self._cursor.advance(1))
                depth += 1 if found in "{[" else -1
            if not depth:
                return


def merge_deltas(pieces: list[Delta]) -> list[Delta]:
    """With neighbours of one kind joined."""
    if len(pieces) < 2:
        return pieces.copy()
    result: list[Delta] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if isinstance(run[0], ToolCallStart):
            result += run
        else:
            result.append(
                replace(run[0], text="".join(piece.text for piece in run if not isinstance(piece, ToolCallStart)))
            )
    return result
