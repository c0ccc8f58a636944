"""`GenerateResponse`: runs an admitted request, and sends its response as a stream of events or as one JSON body.

For our balancer, a stream also carries the resume log and control events, which `router/protocol/stream.py` describes.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from pdserve.api.error_responses import error_body, error_response, error_stream_response
from pdserve.api.failover.migration import OutgoingMigration, receive_precopy, should_migrate
from pdserve.api.failover.resume_log import ClosingEventsSent, MigrationTicket, ResumeLogWriter, ResumeState
from pdserve.api.input.bodies import CommonFields
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.output.choice import Choice
from pdserve.api.output.collector import OutputCollector
from pdserve.api.output.request_stats import RequestStats
from pdserve.api.routes.base import RouteHandler
from pdserve.api.routes.event_writer import EventWriter
from pdserve.api.state import ServerState
from pdserve.errors import Failure, RequestError
from pdserve.ipc.request import MigrationEvent
from pdserve.sampling.params import PACKED_LOGPROB
from router.protocol import stream
from router.protocol.apis import Api

INLINE_LOGPROBS = 1000  # more are encoded on a thread
MANY_LOGPROBS = 50_000  # more are encoded on one thread that such responses take turns on
SLICE_BYTES = 1 << 20  # the most that is handed to the connection at once
REPEATED_BYTES = 64 << 10  # of earlier events, that a stream may send again for each new token of all its choices
MIN_REPEATED_BYTES = 1 << 10  # for each new token of one choice
READING_SECONDS = 60.0  # that a client has beyond the request's deadline, to read the rest
BACKLOG_STEPS = 64  # a client that is this far behind gets several tokens in an event
PRECOPY_KEPT_SECONDS = 5.0  # for the cutover to come

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
JSON_HEADERS = [(b"content-type", b"application/json")]

Result = TypeVar("Result")
PrecopiedRequests = dict[str, tuple[RouteHandler, list[Choice]]]
"""Requests that are migrating to this worker and await their cutover, tokenized and replayed, by migration id."""

_large_response_thread = ThreadPoolExecutor(1, "large responses")


class GenerateResponse(Response):
    """The ASGI response of a generation route.

    It sends no status before there is a result or a control event, so that an early failure has a status of its own.
    When the client disconnects, it cancels the request in the engine.
    """

    def __init__(
        self,
        state: ServerState,
        handler: RouteHandler,
        choices: list[Choice],
        resumed: ResumeState,
        stats: RequestStats,
        precopied: PrecopiedRequests,
    ) -> None:
        super().__init__()
        self._state = state
        self._handler = handler
        self._router_headers = handler.headers
        self._choices = choices
        self._resumed = resumed
        self._stats = stats
        self._precopied = precopied
        self._is_streamed = bool(handler.common.stream) and self._router_headers.reads_response
        self._has_sent_status = False
        self._writer = EventWriter(handler.api, handler.headers)

        # A whole response has one choice's logprobs as JSON at a time. A stream keeps them only if it repeats them.
        json_share = 1 / len(choices)
        if self._is_streamed:
            json_share = 1.0 if handler.is_cumulative else 0.0
        self._collector = OutputCollector(
            state.engine,
            choices,
            state.running_prompts,
            hands_over=self._router_headers.role_in_request == "prefill",
            json_share=json_share,
        )
        self._log = ResumeLogWriter(
            resumed,
            created=handler.created,
            is_cumulative=handler.is_cumulative,
            with_logprobs=handler.is_cumulative or not self._is_streamed,
        )
        self._not_seen_queued = set(self._collector.unfinished)  # request ids
        self._migration: OutgoingMigration | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs until the response has been sent, the client has disconnected, or its time to read is up."""
        self._send = send
        responding = asyncio.ensure_future(self._respond(scope, receive))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        timeout = self._state.config.request_timeout + READING_SECONDS
        self._state.num_open_responses += 1
        try:
            await asyncio.wait([responding, disconnect], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._state.num_open_responses -= 1
            disconnect.cancel()
            responding.cancel()
            if self._migration is not None:
                self._migration.task.cancel()
            if responding.done() and not responding.cancelled() and (bug := responding.exception()):
                self._stats.set_outcome(Failure(500, type(bug).__name__))
            self._stats.record()
        if responding.done():
            responding.result()

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        """Each branch either sends its response itself, or gives a plain one to send."""
        ticket = self._resumed.migration_ticket
        response: Response | None
        try:
            if ticket is not None and not ticket.is_cutover:
                response = await self._receive_precopy(ticket)
            else:
                response = await self._generate()
        except RequestError as error:
            response = await self._fail(error.failure)
        if response is not None:
            response.headers.update(self._stats.response_headers())
            await response(scope, receive, self._send)

    async def _generate(self) -> Response | None:
        """The loop over the engine's outputs, and then the response's end."""
        collector = self._collector
        with self._state.memory_budget.open() as memory:
            async with aclosing(collector.run(memory)) as updates:
                async for update in updates:
                    if isinstance(update, MigrationEvent):
                        await self._on_migration_event(update)
                        continue
                    self._stats.on_output(update)
                    if self._is_streamed and not collector.migrating_in and self._is_event_due(update):
                        event = await _encode(_num_unsent_logprobs(update), partial(self._event, update))
                        await self._write(event)
            self._stats.set_outcome(None)
            if not self._is_streamed:
                return await self._send_whole()
            await self._end_stream()
            return None

    async def _fail(self, failure: Failure) -> Response | None:
        """Reports a failure: with its status if none has been sent, or else as the stream's last event."""
        self._stats.set_outcome(failure)
        api = self._handler.api
        if not self._has_sent_status:
            return refusal(api, failure, self._handler.common, self._router_headers)
        if self._router_headers.keeps_resume_log:
            await self._write(stream.fail_event(failure.status, error_body(api, failure)), more=False)
        else:
            await self._write(api.error_events(error_body(api, failure), self._writer.num_events), more=False)
        return None

    # Streamed responses

    def _is_event_due(self, choice: Choice) -> bool:
        """Whether to send a choice's unsent tokens now, or to gather more of them into one event."""
        if choice.finish_reason is not None or not choice.num_sent_tokens:
            return True
        interval = choice.prompt.input.sampling.stream_interval or self._state.config.stream_interval
        if self._collector.queue.qsize() > BACKLOG_STEPS * len(self._choices):
            interval = max(interval, BACKLOG_STEPS)
        # A cumulative stream resends its text, so it sends less often as the text grows. Its size then stays linear.
        bytes_per_token = max(MIN_REPEATED_BYTES, REPEATED_BYTES // len(self._choices))
        cumulative_interval = min(choice.num_sent_tokens, self._handler.repeated_bytes(choice) // bytes_per_token)
        interval = max(interval, cumulative_interval)
        return len(choice.tokens) - choice.num_sent_tokens >= interval

    def _event(self, choice: Choice) -> bytes:
        """The events with all that is unsent of a choice, after the resume log's lines for that."""
        log_lines = self._log.new_lines(choice) if self._router_headers.keeps_resume_log else b""
        events = self._writer.events(self._handler.stream_events(choice, self._choices))
        choice.mark_sent()
        return log_lines + events

    async def _end_stream(self) -> None:
        held_back = self._unsent_output() if self._collector.migrating_in else b""
        closing_events = []
        if not self._resumed.closing_events_sent:
            closing_events = list(self._handler.closing_events(self._choices))
        log_line = ClosingEventsSent().line() if closing_events and self._router_headers.keeps_resume_log else b""
        await self._write(held_back + log_line + self._writer.last_events(closing_events), more=False)

    # Whole responses

    async def _send_whole(self) -> Response | None:
        """Returns a small response. A large one is encoded while it is sent, so it has no Content-Length."""
        num_logprobs = sum(map(_num_unsent_logprobs, self._choices))
        next_slice = partial(_next_slice, self._whole_parts())
        data = await _encode(num_logprobs, next_slice)
        if len(data) < SLICE_BYTES and not self._has_sent_status:
            return Response(data, media_type="application/json")

        in_stream = self._has_sent_status  # a control event has begun one, so the JSON goes in another
        if in_stream:
            await self._write(stream.WHOLE_EVENT_START)
        else:
            await self._send_status(JSON_HEADERS)
        while data:
            await self._write(data)
            data = await _encode(num_logprobs, next_slice)
        await self._write(stream.WHOLE_EVENT_END if in_stream else b"", more=False)
        return None

    def _whole_parts(self) -> Iterator[bytes]:
        """The response's JSON. It is a generator, so that no work is done before `_encode` has chosen a thread."""
        yield from json_parts(self._handler.full_response(self._choices) if self._router_headers.reads_response else {})

    # Migration

    async def _receive_precopy(self, ticket: MigrationTicket) -> Response:
        """Receives the first phase of a migration to this worker, and keeps the request for its cutover."""
        await receive_precopy(self._state.engine, self._collector.unfinished_choices)
        self._precopied[ticket.migration_id] = (self._handler, self._choices)
        asyncio.get_running_loop().call_later(PRECOPY_KEPT_SECONDS, self._precopied.pop, ticket.migration_id, None)
        self._stats.set_outcome(None)
        return Response()

    async def _on_migration_event(self, event: MigrationEvent) -> None:
        """Acts on the news that a request's KV cache has arrived here, or that this worker wants to be rid of it."""
        if event.kind == "moved":
            # The 200 waits for all the choices. Until then, the worker that they come from can still go on.
            if not self._collector.migrating_in:
                await self._write(self._unsent_output() if self._is_streamed else b"")
        elif self._router_headers.keeps_resume_log and should_migrate(self._state.engine, self._router_headers):
            await self._request_migration(event)

    async def _request_migration(self, event: MigrationEvent) -> None:
        """Asks the balancer to place the request elsewhere if it is still queued, and else to migrate it."""
        engine = self._state.engine
        role_event = b"" if engine.drain.is_set() else stream.control_event(stream.ROLE, engine.role.encode())
        if event.kind == "queued":
            self._not_seen_queued.discard(event.request_id)
            if not self._not_seen_queued and not self._collector.migrating_in:
                await self._write(role_event + stream.control_event(stream.QUEUED))

        if self._migration is not None:
            ticket = self._migration.begin_phase_at(event)
            if ticket is not None:
                await self._write(self._unsent_output() + role_event + ticket.control_event())
            return

        # An engine that is not ready has failed, and the request is about to hear of that.
        can_migrate = self._router_headers.reads_response and engine.is_ready and engine.info.can_migrate
        if can_migrate:
            self._migration = OutgoingMigration(
                engine, self._state.migration_limiter, self._collector, self._router_headers
            )

    def _unsent_output(self) -> bytes:
        """What brings the balancer's resume log up to date, and with it the client if the response is streamed."""
        write = self._event if self._is_streamed else self._log.new_lines
        return b"".join(write(choice) for choice in self._choices if self._log.is_behind(choice))

    # The connection

    async def _send_status(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_sent_status = True
        stats_headers = [(name.encode(), value.encode()) for name, value in self._stats.response_headers().items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers + stats_headers})

    async def _write(self, data: bytes, *, more: bool = True) -> None:
        """Sends a part of the body. If no status has been sent, the response becomes a stream."""
        if not self._has_sent_status:
            await self._send_status(STREAM_HEADERS)
        for start in range(0, max(1, len(data)), SLICE_BYTES):
            end = start + SLICE_BYTES
            more_body = more or end < len(data)
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": more_body})


def refusal(api: Api, failure: Failure, common: CommonFields, headers: RouterHeaders) -> Response:
    """The response to a generation request that fails before it has been sent a status."""
    # SGLang's mini-lb relays a stream under a 200 of its own, and its clients see nothing that is not an event.
    if common.stream and headers.role_in_request != "colocated" and not headers.is_our_balancer:
        return error_stream_response(api, failure)
    return error_response(api, failure)


async def maybe_in_thread(is_large: bool, work: Callable[[], Result]) -> Result:
    """Does small work at once, and large work on a thread, so that other streams keep flowing."""
    return await asyncio.to_thread(work) if is_large else work()


async def _encode(num_logprobs: int, encode: Callable[[], bytes]) -> bytes:
    """Runs `encode` inline or on a thread. The largest share one thread, which leaves half of the GIL to others."""
    if num_logprobs > MANY_LOGPROBS:
        return await asyncio.get_running_loop().run_in_executor(_large_response_thread, encode)
    return await maybe_in_thread(num_logprobs > INLINE_LOGPROBS, encode)


def _num_unsent_logprobs(choice: Choice) -> int:
    """The measure of how much there is to encode for a choice. A token without logprobs counts as one."""
    count = (len(choice.tokens) - choice.num_sent_tokens) * choice.prompt.request.params.logprobs_per_token
    if not choice.num_sent_tokens:
        count += len(choice.prompt.prefill_stats.prompt_logprobs) // PACKED_LOGPROB.size
    return count


def json_parts(value: Any) -> Iterator[bytes]:
    """A value's JSON in parts. An iterator, also as a dict's value, is a list whose items are encoded one by one."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(map(msgspec.json.encode, value)):
            yield b"," if index else b""
            yield item
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", msgspec.json.encode(name))
            yield from json_parts(item)
        yield b"}"
    else:
        yield msgspec.json.encode(value)


def _next_slice(parts: Iterator[bytes]) -> bytes:
    """The next parts, joined to at least SLICE_BYTES unless they are the last."""
    taken = []
    size = 0
    for part in parts:
        taken.append(part)
        size += len(part)
        if size >= SLICE_BYTES:
            break
    return b"".join(taken)
