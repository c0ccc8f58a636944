"""The grammar and the parser for Harmony, the format of gpt-oss.

An output is a run of messages, each with a header that names its channel and any recipient. The channel `analysis` is
reasoning, and a message to a function is a tool call.
"""

import re

from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers.cursor import Parse, discard
from pdserve.parsers.json_values import read_json_value
from pdserve.parsers.model_formats import ReasoningState
from pdserve.parsers.options import OutputOptions
from pdserve.parsers.output_grammar import any_call, any_text, either, optional, sequence, tag
from pdserve.parsers.prompt_end import PromptEnd
from pdserve.parsers.stream_parser import StreamParser

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
TURN = f"{START}assistant"
RECIPIENT = " to="
# A marker with anything else after it is only being mentioned.
HEADER_STARTS = (TURN, *(CHANNEL + name for name in ("analysis", "commentary", "final")))

_CONTENT_TYPE = optional(either(f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json"))
_RECIPIENT_NAME = re.compile(r"(?<!\w)to=(?:functions\.)?([^\s<]+)")


def find_reasoning_state(prompt: PromptEnd) -> ReasoningState:
    """The state in which a prompt leaves the model. It usually ends before a header, but may end inside a message."""
    header, marker, text = prompt.text.rpartition(MESSAGE)
    if marker and END not in text and START not in text:
        return ReasoningState.OPEN if header.endswith(f"{CHANNEL}analysis") else ReasoningState.CLOSED
    header_follows = prompt.is_chat or prompt.text.endswith(TURN)
    return ReasoningState.OPTIONAL if header_follows else ReasoningState.CLOSED


def output_grammar(options: OutputOptions, state: ReasoningState) -> GrammarSpec | None:
    """Any reasoning, and then a tool call or the answer. None if the request constrains nothing.

    There is one call at most, since the token that ends a call also ends the output.
    """
    must_call = options.tool_choice == "required"
    if state is ReasoningState.CLOSED and not must_call:
        return options.response_format
    if not options.tools and options.response_format is None:
        return None

    last_messages = [any_call(options, _call_header)] if options.tools else []
    if not must_call:
        answer = options.response_format or any_text(*MARKERS)
        last_messages.append(sequence(f"{CHANNEL}final", _CONTENT_TYPE, MESSAGE, answer))
    last_message = either(*last_messages)
    if state is ReasoningState.CLOSED:
        return sequence(END + TURN, last_message)

    if state is ReasoningState.OPEN:
        analysis = _text_message("")  # its header is in the prompt
    else:
        analysis = optional(_text_message(f"{CHANNEL}analysis{MESSAGE}"))
    preamble = optional(_text_message(f"{CHANNEL}commentary{MESSAGE}")) if options.allows_free_text else ""
    return sequence(analysis, preamble, last_message)


def _call_header(name: str) -> GrammarSpec:
    """The header of a call of this tool. The channel and the recipient come in either order."""
    recipient = f"{RECIPIENT}functions.{name}"
    channel = f"{CHANNEL}commentary"
    return sequence(either(channel + recipient, recipient + channel), _CONTENT_TYPE, MESSAGE)


def _text_message(header: str) -> GrammarSpec:
    """A message of free text, and the start of the next message."""
    return sequence(tag(header, any_text(START, CHANNEL, MESSAGE), END), TURN)


class HarmonyParser(StreamParser):
    """Parses gpt-oss's messages. Text outside any message is content."""

    def __init__(self, options: OutputOptions, state: ReasoningState) -> None:
        super().__init__(options, in_reasoning=state is ReasoningState.OPEN)
        self._state = state

    def _parse(self) -> Parse[None]:
        cursor = self._cursor
        if self._state is not ReasoningState.OPTIONAL:  # the prompt ends inside a message
            if self._state is ReasoningState.CLOSED and self._options.response_format is not None:
                yield from self._read_formatted_answer()
            yield from self._read_message_text()
        header_starts = (START, CHANNEL, RECIPIENT.strip())
        while (yield from cursor.peek()):
            whitespace = yield from cursor.take_whitespace()
            if (yield from cursor.peek_any(*header_starts)):
                yield from self._read_message()
            elif (yield from cursor.ends_within(*header_starts)):
                return
            else:
                self._content.write(whitespace)
                yield from self._read_message_text()

    def _read_message(self) -> Parse[None]:
        """One message, from the start of its header."""
        cursor = self._cursor
        if not self.answer_started:
            self._answer_offset = None
        header_parts: list[str] = []
        header_end = yield from cursor.read_until((MESSAGE, END), header_parts.append)
        cursor.advance(len(header_end))
        if header_end != MESSAGE:
            return

        header = "".join(header_parts)
        self.in_reasoning = f"{CHANNEL}analysis" in header
        recipient = _RECIPIENT_NAME.search(header)
        if recipient and recipient[1] in self._tool_names:
            yield from self._read_call(recipient[1])
        elif not self.in_reasoning and self._options.response_format is not None:
            yield from self._read_formatted_answer()
        channel = self._reasoning if self.in_reasoning else self._content
        channel.break_at_marker()
        yield from self._read_message_text()

    def _read_call(self, name: str) -> Parse[None]:
        """The body of a message to a tool, on any channel. One that is no JSON object is left to be read as content."""
        self.in_reasoning = False
        self._begin_answer()
        yield from self._cursor.take_whitespace()
        if (yield from self._cursor.peek_any("{")):
            yield from read_json_value(self._cursor, MARKERS, self._begin_call(name))
            yield from self._cursor.read_until((END, START, CHANNEL), discard)

    def _read_message_text(self) -> Parse[None]:
        """The rest of a message, as reasoning or as content."""
        cursor = self._cursor
        channel = self._reasoning if self.in_reasoning else self._content
        if not self.in_reasoning:
            self._begin_answer()
        elif not self.answer_started:
            self._answer_offset = None
        while found := (yield from cursor.read_until((END, *HEADER_STARTS), channel.write)):
            if found == END:
                # It ends the message only before a header or the end of the output. Elsewhere it is being mentioned.
                cursor.advance(len(END))
                whitespace = yield from cursor.take_whitespace()
                header_follows = yield from cursor.peek_any(START, CHANNEL)
                if not header_follows and not (yield from cursor.ends_within(START, CHANNEL)):
                    channel.write(END + whitespace)
                    continue
            channel.break_at_marker()
            self.in_reasoning = False
            return
