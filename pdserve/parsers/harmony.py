"""gpt-oss's format: a reply is a run of messages, each with a header that names its channel and any recipient."""

import re

from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers.cursor import Parse, discard
from pdserve.parsers.deltas import OutputOptions
from pdserve.parsers.model_formats import ReasoningState
from pdserve.parsers.output_grammar import any_call, any_text, either, optional, sequence, tag
from pdserve.parsers.stream_parser import StreamParser

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKERS
TURN = f"{START}assistant"
RECIPIENT = " to="
# A marker with anything else after it is only being mentioned.
HEADER_STARTS = (TURN, *(CHANNEL + name for name in ("analysis", "commentary", "final")))
_KIND = optional(either(f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json"))


def find_reasoning_state(prompt_end: str) -> ReasoningState:
    """A prompt usually ends before a header, but may end inside a message of the assistant's."""
    header, found, text = prompt_end.rpartition(MESSAGE)
    if not found or END in text or START in text:
        return ReasoningState.OPTIONAL
    return ReasoningState.OPEN if header.endswith(f"{CHANNEL}analysis") else ReasoningState.CLOSED


def output_grammar(wanted: OutputOptions, opening: ReasoningState) -> GrammarSpec | None:
    """It has one call at most, since the token that ends a call also ends the reply."""
    if opening is ReasoningState.CLOSED and wanted.tool_choice != "required":
        return wanted.response_format
    if not wanted.tools and wanted.response_format is None:
        return None
    endings = [any_call(wanted, _call_header)] if wanted.tools else []
    if wanted.tool_choice != "required":
        endings.append(sequence(f"{CHANNEL}final", _KIND, MESSAGE, wanted.response_format or any_text(*MARKERS)))
    if opening is ReasoningState.CLOSED:
        return sequence(END + TURN, either(*endings))
    analysis = _message("" if opening is ReasoningState.OPEN else f"{CHANNEL}analysis{MESSAGE}")
    preamble = optional(_message(f"{CHANNEL}commentary{MESSAGE}")) if wanted.allows_free_text else ""
    return sequence(analysis if opening is ReasoningState.OPEN else optional(analysis), preamble, either(*endings))


def _call_header(name: str) -> GrammarSpec:
    to, channel = f"{RECIPIENT}functions.{name}", f"{CHANNEL}commentary"
    return sequence(either(channel + to, to + channel), _KIND, MESSAGE)


def _message(header: str) -> GrammarSpec:
    return sequence(tag(header, any_text(START, CHANNEL, MESSAGE), END), TURN)


class HarmonyParser(StreamParser):
    def __init__(self, wanted: OutputOptions, opening: ReasoningState) -> None:
        super().__init__(wanted, MARKERS, opening is ReasoningState.OPEN)
        self._opening = opening

    def _read(self) -> Parse[None]:
        cursor = self._cursor
        if self._opening is not ReasoningState.OPTIONAL:
            if self._opening is ReasoningState.CLOSED and self._wanted.response_format is not None:
                yield from self._answer()
            yield from self._text()
        while (yield from cursor.peek()):
            space = yield from cursor.take_whitespace()
            if (yield from cursor.peek_any(START, CHANNEL, RECIPIENT.strip())):
                yield from self._message()
            elif (yield from cursor.ends_within(START, CHANNEL, RECIPIENT.strip())):
                return
            else:
                self._content.write(space)
                yield from self._text()

    def _message(self) -> Parse[None]:
        if not self.answer_started:
            self._answer_start = None
        parts: list[str] = []
        if self._cursor.advance(len((yield from self._cursor.read_until((MESSAGE, END), parts.append)))) != MESSAGE:
            return
        header = "".join(parts)
        self.in_reasoning = f"{CHANNEL}analysis" in header
        recipient = re.search(r"(?<!\w)to=(?:functions\.)?([^\s<]+)", header)
        if recipient and recipient[1] in self._names:
            self.in_reasoning = False
            self._begin_answer()
            yield from self._cursor.take_whitespace()
            if (yield from self._cursor.peek_any("{")):
                yield from self._value(self._begin_call(recipient[1]))
                yield from self._cursor.read_until((END, START, CHANNEL), discard)
        elif not self.in_reasoning and self._wanted.response_format is not None:
            yield from self._answer()
        (self._thought if self.in_reasoning else self._content).break_at_marker()
        yield from self._text()

    def _text(self) -> Parse[None]:
        """The rest of a message."""
        cursor = self._cursor
        prose = self._thought if self.in_reasoning else self._content
        if not self.in_reasoning:
            self._begin_answer()
        elif not self.answer_started:
            self._answer_start = None
        while found := (yield from cursor.read_until((END, *HEADER_STARTS), prose.write)):
            if found == END:
                cursor.advance(len(END))
                space = yield from cursor.take_whitespace()
                if not (
                    (yield from cursor.peek_any(START, CHANNEL)) or (yield from cursor.ends_within(START, CHANNEL))
                ):
                    prose.write(END + space)
                    continue
            prose.break_at_marker()
            self.in_reasoning = False
            return
