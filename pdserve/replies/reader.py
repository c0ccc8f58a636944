"""What every format's reader does: collect pieces, keep the whitespace at markers out of text, and follow JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from pdserve.replies.cursor import Cursor, Sink, Step
from pdserve.replies.pieces import Arguments, Call, Content, Ending, Piece, Reasoning, Wanted


class Prose:
    """Reasoning or content. Whitespace waits for the next word, since a marker may come instead."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._gap: list[str] = []
        self._begun = self._at_marker = False

    def say(self, text: str) -> None:
        if self._at_marker:
            text = text.lstrip()
        if words := text.rstrip():
            self._sink("".join(self._gap) + words)
            self._gap, self._begun, self._at_marker = [], True, False
        self._gap.append(text[len(words) :])

    def pause(self) -> None:
        """At a marker. If more text follows, it starts a new line."""
        self._gap, self._at_marker = ["\n"] if self._begun else [], True

    def finish(self) -> None:
        if not self._at_marker and (gap := "".join(self._gap)):
            self._sink(gap)


class Reader(ABC):
    """Reads one choice. The pieces, merged, do not depend on how its text is cut into pushes."""

    def __init__(self, wanted: Wanted, markers: tuple[str, ...], reasoning: bool) -> None:
        self.reasoning = reasoning  # the text so far ends inside reasoning
        self.answering = False  # the content or the calls have begun
        self._answer_start: int | None = 0  # None while all that is consumed comes before the answer
        self._ending: Ending = "model"
        self._wanted, self._markers = wanted, markers
        self._names = frozenset(tool.name for tool in wanted.tools)
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._calls = 0
        self._thought, self._content = Prose(self._sink(Reasoning)), Prose(self._sink(Content))
        self._steps = self._read()

    @property
    def num_chars_before_answer(self) -> int:
        """Those that are known so far to be reasoning, or the markers and whitespace around it."""
        return self._cursor.position if self._answer_start is None else self._answer_start

    def push(self, text: str, *, last: bool, ending: Ending = "model") -> list[Piece]:
        self._ending = ending
        self._cursor.add(text, last)
        next(self._steps, None)
        if last:
            self._content.finish()
        pieces = merged(self._pieces)
        self._pieces.clear()
        return pieces

    @abstractmethod
    def _read(self) -> Step[None]: ...

    def _sink(self, kind: Callable[[str], Piece]) -> Sink:
        return lambda text: self._pieces.append(kind(text))

    def _begin_answer(self) -> None:
        if not self.answering:
            self.answering, self._answer_start = True, self.num_chars_before_answer

    def _begin_call(self, name: str) -> Sink:
        """Returns where its arguments go."""
        index, self._calls = self._calls, self._calls + 1
        self._cursor.release()
        self._content.pause()
        self._pieces.append(Call(index, name))
        return self._sink(lambda text: Arguments(index, text))

    def _answer(self) -> Step[None]:
        """The rest is held to a format, so whatever looks like a marker belongs to it."""
        self._begin_answer()
        yield from self._cursor.until((), self._sink(Content) if self._wanted.exact else self._content.say)

    def _string(self, sink: Sink) -> Step[None]:
        """A JSON string, from its opening quote."""
        sink(self._cursor.advance(1))
        while found := (yield from self._cursor.until(('"', "\\"), sink)):
            sink(self._cursor.advance(1))
            if found == '"':
                return
            if (yield from self._cursor.peek()):
                sink(self._cursor.advance(1))

    def _value(self, sink: Sink) -> Step[None]:
        """A JSON value, unchecked. Outside its strings, a marker or a code fence ends one that is broken."""
        depth = 0
        while True:
            ends = ("```", *self._markers, *(() if depth else ",}]"))
            found = yield from self._cursor.until((*ends, *'"{}[]'), sink)
            if not found or found in ends:
                return
            if found == '"':
                yield from self._string(sink)
            else:
                sink(self._cursor.advance(1))
                depth += 1 if found in "{[" else -1
            if not depth:
                return


def merged(pieces: list[Piece]) -> list[Piece]:
    """With neighbours of one kind joined."""
    if len(pieces) < 2:
        return pieces.copy()
    result: list[Piece] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if isinstance(run[0], Call):
            result += run
        else:
            result.append(replace(run[0], text="".join(piece.text for piece in run if not isinstance(piece, Call))))
    return result
