"""Turns one choice's tokens into text that can be streamed: whole characters, and no part of a stop string."""

from dataclasses import dataclass

import regex

from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.detokenizer import Detokenizer
from pdserve.api.output.stops import StopMatch, StopMatcher
from pdserve.parsers.stream_parser import StreamParser


@dataclass(frozen=True)
class TextRules:
    stop: tuple[str, ...] = ()
    patterns: tuple[regex.Pattern[str], ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    under_grammar: bool = False  # the client's, so any special token before the end is one that it spelled out
    markers: tuple[str, ...] = ()  # of reasoning and calls. The special tokens in them are never skipped.
    continues_prompt: bool = True  # otherwise the text is decoded by itself, as a message is


class TextStream:
    """Offsets count characters from the start of the text that has not been returned yet."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules, answer_finder: StreamParser | None = None
    ) -> None:
        """With an `answer_finder`, stop rules pass over the reasoning, bar those that spell a marker."""
        self._tokenizer, self._rules = tokenizer, rules
        self._detokenizer = Detokenizer(tokenizer, prompt if rules.continues_prompt else None)
        self._answer_finder = answer_finder if rules.stop or rules.patterns else None
        self._stops = self._stops_in_reasoning() if self._answer_finder else StopMatcher(rules.stop, rules.patterns)
        self._held = ""  # final, but it may be the start of a stop string
        self._hidden: list[range] = []  # of `_held`: skipped special tokens, which only the stop rules see
        self._search_from = 0  # no stop can begin before this
        self._num_released_chars = 0
        self._num_decoded_chars = 0
        self.offsets: list[int] = []  # in the whole text, of the character in which each token begins
        self.matched: str | None = None

    def push(self, token: int | None, *, last: bool, may_stop: bool = True, ends_text: bool = False) -> str:
        """The text that is now certain. Once `matched` is set, the stream is over. `ends_text` marks a stop token."""
        num_held, old_tentative = len(self._held), self._detokenizer.tentative
        self.offsets.append(self._num_decoded_chars + len(old_tentative))
        if token is not None:
            self._append(token, ends_text)
        if last:
            self._hold(self._detokenizer.flush())
        text = self._held + self._detokenizer.tentative
        if not text.startswith(old_tentative, num_held):  # those bytes turned out not to be text
            self._search_from = min(self._search_from, num_held)
        if self._answer_finder is not None:
            self._answer_finder.push(self._held[num_held:], last=last)

        stop = self._find_stop(text)
        if stop is not None and may_stop:
            return self._end_at(stop, text)
        return self._release(len(self._held) if last else min(self._search_from, len(self._held)))

    def _append(self, token: int, ends_text: bool) -> None:
        spelling = self._tokenizer.special_tokens.get(token)
        if spelling is None or self._is_shown(spelling, ends_text):
            if self._tokenizer.has_token(token):
                self._hold(self._detokenizer.push(token))
        elif self._is_named_by_stop_rule(spelling):
            self._hold(self._detokenizer.flush())
            self._hidden.append(range(len(self._held), len(self._held) + len(spelling)))
            self._held += spelling

    def _is_shown(self, special: str, ends_text: bool) -> bool:
        rules = self._rules
        if not rules.skip_special or (rules.under_grammar and not ends_text):
            return True
        return any(special in marker for marker in rules.markers)

    def _hold(self, text: str) -> None:
        self._held += text
        self._num_decoded_chars += len(text)

    def _is_named_by_stop_rule(self, spelling: str) -> bool:
        patterns = (pattern.pattern.replace("\\", "") for pattern in self._rules.patterns)
        return any(spelling in rule for rule in (*self._rules.stop, *patterns))

    def _stops_in_reasoning(self) -> StopMatcher:
        def spells_marker(rule: str) -> bool:
            return any(marker in rule for marker in self._rules.markers) or self._tokenizer.spells_special(rule)

        patterns = (pattern for pattern in self._rules.patterns if spells_marker(pattern.pattern.replace("\\", "")))
        return StopMatcher(tuple(filter(spells_marker, self._rules.stop)), tuple(patterns))

    def _find_stop(self, text: str) -> StopMatch | None:
        finder = self._answer_finder
        if finder is None:
            return self._search(text)
        reasoning_end = finder.num_chars_before_answer - self._num_released_chars
        stop = self._search(text)
        if not finder.answer_started:
            self._search_from = min(self._search_from, reasoning_end)
            return stop
        self._answer_finder = None
        self._stops, self._search_from = StopMatcher(self._rules.stop, self._rules.patterns), reasoning_end
        return min(filter(None, (stop, self._search(text))), default=None)

    def _search(self, text: str) -> StopMatch | None:
        start = self._search_from
        stop, num_clear = self._stops.find(text[start:])
        self._stops.passed(text[start : start + num_clear])
        self._search_from += num_clear
        return stop and StopMatch(start + stop.end, start + stop.start, stop.rule)

    def _end_at(self, stop: StopMatch, text: str) -> str:
        self.matched, self._held = stop.rule, text
        return self._release(stop.start) + (text[stop.start : stop.end] if self._rules.keep_stop else "")

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._search_from -= length
        self._num_released_chars += length
        if self._hidden:
            for span in reversed(self._hidden):
                text = text[: span.start] + text[span.stop :]
            left = (span for span in self._hidden if span.stop > length)
            self._hidden = [range(max(0, span.start - length), span.stop - length) for span in left]
        return text
