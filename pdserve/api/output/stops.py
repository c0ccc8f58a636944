"""Finds stop strings and patterns in a growing text, and the ends of it that might yet become one."""

import math
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import regex

from pdserve.errors import RequestError, one_line

MAX_SIZE = 10_000  # the library takes some hundred bytes for each
UNMEASURED = re.compile(r"\(\?[a-zA-Z]*x|\[:[^\]]+:\]")  # it reads these otherwise than the parser that measures
REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)
SEARCH_SECONDS = 0.02
SECONDS_PER_TOKEN = 0.0002  # on average, since searches share a thread with all streams
LOOKBEHIND_CHARACTERS = 256


class StopMatch(NamedTuple):
    """Of several, the least counts."""

    end: int
    start: int
    rule: str


def compile_patterns(patterns: Iterable[str]) -> dict[str, regex.Pattern[str]]:
    """All those of one body."""
    compiled, size = {}, 0
    for pattern in dict.fromkeys(patterns):
        try:
            if UNMEASURED.search(pattern):
                raise re.error("verbose mode and POSIX classes are not supported")
            if (size := size + len(pattern) + _repeated(_parser.parse(pattern))) > MAX_SIZE:
                raise RequestError(f"with its repeats written out, a body's stop_regex is over {MAX_SIZE} characters")
            compiled[pattern] = _compile(pattern)
            if compiled[pattern].match("", timeout=SEARCH_SECONDS):
                raise RequestError(f"the stop_regex {pattern!r} matches the empty text")
        except (re.error, regex.error, ValueError, OverflowError, RecursionError, MemoryError, TimeoutError) as error:
            raise RequestError(f"the stop_regex {pattern!r} is invalid: {one_line(error)}") from error
    return compiled


@lru_cache(32)
def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, cache_pattern=False)


def _repeated(node: Any) -> int:
    """The elements of a parsed pattern, as often as the library writes each out."""
    if not isinstance(node, tuple | list | _parser.SubPattern):
        return 0
    if isinstance(node, tuple) and node and any(node[0] is repeat for repeat in REPEATS):
        least, _, inner = node[1]
        return int(least + 1) * _repeated(inner)
    return sum(map(_repeated, node)) + isinstance(node, tuple)


class StopMatcher:
    """Each `text` is what was not certain in the last, and what has come since."""

    def __init__(self, strings: tuple[str, ...], patterns: tuple[regex.Pattern[str], ...]) -> None:
        self._strings, self._patterns = strings, patterns
        self._past, self._credit = "", SEARCH_SECONDS
        self._searched = ""  # the last text, less what has passed
        self._openings = [0] * len(strings)  # in it. No stop string can begin before its own.

    def find(self, text: str) -> tuple[StopMatch | None, int]:
        """The first stop, and how much of the text can be no part of any later one."""
        found = [StopMatch(at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0]
        starts = self._openings if text.startswith(self._searched) else [0] * len(self._strings)
        self._openings = [_opening(text, stop, start) for stop, start in zip(self._strings, starts, strict=True)]
        self._searched = text
        certain = min(self._openings, default=len(text))
        for match in self._matches(text) if self._patterns else ():
            start, end = (at - len(self._past) for at in match.span())
            if match.partial:
                certain = min(certain, start)
            else:
                found.append(StopMatch(end, start, match.re.pattern))
        return min(found, default=None), certain

    def passed(self, text: str) -> None:
        self._searched = self._searched[len(text) :]
        self._openings = [max(0, at - len(text)) for at in self._openings]
        if self._patterns:
            self._past = (self._past + text)[-LOOKBEHIND_CHARACTERS:]

    def _matches(self, text: str) -> list[regex.Match[str]]:
        whole, matches = self._past + text, list[regex.Match[str]]()
        self._credit = min(self._credit + SECONDS_PER_TOKEN, SEARCH_SECONDS)
        for pattern in self._patterns:
            began = time.thread_time()
            try:
                match = pattern.search(whole, len(self._past), partial=True, concurrent=False, timeout=SEARCH_SECONDS)
            except (TimeoutError, MemoryError):
                self._credit = -math.inf
            self._credit -= time.thread_time() - began
            if self._credit < 0:
                raise RequestError(f"the stop_regex {pattern.pattern!r} takes too long to match")
            matches += filter(None, [match])
        return matches


def _opening(text: str, stop: str, start: int) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
