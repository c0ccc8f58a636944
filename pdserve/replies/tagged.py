"""The reader of replies that are reasoning between two tags, then content and calls: all formats but gpt-oss's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from pdserve.replies.cursor import Sink, Step, discard, stops
from pdserve.replies.dialects import CALL_ID, Calling, Opening, Thinking
from pdserve.replies.pieces import Content, Wanted
from pdserve.replies.reader import Reader

ARGUMENT_KEYS = ("arguments", "parameters")
CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)


class NoCall(Exception):
    def __init__(self, cut: bool = False) -> None:
        self.cut = cut  # it would have been one, for all we know, had the text not ended


class TaggedReader(Reader):
    def __init__(
        self, wanted: Wanted, thinking: Thinking | None, opening: Opening, variants: tuple[Calling, ...]
    ) -> None:
        markers = (thinking.begin, thinking.end) if thinking else ()
        shown = variants and variants[0].textual and not wanted.tools
        kept = variants[0].markers if variants and not shown else ()
        super().__init__(wanted, (*markers, *kept), opening is Opening.OPEN)
        self._thinking = None if opening is Opening.CLOSED else thinking
        self._variants = variants if wanted.tools else ()

    def _read(self) -> Step[None]:
        cursor, exact = self._cursor, self._wanted.exact
        if self.reasoning or not exact:
            self._content.say((yield from cursor.spaces()))
        if self._thinking and ((yield from cursor.take(self._thinking.begin)) or self.reasoning):
            self.reasoning = True
            self._content.pause()
            self._thought.pause()
            if not (yield from self._prose(self._thought.say, self._thinking.end)):
                return
            cursor.advance(len(self._thinking.end))
            self.reasoning = False
            if not exact:
                yield from cursor.spaces()
        starts = [calling.start for calling in self._variants[:1]]
        if starts and (yield from cursor.sees(*starts, *("{" if self._variants[0].bare else ""))):
            yield from self._run_of_calls()
        elif self._wanted.choice == "required" and (yield from cursor.ends_within(*self._markers)):
            return
        if self._wanted.answer is not None and not self._calls:
            yield from self._answer()
        while (yield from self._prose(self._content.say, *starts)):
            yield from self._run_of_calls()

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
                yield from cursor.spaces()
                cursor.hold()
                marked = yield from self._skip(calling.between)
                if not marked and not (calling.bare and (yield from cursor.sees("{"))):
                    break
            cursor.release()
            yield from self._skip(calling.close)
        except NoCall as failure:
            text = cursor.release()
            closed = text.rstrip().endswith(tuple(_words(calling.tail + calling.close)[-1:]))
            if failure.cut and marked and not closed:
                yield from cursor.until((), discard)
            elif self._wanted.answer is None or self._calls:
                self._content.say(stops(self._markers).sub("", text))
            else:
                (self._sink(Content) if self._wanted.exact else self._content.say)(text)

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
