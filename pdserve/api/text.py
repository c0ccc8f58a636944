"""Turns one choice's tokens into text that can be streamed: whole characters, and no part of a stop string."""

from dataclasses import dataclass

import regex

from pdserve.api.stops import Stops
from pdserve.api.tokenizer import Tokenizer

CONTEXT_TOKENS = 4  # some tokenizers drop the space before the first word of whatever they decode
CHARACTER_TOKENS = 4  # the most that one character takes


@dataclass(frozen=True)
class TextRules:
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    patterns: tuple[regex.Pattern[str], ...] = ()
    markers: frozenset[str] = frozenset()  # special tokens that are never skipped


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules) -> None:
        self._tokenizer, self._rules, self._stops = tokenizer, rules, Stops(rules.stop, rules.patterns)
        # Starting inside a character would spoil the whole run of byte tokens, new ones included.
        tails = (prompt[-count:] for count in range(CONTEXT_TOKENS, CONTEXT_TOKENS + CHARACTER_TOKENS))
        whole = (tail for tail in tails if not tokenizer.decode(tail).startswith("\ufffd"))
        self._window = next(whole, prompt[-CONTEXT_TOKENS:])  # decoded together
        self._fresh = len(self._window)  # those from here on have given no text yet
        self._held = ""  # might be the start of a stop string
        self._length = 0
        self.offsets: list[int] = []  # of the character in which each token begins
        self.matched: str | None = None

    def push(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched` is set, the stream is over."""
        if token is not None and self._is_shown(token):
            self._window.append(token)
        self.offsets.append(self._length)
        text = self._held + self._decode(last)
        self._length += len(text) - len(self._held)
        stop, certain = self._stops.find(text)
        if stop is not None and may_stop:
            self.matched = stop.rule
            return text[: stop.end if self._rules.keep_stop else stop.start]
        text, self._held = (text, "") if last else (text[:certain], text[certain:])
        self._stops.passed(text)
        return text

    def _is_shown(self, token: int) -> bool:
        spelling = self._tokenizer.special.get(token)
        skipped = self._rules.skip_special and spelling is not None and spelling not in self._rules.markers
        return not skipped and bool(self._tokenizer.piece(token))

    def _decode(self, last: bool) -> str:
        decode, window, stop = self._tokenizer.decode, self._window, len(self._window)
        if stop == self._fresh:
            return ""
        before, after = decode(window[: self._fresh]), decode(window)
        if after.endswith("\ufffd") and not last:
            # It may be the start of a character. In a long run of such bytes, the earlier ones cannot be.
            stop -= CHARACTER_TOKENS
            if stop - self._fresh < CHARACTER_TOKENS or not after[:-1].startswith(after := decode(window[:stop])):
                return ""
        if len(after) <= len(before):
            return ""
        self._window, self._fresh = window[self._fresh :], stop - self._fresh
        return after[len(before) :]
