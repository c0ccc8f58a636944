"""The reader of replies that are reasoning between two tags, then content and calls: all formats but gpt-oss's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from pdserve.replies.cursor import Sink, Step, discard
from pdserve.replies.dialects import CALL_ID, Calling, Opening, Thinking
from pdserve.replies.pieces import Content, Wanted
from pdserve.replies.reader import Reader

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)


class NoCall(Exception):
    def __init__(self, cut: bool = False) -> None:
        self.cut = cut  # it would have been one, for all we know, had the text not ended


@dataclass
class DraftedCalls:
    """The last calls inside the reasoning. They count only if the reply ends without an answer."""

    calls: list[tuple[str, list[str]]] = field(default_factory=list)  # each name, and the parts of its arguments
    text: list[str] = field(default_factory=list)  # as they were written
    text_after: list[str] = field(default_factory=list)  # the reasoning that follows them


class TaggedReader(Reader):
    """A marker counts only where it has a meaning: that of reasoning at the start, and that of a call before a call."""

    def __init__(
        self, wanted: Wanted, thinking: Thinking | None, opening: Opening, variants: tuple[Calling, ...]
    ) -> None:
        reasoning = opening in (Opening.OPEN, Opening.MIDWAY)
        super().__init__(wanted, variants[0].markers if wanted.tools else (), reasoning)
        self._thinking, self._opening = thinking, opening
        self._variants = variants if wanted.tools else ()
        self._drafted = DraftedCalls()

    def _read(self) -> Step[None]:
        cursor, thinking = self._cursor, self._thinking
        if thinking is None or self._opening is Opening.CLOSED:
            self._begin_answer()
        if self._opening is not Opening.MIDWAY:
            if self.reasoning or not self._wanted.exact:
                self._content.say((yield from cursor.spaces()))
            if thinking and not self.answering and (yield from cursor.take(thinking.begin)):
                self.reasoning = True
            self._thought.pause()
        reasoned = self.reasoning
        if thinking and reasoned:
            yield from self._reasoning(thinking)
        answer_ends = (yield from self._open_answer(thinking, reasoned)) if thinking else ()
        self._begin_answer()
        yield from self._content_and_calls(answer_ends)

    def _open_answer(self, thinking: Thinking, reasoned: bool) -> Step[tuple[str, ...]]:
        """Passes over a marker before the answer, and returns those that may close it."""
        if not thinking.answer_begin:
            return thinking.answer_end if reasoned else ()
        # An ordinary tag such as <response> might be the answer's own XML, unless it follows reasoning.
        markers = [marker for marker in thinking.answer_begin if reasoned or marker.startswith("<|")]
        if self._wanted.answer is None and markers and (yield from self._cursor.take(*markers)):
            self._content.pause()
            return thinking.answer_end
        return ()

    def _reasoning(self, thinking: Thinking) -> Step[None]:
        """Up to the answer. From a call on, it is held back until we know whether an answer follows."""
        cursor = self._cursor
        self._answer_start = None
        self._content.pause()
        might_be_answer = self._wanted.exact and self._opening is Opening.OPTIONAL
        written = [thinking.begin]
        cursor.copy_to = written.append if might_be_answer else None
        triggers = self._variants[0].triggers_in_reasoning if self._variants else ()
        sink: Sink = self._thought.say
        while (found := (yield from cursor.until((thinking.end, *triggers), sink))) in triggers:
            if "".join(self._drafted.text_after).strip():
                self._keep_drafted_as_reasoning()
            self._drafted.text += self._drafted.text_after
            self._drafted.text_after.clear()
            cursor.copy_to = self._drafted.text.append
            yield from self._run_of_calls()
            cursor.copy_to = None
            sink = self._drafted.text_after.append
        cursor.copy_to = None
        if not found and might_be_answer and not self._drafted.calls and self._ending == "model":
            self._sink(Content)("".join(written))  # only the answer's own grammar lets the text end here
        if found:
            cursor.advance(len(found))
            self.reasoning = False
            if not self._wanted.exact:
                yield from cursor.spaces()
        if self._drafted.calls and not (yield from cursor.peek()) and self._ending == "model":
            self._make_drafted_calls()
        else:
            self._keep_drafted_as_reasoning()

    def _keep_drafted_as_reasoning(self) -> None:
        self._thought.say("".join(self._drafted.text + self._drafted.text_after))
        self._drafted = DraftedCalls()

    def _make_drafted_calls(self) -> None:
        self._thought.pause()
        self._thought.say("".join(self._drafted.text_after))
        calls = self._drafted.calls
        for name, arguments in calls if self._wanted.parallel else calls[-1:]:
            super()._begin_call(name)("".join(arguments))

    def _begin_call(self, name: str) -> Sink:
        if not self.reasoning:
            return super()._begin_call(name)
        arguments: list[str] = []
        self._drafted.calls.append((name, arguments))
        return arguments.append

    def _content_and_calls(self, answer_ends: tuple[str, ...]) -> Step[None]:
        cursor = self._cursor
        calling = self._variants[0] if self._variants else None
        if calling and (yield from cursor.sees(calling.start, *("{" if calling.bare else ""))):
            yield from self._call_or_mention(calling)
        elif self._wanted.choice == "required" and (yield from cursor.ends_within(*self._markers)):
            return
        if self._wanted.answer is not None and not self._calls:
            yield from self._answer()
        starts = (calling.start,) if calling else ()
        while found := (yield from cursor.until((*starts, *answer_ends), self._content.say)):
            if calling and found == calling.start:
                yield from self._call_or_mention(calling)
                continue
            text = cursor.advance(len(found)) + (yield from cursor.spaces())
            if (yield from cursor.peek()):
                self._content.say(text)
            else:
                self._content.pause()

    def _call_or_mention(self, calling: Calling) -> Step[None]:
        """At a start marker, or a bare object."""
        cursor = self._cursor
        if not calling.textual or (yield from cursor.sees(*calling.triggers)):
            yield from self._run_of_calls()
        elif (yield from cursor.ends_within(*calling.triggers)) and self._ending == "limit":
            yield from cursor.until((), discard)
        elif self._wanted.answer is None or self._calls:
            self._content.say(cursor.advance(len(calling.start)))

    def _run_of_calls(self) -> Step[None]:
        """From a start marker or a bare object. What turns out to be no call is content."""
        cursor = self._cursor
        cursor.hold()
        marked = bool((yield from cursor.take(self._variants[0].start))) or self._wanted.choice == "required"
        for calling in self._variants:
            if (yield from self._skip(calling.first)):
                break
        try:
            while True:
                yield from self._object(marked) if calling.key else self._named(calling)
                yield from self._skip(calling.tail)
                if self.reasoning and not calling.close:  # free text follows, up to the next trigger
                    break
                yield from cursor.spaces()
                cursor.hold()
                marked = yield from self._skip(calling.between)
                if not marked and not (calling.bare and (yield from cursor.sees("{"))):
                    break
            cursor.release()
            yield from self._skip(calling.close)
        except NoCall as failure:
            text = cursor.release()
            if self.reasoning:
                return
            closed = text.rstrip().endswith(tuple(_words(calling.tail + calling.close)[-1:]))
            if failure.cut and marked and not closed:
                yield from cursor.until((), discard)
            else:
                (self._sink(Content) if self._wanted.exact and not self._calls else self._content.say)(text)

    def _skip(self, spelling: str) -> Step[bool]:
        """Pass over its words, however they are spaced. Returns whether all were there."""
        whole = True
        for word in _words(spelling):
            yield from self._cursor.spaces()
            if not (yield from self._cursor.take(word)):
                whole = False
                if (yield from self._cursor.ends_within(word)):
                    yield from self._cursor.until((), discard)
        return whole

    def _expect(self, *words: str) -> Step[str]:
        """Which of them follows any whitespace. It is not consumed."""
        yield from self._cursor.spaces()
        if found := (yield from self._cursor.sees(*words)):
            return found
        raise NoCall(cut=(yield from self._cursor.ends_within(*words)))

    def _named(self, calling: Calling) -> Step[None]:
        yield from self._skip(calling.around_name[0])
        yield from self._cursor.spaces()
        if (yield from self._cursor.ends_within(*self._names)):
            raise NoCall(cut=True)
        name = self._cursor.advance(len((yield from self._expect(*self._names))))
        if (yield from self._skip(CALL_ID)):  # the model's own id, which we replace
            yield from self._cursor.until(("{", *self._markers), discard)
        yield from self._skip(calling.around_name[1])
        yield from self._expect("{")
        yield from self._value(self._begin_call(name))

    def _object(self, marked: bool) -> Step[None]:
        """Without a marker, only an object with a known name and with arguments is a call."""
        cursor = self._cursor
        name = arguments = None
        yield from self._expect("{")
        while True:
            cursor.advance(1)  # the brace, or a comma
            key = yield from self._decoded()
            if not marked and key not in CALL_KEYS:
                raise NoCall
            yield from self._expect(":")
            cursor.advance(1)
            if key == "name":
                name = yield from self._decoded()
                if name not in self._names:
                    raise NoCall
            elif key not in ARGUMENT_KEYS:
                yield from self._value(discard)
            elif (first := (yield from self._expect("{", '"', "null"))) == "{" and name is not None:
                yield from self._value(self._begin_call(name))
                break
            elif first == "{":
                arguments = yield from self._whole(self._value)
            elif first == '"':  # JSON within a string, as in OpenAI's own API
                arguments = yield from self._decoded()
                if not arguments.lstrip().startswith("{"):
                    raise NoCall
            else:
                cursor.advance(len(first))
                arguments = "{}"
            if name is not None and arguments is not None:
                self._begin_call(name)(arguments)
                break
            if (yield from self._expect(",", "}")) == "}":
                if name is None or not marked:
                    raise NoCall
                self._begin_call(name)("{}")
                break
        with suppress(NoCall):  # further fields, such as Mistral's id
            while cursor.advance(len((yield from self._expect(",", ":", "}")))) != "}":
                yield from self._value(discard)

    def _whole(self, step: Callable[[Sink], Step[None]]) -> Step[str]:
        parts: list[str] = []
        yield from step(parts.append)
        return "".join(parts)

    def _decoded(self) -> Step[str]:
        yield from self._expect('"')
        quoted = yield from self._whole(self._string)
        try:
            text: str = json.loads(quoted)
            text.encode()  # half of a surrogate pair could not be sent
        except ValueError:
            raise NoCall(cut=not (yield from self._cursor.peek())) from None
        return text


@cache
def _words(spelling: str) -> list[str]:
    return re.findall(r"<[^<>]+>|```|[^\s<]+", spelling)
