"""Sends a request's answer, with the notes and orders that our balancer asks for."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from fastapi import Response
from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from pdserve.api.engine_client import wait_for_migration_events
from pdserve.api.failover.migration import OutgoingMigration
from pdserve.api.failover.resume_log import Begun, Closed, Crossing, Ended, token_line
from pdserve.api.output.choice import Choice
from pdserve.api.output.collector import OutputCollector
from pdserve.api.output.memory_budget import ResponseMemory
from pdserve.api.output.request_stats import RequestStats
from pdserve.api.routes.base import DONE, RouteHandler, error_body, error_events, json_parts, maybe_in_thread, refusal
from pdserve.errors import Failure, RequestError
from pdserve.ipc.request import MigrationEvent
from pdserve.sampling.params import PACKED_LOGPROB

INLINE_LOGPROBS = 1000  # more are written on a thread
MANY_LOGPROBS = 50_000  # more are written on a thread that such answers take turns on
SLICE_BYTES = 1 << 20  # the most that is handed to the connection at once
REPEATED_BYTES = 64 << 10  # of earlier events, that a stream may send again for each new token of all its choices
LEAST_REPEATED_BYTES = 1 << 10  # for each new token of one choice
READING_SECONDS = 60.0  # that a client has beyond the request's deadline, to read the rest
BACKLOG_STEPS = 64  # a reader that is this far behind gets several tokens in an event
EXPECTED_SECONDS = 5.0  # from a copy to its move

_large_answers = ThreadPoolExecutor(1, "large answers")


class GenerateResponse(Response):
    """Sends no status before there is a result or an order, and stops the work when the client leaves."""

    def __init__(self, dialect: RouteHandler, choices: list[Choice], visit: RequestStats) -> None:
        super().__init__()
        self._visit = visit
        self._dialect, self._choices, self._service, self._caller = dialect, choices, dialect.service, dialect.headers
        self._streams = bool(dialect.common.stream) and self._caller.reads_response
        json_share = float(dialect.is_cumulative) if self._streams else 1 / len(choices)
        self._run = OutputCollector(
            self._service, choices, hands_over=self._caller.role == "prefill", json_share=json_share
        )
        self._begun = set(self._caller.past.prompts)  # those that have their note
        self._unqueued = set(self._run.live)
        self._departure: OutgoingMigration | None = None
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        answering = asyncio.ensure_future(self._answer(scope, receive))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            with self._service.answering():
                seconds = self._service.config.request_timeout + READING_SECONDS
                await asyncio.wait([answering, leaving], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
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
            with self._service.engine.holdings.open() as holding:
                response = await (
                    self._generate(holding) if crossing is None or crossing.whole else self._copy(crossing)
                )
        except RequestError as error:
            failure, response = error.failure, None
            self._visit.settled(failure)
            if not self._started:
                response = refusal(failure, self._dialect.common, self._caller)
            elif self._caller.keeps_resume_log:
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
            with engine.submit([replace(choice.engine_request, replica=prompt.request.replica)], set()) as inbox:
                prompt.request = replace(
                    prompt.request, replica=await wait_for_migration_events(inbox, 1)
                )  # the rest is to follow it
        expected[crossing.name] = self._dialect, self._choices
        asyncio.get_running_loop().call_later(EXPECTED_SECONDS, expected.pop, crossing.name, None)
        self._visit.settled()
        return Response()

    async def _generate(self, holding: ResponseMemory) -> Response | None:
        dialect, choices = self._dialect, self._choices
        async with aclosing(self._run.outputs(holding)) as progress:
            async for news in progress:
                if isinstance(news, MigrationEvent):
                    await self._follow(news)
                    continue
                self._visit.progressed(news)
                if self._streams and not self._run.arriving and self._is_due(news):
                    await self._stream(await _written(_logprobs([news]), partial(self._event, news)))
        self._visit.settled()
        if self._streams:
            events = [] if self._caller.past.closed else list(map(_framed, dialect.closing_events(choices)))
            note = Closed().line() if events and self._caller.keeps_resume_log else b""
            untold = self._catch_up() if self._run.arriving else b""
            await self._stream(b"".join([untold, note, *events, DONE]), more=False)
            return None
        return await self._whole()

    async def _whole(self) -> Response | None:
        """A large answer is written while it is sent, so it has no Content-Length."""
        logprobs = _logprobs(self._choices)
        parts = self._parts()
        data = await _written(logprobs, partial(_next_slice, parts))
        if len(data) < SLICE_BYTES and not self._started:
            return Response(data, media_type="application/json")
        if in_event := self._started:
            await self._stream(b":!whole\ndata: ")
        else:
            await self._start([(b"content-type", b"application/json")])
        while data:
            await self._stream(data)
            data = await _written(logprobs, partial(_next_slice, parts))
        await self._stream(b"\n\n" if in_event else b"", more=False)
        return None

    def _parts(self) -> Iterator[bytes]:
        """A generator, so that none of the work is done before the first part is asked for."""
        yield from json_parts(self._dialect.full_response(self._choices) if self._caller.reads_response else {})

    async def _follow(self, cue: MigrationEvent) -> None:
        if cue.kind == "moved":
            if not self._run.arriving:  # until the 200, the worker that it comes from can still go on
                await self._stream(self._catch_up() if self._streams else b"")
            return
        if not (self._caller.keeps_resume_log and self._service.hands_on(self._caller)):
            return
        engine = self._service.engine
        why = b"" if engine.drain.is_set() else b":!role %b\n\n" % engine.role.encode()
        if cue.kind == "queued":
            self._unqueued.discard(cue.request_id)
            if not self._unqueued and not self._run.arriving:
                await self._stream(why + b":!queued\n\n")
        if self._departure is not None:
            if (crossing := self._departure.crossing_at(cue)) is not None:
                await self._stream(self._catch_up() + why + crossing.order())
        elif self._caller.reads_response and engine.ready and engine.ready.can_migrate:  # else a failure follows
            self._departure = OutgoingMigration(self._service, self._run, self._caller)

    def _is_due(self, choice: Choice) -> bool:
        interval = choice.prompt.input.sampling.stream_interval or self._service.config.stream_interval
        if self._run.queue.qsize() > BACKLOG_STEPS * len(self._choices):
            interval = max(interval, BACKLOG_STEPS)
        # Events that repeat a long past come more rarely, so that the stream's size is linear in its tokens.
        allowance = max(LEAST_REPEATED_BYTES, REPEATED_BYTES // len(self._choices))
        interval = max(interval, min(choice.num_sent_tokens, self._dialect.repeated_bytes(choice) // allowance))
        return (
            choice.finish_reason is not None
            or not choice.num_sent_tokens
            or len(choice.tokens) - choice.num_sent_tokens >= interval
        )

    def _catch_up(self) -> bytes:
        behind = (
            c
            for c in self._choices
            if c.num_logged_tokens < len(c.tokens) or c.finish_reason is not c.logged_finish_reason
        )
        return b"".join(map(self._event if self._streams else self._notes, behind))

    def _event(self, choice: Choice) -> bytes:
        notes = self._notes(choice) if self._caller.keeps_resume_log else b""
        event = _framed(self._dialect.stream_event(choice, self._choices), notes)
        choice.mark_sent()
        return event

    def _notes(self, choice: Choice) -> bytes:
        """Logprobs are noted where a later event, or the whole answer, has to give them."""
        prompt, scored = choice.prompt, self._dialect.is_cumulative or not self._streams
        lines = [token_line(choice.index, token, scored=scored) for token in choice.tokens[choice.num_logged_tokens :]]
        if prompt.index not in self._begun:
            self._begun.add(prompt.index)
            times = self._dialect.created, prompt.arrival_time, prompt.first_token_time
            begun = Begun(
                prompt.index, prompt.rid, *times, prompt.replica, prompt.prefill_stats, self._dialect.is_cumulative
            )
            lines.insert(0, begun.line())
        if choice.finish_reason is not None:
            lines.append(Ended(choice.index, choice.finish_reason).line())
        choice.num_logged_tokens, choice.logged_finish_reason = len(choice.tokens), choice.finish_reason
        return b"".join(lines)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        own = [(name.encode(), value.encode()) for name, value in self._visit.headers().items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers + own})

    async def _stream(self, data: bytes, *, more: bool = True) -> None:
        if not self._started:
            await self._start([(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")])
        for start in range(0, max(1, len(data)), SLICE_BYTES):
            stop = start + SLICE_BYTES
            await self._send(
                {"type": "http.response.body", "body": data[start:stop], "more_body": more or stop < len(data)}
            )


def _framed(content: Any, notes: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (notes, msgspec.json.encode(content))


def _next_slice(parts: Iterator[bytes]) -> bytes:
    """At least SLICE_BYTES, unless they are the last."""
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        size += len(part)
        if size >= SLICE_BYTES:
            break
    return b"".join(taken)


def _logprobs(choices: list[Choice]) -> int:
    """How many their client has yet to be told. A token without any counts as one."""

    def untold(choice: Choice) -> int:
        scores = 0 if choice.num_sent_tokens else len(choice.prompt.prefill_stats.scores) // PACKED_LOGPROB.size
        return scores + (len(choice.tokens) - choice.num_sent_tokens) * choice.prompt.request.params.logprobs_per_token

    return sum(map(untold, choices))


async def _written(logprobs: int, write: Callable[[], bytes]) -> bytes:
    """The largest answers share one thread, and so leave the others, and half of the GIL, to everyone else."""
    if logprobs > MANY_LOGPROBS:
        return await asyncio.get_running_loop().run_in_executor(_large_answers, write)
    return await maybe_in_thread(logprobs > INLINE_LOGPROBS, write)
