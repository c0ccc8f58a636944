"""Finds stop strings and patterns in a growing text, and the ends of it that might yet become one."""

import math
import re
import time
from functools import lru_cache
from typing import NamedTuple

import regex

from pdserve.errors import RequestError, one_line

MAX_REPEATS = 10_000  # a pattern's counts, multiplied. The library writes them out as it compiles.
SEARCH_SECONDS = 0.02
SECONDS_PER_TOKEN = 0.0002  # on average, since searches share a thread with all streams
LOOKBEHIND_CHARACTERS = 256


class Stop(NamedTuple):
    """Of several, the least counts."""

    end: int
    start: int
    rule: str


@lru_cache(256)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    counts = (int(re.sub(r"[^0-9]", "", braces)[:9] or 1) for braces in re.findall(r"(?<![pPN])\{([^,}]*)", pattern))
    if math.prod(max(1, count) for count in counts) > MAX_REPEATS:
        raise RequestError(f"the repeat counts of a stop_regex must not multiply to more than {MAX_REPEATS}")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
        if compiled.match("", timeout=SEARCH_SECONDS):
            raise RequestError(f"the stop_regex {pattern!r} matches the empty text")
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError, MemoryError, TimeoutError) as error:
        raise RequestError(f"the stop_regex {pattern!r} is invalid: {one_line(error)}") from error
    return compiled


class Stops:
    """Each `text` is what was not certain in the last, and what has come since."""

    def __init__(self, strings: tuple[str, ...], patterns: tuple[regex.Pattern[str], ...]) -> None:
        self._strings, self._patterns = strings, patterns
        self._past, self._credit = "", SEARCH_SECONDS

    def find(self, text: str) -> tuple[Stop | None, int]:
        """The first stop, and how much of the text can be no part of any later one."""
        found = [Stop(at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0]
        certain = min((_opening(text, stop) for stop in self._strings), default=len(text))
        for match in self._matches(text) if self._patterns else ():
            start, end = (at - len(self._past) for at in match.span())
            if match.partial:
                certain = min(certain, start)
            else:
                found.append(Stop(end, start, match.re.pattern))
        return min(found, default=None), certain

    def passed(self, text: str) -> None:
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


def _opening(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
