"""A place in text that is still arriving.

Readers are generators that yield when they need more text. No step decides on text that more of it could change, so
the result cannot depend on how the text was cut. Each step consumes all that it has seen but a part of a marker.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
TextSink = Callable[[str], None]
SPACE = re.compile(r"\s*")


@cache
def marker_pattern(words: tuple[str, ...], ended: bool = True) -> re.Pattern[str]:
    """Finds the first of `words` or, as group 1, the beginning of one at the end of a text that has not ended."""
    if not words:
        return re.compile("(?!)")
    whole = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    begun = "|".join({re.escape(word[:length]) for word in words for length in range(1, len(word)) if not ended})
    initials = "".join({re.escape(word[0]) for word in words})
    return re.compile(rf"(?=[{initials}])(?:({begun or '(?!)'})\Z|{whole})")


class TextCursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._held: list[str] | None = None
        self._ended = False
        self.position = 0  # characters consumed in all
        self.copy_to: TextSink | None = None  # gets all that is consumed

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def start_recording(self) -> None:
        """Remember what is consumed from here on."""
        self._held = []

    def stop_recording(self) -> str:
        held, self._held = "".join(self._held or ()), None
        return held

    def peek(self) -> Parse[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def advance(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self.position += len(text)
        if self.copy_to is not None:
            self.copy_to(text)
        if self._held is not None:
            self._held.append(text)
        return text

    def take_whitespace(self) -> Parse[str]:
        parts = []
        while (yield from self.peek()).isspace():
            found = SPACE.match(self._text, self._at)
            assert found
            parts.append(self.advance(len(found[0])))
        return "".join(parts)

    def ends_within(self, *words: str) -> Parse[bool]:
        """Whether the text ends before one of `words`, which it has begun or might begin, is whole."""
        while True:
            left = len(self._text) - self._at
            short = any(left < len(word) and word.startswith(self._text[self._at :]) for word in words)
            if self._ended or not short:
                return short
            yield

    def peek_any(self, *words: str) -> Parse[str]:
        """The longest of `words` that comes next, if any."""
        yield from self.ends_within(*words)
        return max((word for word in words if self._text.startswith(word, self._at)), key=len, default="")

    def take_any(self, *words: str) -> Parse[str]:
        return self.advance(len((yield from self.peek_any(*words))))

    def read_until(self, words: tuple[str, ...], sink: TextSink) -> Parse[str]:
        """Pass text on up to the first of `words`, which is returned but not consumed, or else to the end."""
        while True:
            found = marker_pattern(words, self._ended).search(self._text, self._at)
            if text := self.advance((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and not found.lastindex:
                return found[0]
            if self._ended:
                return ""
            yield


def discard(text: str) -> None:
    """A sink."""
