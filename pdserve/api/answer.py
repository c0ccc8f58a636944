"""Sends a request's answer, with the notes and orders that our balancer asks for."""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from fastapi import Response
from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from pdserve.api.choice import Choice
from pdserve.api.departure import Departure
from pdserve.api.dialect import DONE, Dialect, aside, error_body, error_events, refusal
from pdserve.api.engine import crossed
from pdserve.api.notes import Begun, Closed, Crossing, Ended, token_line
from pdserve.api.run import Run
from pdserve.api.visit import Visit
from pdserve.errors import Failure, RequestError
from pdserve.request import Cue
from pdserve.sampling.params import SCORE

INLINE_LOGPROBS = 1000  # more are written on a thread
BACKLOG_STEPS = 64  # a reader that is this far behind gets several tokens in an event
EXPECTED_SECONDS = 5.0  # from a copy to its move


class Answer(Response):
    """Sends no status before there is a result or an order, and stops the work when the client leaves."""

    def __init__(self, dialect: Dialect, choices: list[Choice], visit: Visit) -> None:
        super().__init__()
        self._visit = visit
        self._dialect, self._choices, self._service, self._caller = dialect, choices, dialect.service, dialect.caller
        self._run = Run(self._service, choices, hands_over=self._caller.role == "prefill")
        self._streams = bool(dialect.routing.stream) and self._caller.reads
        self._begun = set(self._caller.past.prompts)  # those that have their note
        self._unqueued = set(self._run.live)
        self._departure: Departure | None = None
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        answering = asyncio.ensure_future(self._answer(scope, receive))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            with self._service.answering():
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            if self._departure is not None:
                self._departure.task.cancel()
            if answering.done() and not answering.cancelled() and (bug := answering.exception()):
                self._visit.settled(Failure(500, type(bug).__name__))
            self._visit.end()
        if answering.done():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        crossing = self._caller.past.crossing
        try:
            response = await (self._generate() if crossing is None or crossing.whole else self._copy(crossing))
        except RequestError as error:
            failure, response = error.failure, None
            self._visit.settled(failure)
            if not self._started:
                response = refusal(failure, self._dialect.routing, self._caller)
            elif self._caller.keeps_notes:
                await self._stream(b":!fail %d\ndata: %b\n\n" % (failure.status, error_body(failure)), more=False)
            else:
                await self._stream(error_events(failure), more=False)
        if response is not None:
            response.headers.update(self._visit.headers())
            await response(scope, receive, self._send)

    async def _copy(self, crossing: Crossing) -> Response:
        """One choice at a time, so that their prompt crosses once. The move finds them tokenized and replayed."""
        engine, expected = self._service.engine, self._service.expected
        for choice in self._run.choices:
            engine.require_health()
            prompt = choice.prompt
            with engine.submit([replace(choice.leg, replica=prompt.request.replica)], set()) as inbox:
                prompt.request = replace(prompt.request, replica=await crossed(inbox, 1))  # the rest is to follow it
        expected[crossing.name] = self._dialect, self._choices
        asyncio.get_running_loop().call_later(EXPECTED_SECONDS, expected.pop, crossing.name, None)
        self._visit.settled()
        return Response()

    async def _generate(self) -> Response | None:
        dialect, choices = self._dialect, self._choices
        async with aclosing(self._run.progress()) as progress:
            async for news in progress:
                if isinstance(news, Cue):
                    await self._follow(news)
                    continue
                self._visit.progressed(news)
                if self._streams and not self._run.arriving and self._is_due(news):
                    await self._stream(await aside(_is_large([news]), partial(self._event, news)))
        self._visit.settled()
        if self._streams:
            events = [] if self._caller.past.closed else list(map(_framed, dialect.closing_events(choices)))
            note = Closed().line() if events and self._caller.keeps_notes else b""
            untold = self._catch_up() if self._run.arriving else b""
            await self._stream(b"".join([untold, note, *events, DONE]), more=False)
            return None
        body = await aside(
            _is_large(choices), lambda: msgspec.json.encode(dialect.whole(choices) if self._caller.reads else {})
        )
        if not self._started:
            return Response(body, media_type="application/json")
        await self._stream(b":!whole\ndata: %b\n\n" % body, more=False)
        return None

    async def _follow(self, cue: Cue) -> None:
        if cue.kind == "moved":
            if not self._run.arriving:  # until the 200, the worker that it comes from can still go on
                await self._stream(self._catch_up() if self._streams else b"")
            return
        if not (self._caller.keeps_notes and self._service.hands_on(self._caller)):
            return
        engine = self._service.engine
        why = b"" if engine.drain.is_set() else b":!role %b\n\n" % engine.role.encode()
        if cue.kind == "queued":
            self._unqueued.discard(cue.request)
            if not self._unqueued and not self._run.arriving:
                await self._stream(why + b":!queued\n\n")
        if self._departure is not None:
            if (crossing := self._departure.crossing_at(cue)) is not None:
                await self._stream(self._catch_up() + why + crossing.order())
        elif self._caller.reads and engine.ready and engine.ready.migrates:  # else a failure follows
            self._departure = Departure(self._service, self._run, self._caller)

    def _is_due(self, choice: Choice) -> bool:
        interval = choice.prompt.wish.sampling.stream_interval or self._service.config.stream_interval
        if self._run.inbox.qsize() > BACKLOG_STEPS * len(self._choices):
            interval = max(interval, BACKLOG_STEPS)
        return choice.finish is not None or not choice.told or len(choice.tokens) - choice.told >= interval

    def _catch_up(self) -> bytes:
        behind = (c for c in self._choices if c.noted < len(c.tokens) or c.finish is not c.noted_finish)
        return b"".join(map(self._event if self._streams else self._notes, behind))

    def _event(self, choice: Choice) -> bytes:
        notes = self._notes(choice) if self._caller.keeps_notes else b""
        event = notes + _framed(self._dialect.event(choice, self._choices))
        choice.mark_told()
        return event

    def _notes(self, choice: Choice) -> bytes:
        """Logprobs are noted where a later event, or the whole answer, has to give them."""
        prompt, scored = choice.prompt, self._dialect.repeats or not self._streams
        lines = [token_line(choice.index, token, scored=scored) for token in choice.tokens[choice.noted :]]
        if prompt.index not in self._begun:
            self._begun.add(prompt.index)
            times = self._dialect.created, prompt.started, prompt.first_token
            lines.insert(0, Begun(prompt.index, prompt.rid, *times, prompt.replica, prompt.receipt).line())
        if choice.finish is not None:
            lines.append(Ended(choice.index, choice.finish).line())
        choice.noted, choice.noted_finish = len(choice.tokens), choice.finish
        return b"".join(lines)

    async def _stream(self, data: bytes, *, more: bool = True) -> None:
        if not self._started:
            self._started = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            headers += [(name.encode(), value.encode()) for name, value in self._visit.headers().items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _framed(content: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def _is_large(choices: list[Choice]) -> bool:
    def logprobs(choice: Choice) -> int:
        scores = 0 if choice.told else len(choice.prompt.receipt.scores) // SCORE.size
        return scores + (len(choice.tokens) - choice.told) * choice.prompt.request.params.score_width

    return sum(map(logprobs, choices)) > INLINE_LOGPROBS
