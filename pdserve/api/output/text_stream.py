"""Turns one choice's tokens into text that is safe to stream: whole characters, and no part of a stop string."""

import math
import time
from typing import NamedTuple

import regex

from pdserve.api.input.limits import MAX_STOP_REGEX_SECONDS
from pdserve.api.input.sampling import TextRules
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.detokenizer import Detokenizer
from pdserve.errors import RequestError
from pdserve.parsers.stream_parser import StreamParser

REGEX_SECONDS_PER_TOKEN = 0.0002  # on average, since searches share a thread with all streams
LOOKBEHIND_CHARACTERS = 256


class StopMatch(NamedTuple):
    """Where a stop string or pattern matched. The fields are so ordered that the least match is the first to end."""

    end: int
    start: int
    rule: str  # the stop string, or the pattern's source


class TextStream:
    """Detokenizes one choice incrementally, and ends it at the first stop string or `stop_regex` match.

    Decoded text waits in `_held` for as long as it could be the start of a stop. Positions count characters from the
    start of `_held`.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules, reasoning_parser: StreamParser | None = None
    ) -> None:
        """With a `reasoning_parser`, stop rules pass over the reasoning, bar those that spell a marker."""
        self._tokenizer = tokenizer
        self._rules = rules
        self._detokenizer = Detokenizer(tokenizer, prompt if rules.continues_prompt else None)
        self._reasoning_parser = reasoning_parser if rules.stop or rules.patterns else None  # until reasoning ends
        self._stops = self._stops_in_reasoning() if self._reasoning_parser else StopMatcher(rules.stop, rules.patterns)
        self._held = ""
        self._hidden: list[range] = []  # of `_held`: skipped special tokens, which only the stop rules see
        self._search_from = 0  # no stop can begin before this
        self._num_released_chars = 0
        self._num_decoded_chars = 0
        self.offsets: list[int] = []  # in the whole text, of the character in which each token begins
        self.matched: str | None = None  # the stop rule that ended the text

    def push(self, token: int | None, *, last: bool, may_stop: bool = True, is_stop_token: bool = False) -> str:
        """Adds a token, or None for one that has no text, and returns the text that can now be sent.

        Once `matched` is set, the stream is over. `may_stop` is false while the output is below its minimum length.
        """
        num_held = len(self._held)
        old_tentative = self._detokenizer.tentative
        self.offsets.append(self._num_decoded_chars + len(old_tentative))
        if token is not None:
            self._append(token, is_stop_token)
        if last:
            self._hold(self._detokenizer.flush())

        # Stops are also sought in the characters of an open run of byte tokens, so that they end the text at once.
        text = self._held + self._detokenizer.tentative
        if not text.startswith(old_tentative, num_held):  # those bytes turned out not to be text
            self._search_from = min(self._search_from, num_held)
        if self._reasoning_parser is not None:
            self._reasoning_parser.push(self._held[num_held:], last=last)

        stop = self._find_stop(text)
        if stop is not None and may_stop:
            return self._end_at(stop, text)
        return self._release(len(self._held) if last else min(self._search_from, len(self._held)))

    def _append(self, token: int, is_stop_token: bool) -> None:
        """Adds a token's text to `_held`. A skipped special token is added, hidden, only if a stop rule spells it."""
        special = self._tokenizer.special_tokens.get(token)
        if special is None or self._is_shown(special, is_stop_token):
            if self._tokenizer.has_token(token):
                self._hold(self._detokenizer.push(token))
        elif self._is_named_by_stop_rule(special):
            self._hold(self._detokenizer.flush())
            self._hidden.append(range(len(self._held), len(self._held) + len(special)))
            self._held += special

    def _is_shown(self, special: str, is_stop_token: bool) -> bool:
        rules = self._rules
        if not rules.skip_special or (rules.under_grammar and not is_stop_token):
            return True
        return any(special in marker for marker in rules.markers)

    def _hold(self, text: str) -> None:
        self._held += text
        self._num_decoded_chars += len(text)

    def _is_named_by_stop_rule(self, special: str) -> bool:
        return any(special in rule for rule in (*self._rules.stop, *map(_unescaped, self._rules.patterns)))

    def _stops_in_reasoning(self) -> "StopMatcher":
        """The stop rules that hold even within reasoning: those that spell a marker or a special token."""

        def spells_marker(rule: str) -> bool:
            return any(marker in rule for marker in self._rules.markers) or self._tokenizer.spells_special(rule)

        strings = tuple(filter(spells_marker, self._rules.stop))
        patterns = tuple(pattern for pattern in self._rules.patterns if spells_marker(_unescaped(pattern)))
        return StopMatcher(strings, patterns)

    def _find_stop(self, text: str) -> StopMatch | None:
        """The first stop in `text`, by the rules that hold in the reasoning or after it."""
        parser = self._reasoning_parser
        stop = self._search(text)
        if parser is None:
            return stop
        reasoning_end = parser.num_chars_before_answer - self._num_released_chars
        if not parser.answer_started:
            self._search_from = min(self._search_from, reasoning_end)  # what may be the answer's start stays held
            return stop
        # The reasoning has just ended, so the text after it is searched again with all the rules.
        self._reasoning_parser = None
        self._stops = StopMatcher(self._rules.stop, self._rules.patterns)
        self._search_from = reasoning_end
        return min(filter(None, (stop, self._search(text))), default=None)

    def _search(self, text: str) -> StopMatch | None:
        """Searches from `_search_from`, and moves that past the text in which no stop can begin."""
        start = self._search_from
        stop, num_clear = self._stops.find(text[start:])
        self._stops.advance(text[start : start + num_clear])
        self._search_from += num_clear
        return None if stop is None else StopMatch(start + stop.end, start + stop.start, stop.rule)

    def _end_at(self, stop: StopMatch, text: str) -> str:
        self.matched = stop.rule
        self._held = text
        kept_stop = text[stop.start : stop.end] if self._rules.keep_stop else ""
        return self._release(stop.start) + kept_stop

    def _release(self, length: int) -> str:
        """Takes the first `length` characters out of `_held`, and returns them without the hidden ones."""
        text = self._held[:length]
        self._held = self._held[length:]
        self._search_from -= length
        self._num_released_chars += length
        if self._hidden:
            for span in reversed(self._hidden):
                text = text[: span.start] + text[span.stop :]
            still_held = (span for span in self._hidden if span.stop > length)
            self._hidden = [range(max(0, span.start - length), span.stop - length) for span in still_held]
        return text


class StopMatcher:
    """Finds stop strings and patterns in a growing text, and the ends of it that might yet become one.

    Calls to `find` and `advance` alternate. Each `find` gets the text that has not been advanced over.
    """

    def __init__(self, strings: tuple[str, ...], patterns: tuple[regex.Pattern[str], ...]) -> None:
        self._strings = strings
        self._patterns = patterns
        self._lookbehind = ""  # the end of the text that was advanced over, which patterns may look back at
        self._seconds_left = MAX_STOP_REGEX_SECONDS  # for patterns. Each token adds some.
        self._last_text = ""
        self._partial_starts = [0] * len(strings)  # in `_last_text`. No stop string can begin before its own.

    def find(self, text: str) -> tuple[StopMatch | None, int]:
        """The first stop, and the length of the text's start that can be no part of any later one."""
        found = [StopMatch(at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0]

        earliest = self._partial_starts if text.startswith(self._last_text) else [0] * len(self._strings)
        self._partial_starts = [
            _partial_match_start(text, stop, start) for stop, start in zip(self._strings, earliest, strict=True)
        ]
        self._last_text = text
        num_clear = min(self._partial_starts, default=len(text))

        if self._patterns:
            for match in self._match_patterns(text):
                start = match.start() - len(self._lookbehind)
                if match.partial:
                    num_clear = min(num_clear, start)
                else:
                    found.append(StopMatch(match.end() - len(self._lookbehind), start, match.re.pattern))
        return min(found, default=None), num_clear

    def advance(self, text: str) -> None:
        """Drops this start of the last text, which `find` is not given again."""
        self._last_text = self._last_text[len(text) :]
        self._partial_starts = [max(0, start - len(text)) for start in self._partial_starts]
        if self._patterns:
            self._lookbehind = (self._lookbehind + text)[-LOOKBEHIND_CHARACTERS:]

    def _match_patterns(self, text: str) -> list[regex.Match[str]]:
        """Each pattern's first match, whole or partial. Fails the request if the patterns use up their CPU time."""
        subject = self._lookbehind + text
        self._seconds_left = min(self._seconds_left + REGEX_SECONDS_PER_TOKEN, MAX_STOP_REGEX_SECONDS)
        matches = []
        for pattern in self._patterns:
            began = time.thread_time()
            try:
                match = pattern.search(
                    subject, len(self._lookbehind), partial=True, concurrent=False, timeout=MAX_STOP_REGEX_SECONDS
                )
            except (TimeoutError, MemoryError):
                self._seconds_left = -math.inf
            self._seconds_left -= time.thread_time() - began
            if self._seconds_left < 0:
                raise RequestError(f"the stop_regex {pattern.pattern!r} takes too long to match")
            if match is not None:
                matches.append(match)
        return matches


def _partial_match_start(text: str, stop: str, earliest: int) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


def _unescaped(pattern: regex.Pattern[str]) -> str:
    return pattern.pattern.replace("\\", "")
