"""A read position in text that is still arriving, for parsers that are written as generators.

A parser yields when it needs more text, and is resumed after the next `feed`. No method decides on text that more of it
could change, so the result cannot depend on how the text was cut into chunks. Each consumes all that it has seen but
the possible start of a marker, so nothing else is held back from the stream.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]  # yields to wait for more text, and returns a T. Call one with `yield from`.
TextSink = Callable[[str], None]

MAX_LOOKAHEAD = 512  # characters that `peek_match` may hold back

_WHITESPACE = re.compile(r"\s*")
_NEVER = "(?!)"


@cache
def marker_pattern(markers: tuple[str, ...], ended: bool = True) -> re.Pattern[str]:
    """Finds the first of `markers` or, as group 1, the beginning of one at the end of a text that has not ended."""
    if not markers:
        return re.compile(_NEVER)
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    prefixes = {marker[:length] for marker in markers for length in range(1, len(marker)) if not ended}
    begun = "|".join(map(re.escape, prefixes)) or _NEVER
    initials = "".join({re.escape(marker[0]) for marker in markers})
    return re.compile(rf"(?=[{initials}])(?:({begun})\Z|{whole})")


class TextCursor:
    """The text that a parser has not consumed yet. `peek` methods leave it in place; `take` and `read` consume it."""

    def __init__(self) -> None:
        self._buffer = ""
        self._offset = 0  # of the first character in it that is not consumed
        self._ended = False
        self._recording: list[str] | None = None
        self.position = 0  # characters consumed in all
        self.copy_to: TextSink | None = None  # gets all that is consumed

    def feed(self, text: str, last: bool) -> None:
        """Appends a chunk. After the `last`, no method waits any more."""
        self._buffer = self._buffer[self._offset :] + text
        self._offset = 0
        self._ended = last

    def start_recording(self) -> None:
        """Remembers what is consumed from here on, in case it turns out to be plain text."""
        self._recording = []

    def stop_recording(self) -> str:
        """What was consumed since `start_recording`."""
        recorded = "".join(self._recording or ())
        self._recording = None
        return recorded

    def advance(self, length: int) -> str:
        """Consumes and returns so many of the characters that have arrived."""
        text = self._buffer[self._offset : self._offset + length]
        self._offset += len(text)
        self.position += len(text)
        if self.copy_to is not None:
            self.copy_to(text)
        if self._recording is not None:
            self._recording.append(text)
        return text

    def peek(self) -> Parse[str]:
        """The next character, or an empty string at the end."""
        while self._offset == len(self._buffer) and not self._ended:
            yield
        return self._buffer[self._offset : self._offset + 1]

    def ends_within(self, *markers: str) -> Parse[bool]:
        """Whether the text ends before one of `markers`, which it has begun or might begin, is whole."""
        while True:
            num_left = len(self._buffer) - self._offset
            is_partial = any(
                num_left < len(marker) and marker.startswith(self._buffer[self._offset :]) for marker in markers
            )
            if self._ended or not is_partial:
                return is_partial
            yield

    def ends_after(self, upcoming: str) -> Parse[bool]:
        """Whether nothing follows `upcoming`, which is the text that comes next."""
        while len(self._buffer) - self._offset == len(upcoming):
            if self._ended:
                return True
            yield
        return False

    def peek_any(self, *markers: str) -> Parse[str]:
        """The longest of `markers` that comes next, or an empty string."""
        yield from self.ends_within(*markers)
        present = (marker for marker in markers if self._buffer.startswith(marker, self._offset))
        return max(present, key=len, default="")

    def peek_match(self, pattern: regex.Pattern[str]) -> Parse[regex.Match[str] | None]:
        """The match of `pattern` that comes next. It is `partial` if the text ends where it might still have matched.

        More text must not change a whole match, so a pattern cannot end in a repetition.
        """
        while True:
            end = self._offset + MAX_LOOKAHEAD
            found = pattern.match(self._buffer, self._offset, end, partial=True)
            if found is None or not found.partial:
                return found
            if len(self._buffer) >= end:
                return None
            if self._ended:
                return found
            yield

    def take_any(self, *markers: str) -> Parse[str]:
        """Consumes and returns what `peek_any` finds."""
        marker = yield from self.peek_any(*markers)
        return self.advance(len(marker))

    def take_whitespace(self) -> Parse[str]:
        """Consumes and returns the whitespace that comes next, once its end is known."""
        parts = []
        while (yield from self.peek()).isspace():
            found = _WHITESPACE.match(self._buffer, self._offset)
            assert found
            parts.append(self.advance(len(found[0])))
        return "".join(parts)

    def read_until(self, markers: tuple[str, ...], sink: TextSink) -> Parse[str]:
        """Passes text to `sink` up to the first of `markers`, which is returned but not consumed, or to the end."""
        while True:
            found = marker_pattern(markers, self._ended).search(self._buffer, self._offset)
            end = found.start() if found else len(self._buffer)
            if text := self.advance(end - self._offset):
                sink(text)
            if found and not found.lastindex:  # a whole marker, and not only its beginning
                return found[0]
            if self._ended:
                return ""
            yield


def discard(text: str) -> None:
    """A sink that drops its text."""
