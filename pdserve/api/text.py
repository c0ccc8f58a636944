"""Turns one choice's tokens into text that can be streamed: whole characters, and no part of a stop string."""

from dataclasses import dataclass

from pdserve.api.tokenizer import Tokenizer

CONTEXT_TOKENS = 4  # some tokenizers drop the space before the first word of whatever they decode


@dataclass(frozen=True)
class TextRules:
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], rules: TextRules) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        # Starting inside a character would spoil the whole run of byte tokens, new ones included.
        tails = [prompt[-count:] for count in range(CONTEXT_TOKENS, CONTEXT_TOKENS + 4)]
        whole = (tail for tail in tails if not tokenizer.decode(tail, skip_special=False).startswith("\ufffd"))
        self._window = next(whole, tails[0])  # decoded together; those from `_fresh` on have given no text yet
        self._fresh = len(self._window)
        self._held = ""  # might be the start of a stop string
        self._length = 0
        self.offsets: list[int] = []  # of the character in which each token begins
        self.matched: str | None = None

    def push(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. Once `matched` is set, the stream is over."""
        if token is not None:
            self._window.append(token)
        self.offsets.append(self._length)
        text = self._held + self._decode(last)
        self._length += len(text) - len(self._held)
        found = [(at + len(stop), at, stop) for stop in self._rules.stop if may_stop and (at := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return text[: end if self._rules.keep_stop else start]
        certain = len(text) if last else min((_opening(text, stop) for stop in self._rules.stop), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, last: bool) -> str:
        skip = self._rules.skip_special
        before = self._tokenizer.decode(self._window[: self._fresh], skip_special=skip)
        after = self._tokenizer.decode(self._window, skip_special=skip)
        if len(after) <= len(before) or (after.endswith("\ufffd") and not last):
            return ""
        self._window = self._window[self._fresh :]
        self._fresh = len(self._window)
        return after[len(before) :]


def _opening(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
