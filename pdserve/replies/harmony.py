"""gpt-oss's format: a reply is a run of messages, each with a header that names its channel and any recipient."""

import re

from pdserve.grammars.formats import Format
from pdserve.replies.cursor import Step, discard
from pdserve.replies.dialects import Opening
from pdserve.replies.grammar import any_call, any_text, either, optional, sequence, tag
from pdserve.replies.pieces import Wanted
from pdserve.replies.reader import Reader

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
START, CHANNEL, CONSTRAIN, MESSAGE, END = MARKERS
TURN = f"{START}assistant"
RECIPIENT = " to="
# A marker with anything else after it is only being mentioned.
HEADER_STARTS = (TURN, *(CHANNEL + name for name in ("analysis", "commentary", "final")))
_KIND = optional(either(f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json"))


def opening(prompt_end: str) -> Opening:
    """A prompt usually ends before a header, but may end inside a message of the assistant's."""
    header, found, text = prompt_end.rpartition(MESSAGE)
    if not found or END in text or START in text:
        return Opening.OPTIONAL
    return Opening.OPEN if header.endswith(f"{CHANNEL}analysis") else Opening.CLOSED


def reply(wanted: Wanted, opening: Opening) -> Format | None:
    """It has one call at most, since the token that ends a call also ends the reply."""
    if opening is Opening.CLOSED and wanted.choice != "required":
        return wanted.answer
    if not wanted.tools and wanted.answer is None:
        return None
    endings = [any_call(wanted, _call_header)] if wanted.tools else []
    if wanted.choice != "required":
        endings.append(sequence(f"{CHANNEL}final", _KIND, MESSAGE, wanted.answer or any_text(*MARKERS)))
    if opening is Opening.CLOSED:
        return sequence(END + TURN, either(*endings))
    analysis = _message("" if opening is Opening.OPEN else f"{CHANNEL}analysis{MESSAGE}")
    preamble = optional(_message(f"{CHANNEL}commentary{MESSAGE}")) if wanted.is_free else ""
    return sequence(analysis if opening is Opening.OPEN else optional(analysis), preamble, either(*endings))


def _call_header(name: str) -> Format:
    to, channel = f"{RECIPIENT}functions.{name}", f"{CHANNEL}commentary"
    return sequence(either(channel + to, to + channel), _KIND, MESSAGE)


def _message(header: str) -> Format:
    return sequence(tag(header, any_text(START, CHANNEL, MESSAGE), END), TURN)


class HarmonyReader(Reader):
    def __init__(self, wanted: Wanted, opening: Opening) -> None:
        super().__init__(wanted, MARKERS, opening is Opening.OPEN)
        self._opening = opening

    def _read(self) -> Step[None]:
        cursor = self._cursor
        if self._opening is not Opening.OPTIONAL:
            if self._opening is Opening.CLOSED and self._wanted.answer is not None:
                yield from self._answer()
            yield from self._text()
        while (yield from cursor.peek()):
            space = yield from cursor.spaces()
            if (yield from cursor.sees(START, CHANNEL, RECIPIENT.strip())):
                yield from self._message()
            elif (yield from cursor.ends_within(START, CHANNEL, RECIPIENT.strip())):
                return
            else:
                self._content.say(space)
                yield from self._text()

    def _message(self) -> Step[None]:
        if not self.answering:
            self._answer_start = None
        parts: list[str] = []
        if self._cursor.advance(len((yield from self._cursor.until((MESSAGE, END), parts.append)))) != MESSAGE:
            return
        header = "".join(parts)
        self.reasoning = f"{CHANNEL}analysis" in header
        recipient = re.search(r"(?<!\w)to=(?:functions\.)?([^\s<]+)", header)
        if recipient and recipient[1] in self._names:
            self.reasoning = False
            self._begin_answer()
            yield from self._cursor.spaces()
            if (yield from self._cursor.sees("{")):
                yield from self._value(self._begin_call(recipient[1]))
                yield from self._cursor.until((END, START, CHANNEL), discard)
        elif not self.reasoning and self._wanted.answer is not None:
            yield from self._answer()
        (self._thought if self.reasoning else self._content).pause()
        yield from self._text()

    def _text(self) -> Step[None]:
        """The rest of a message."""
        cursor = self._cursor
        prose = self._thought if self.reasoning else self._content
        if not self.reasoning:
            self._begin_answer()
        elif not self.answering:
            self._answer_start = None
        while found := (yield from cursor.until((END, *HEADER_STARTS), prose.say)):
            if found == END:
                cursor.advance(len(END))
                space = yield from cursor.spaces()
                if not ((yield from cursor.sees(START, CHANNEL)) or (yield from cursor.ends_within(START, CHANNEL))):
                    prose.say(END + space)
                    continue
            prose.pause()
            self.reasoning = False
            return
