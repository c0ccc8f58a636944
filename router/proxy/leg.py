"""A leg: one HTTP call to one worker. It turns the bytes that come back into events, an answer or a failure."""

import asyncio
import os
import ssl
from enum import Enum, auto
from http.client import responses
from typing import NamedTuple, Protocol

from router.errors import RouteError, error_message
from router.http.worker_client import ConnectionPool, WorkerConnection
from router.protocol import errors, stream
from router.protocol.metrics import failure_cause
from router.protocol.stream import SINGLE_EVENT, ControlEvent, StreamSplitter
from router.proxy.response_budget import OWN_BYTES
from router.workers.worker import Worker


class FailureKind(Enum):
    """What a failure says about the request and its worker, which decides whether it is tried again."""

    FINAL = auto()  # the request's own fault: every worker would say the same
    STALE_CONNECTION = auto()  # a kept connection had been closed, or else its worker died before it said a word
    NOT_RUN = auto()  # the worker never ran it
    UNKNOWN = auto()  # a link between workers may be cut, or one of them may be dying
    WORKER_LOST = auto()  # the worker had it, and died or fell silent


class LegFailure(NamedTuple):
    error: RouteError
    worker: Worker
    kind: FailureKind
    down_status: str = ""  # the worker's status from now, if it could not be talked to

    @property
    def cause(self) -> str:
        """Its label in metrics and traces."""
        if self.kind in (FailureKind.WORKER_LOST, FailureKind.STALE_CONNECTION):
            return "lost"
        if self.down_status:
            return "unreachable"
        return failure_cause(self.error.status)


class LegListener(Protocol):
    """Hears what a leg brings. The last call is `on_answer` or `on_failure`, unless the leg is closed before."""

    def on_accepted(self, leg: "Leg", timings_header: bytes) -> None:
        """The worker has answered 200."""

    def on_events(self, leg: "Leg", events: bytes, log_lines: bytes, num_tokens: int) -> None:
        """Whole events for the client have come, with their lines of the resume log. Either may be empty."""

    def on_control(self, leg: "Leg", control: ControlEvent) -> None:
        """A control event has come that does not end the leg."""

    def on_large_answer(self, leg: "Leg", num_bytes: int) -> None:
        """More has come of a large answer that is not streamed."""

    def on_answer(self, leg: "Leg", content: bytes | None) -> None:
        """The whole answer has come. It is None at the end of a stream."""

    def on_failure(self, leg: "Leg", failure: LegFailure) -> None: ...


class Leg:
    """One POST to a worker. It listens to its connection, and reports to its attempt."""

    def __init__(self, listener: LegListener, worker: Worker) -> None:
        self.worker = worker
        self._listener: LegListener | None = listener  # None once it is to hear no more
        self._connection: WorkerConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._path = ""

        # The response so far.
        self._status = 0
        self._content_type = b""
        self._streamed = False
        self._splitter = StreamSplitter()  # its buffer also collects a body that is no stream
        self._ended = False
        self._failure: LegFailure | None = None

        self._paused = False
        self._held = False

    def post(self, pool: ConnectionPool, path: str, header_lines: str, body: bytes, new_connection: bool) -> None:
        """Sends the request: at once on an idle connection, or else as soon as a new one is open."""
        self._path = path
        self.worker.calls.add(self)
        self._connection = None if new_connection else pool.take(self.worker.url)
        if self._connection is None:
            self._connecting = asyncio.create_task(self._connect_and_post(pool, header_lines, body))
        else:
            self._connection.post(self, path, header_lines, body)

    def hang_up(self) -> None:
        """Closes the leg, which cancels its request on the worker."""
        self._listener = None
        self._disconnect()

    def linger(self) -> None:
        """Closes the leg, but lets its response end by itself, so that the connection can be used again."""
        if self._connection is not None:
            self._connection.linger()
            self._connection = None
        self.hang_up()

    def set_paused(self, paused: bool) -> None:
        """For back-pressure. A paused leg reads no more, but still reports what it has read."""
        self._paused = paused
        self._update_reading()

    def set_held_for_cutover(self, held: bool) -> None:
        """For a migration's cutover. A held leg reports nothing, not even its end, until it is released."""
        self._held = held
        self._update_reading()
        if not held:
            self._report()

    def fail(self, cause: RouteError) -> None:
        """Called by the health checks when the worker has fallen silent."""
        kind = FailureKind.NOT_RUN if self._connection is None else FailureKind.WORKER_LOST
        self._end_with_failure(LegFailure(cause, self.worker, kind))

    # The connection's callbacks.

    def on_head(self, status: int, content_type: bytes, timings_header: bytes) -> None:
        self._status = status
        self._content_type = content_type
        self._streamed = status == 200 and content_type == stream.CONTENT_TYPE
        if status == 200 and self._listener is not None:
            self._listener.on_accepted(self, timings_header)

    def on_data(self, data: bytes) -> None:
        listener = self._listener
        if listener is None:
            return
        if not self._streamed:
            self._splitter.pending += data
            if len(self._splitter.pending) > OWN_BYTES:
                listener.on_large_answer(self, len(data))
            return

        # The usual read is exactly one event, which one match takes apart.
        if not self._splitter.pending and not self._held:
            match = SINGLE_EVENT.fullmatch(data)
            if match:
                log_lines, token_line, events = match.groups()
                listener.on_events(self, events, log_lines, 1 if token_line else 0)
                return
        self._splitter.pending += data
        self._report()

    def on_end(self) -> None:
        self._connection = None  # it is back in the pool
        self._ended = True
        self._disconnect()
        self._report()

    def on_broken(self, reason: str, stale: bool) -> None:
        self._lose_worker(FailureKind.STALE_CONNECTION if stale else FailureKind.WORKER_LOST, reason)

    # The connection.

    async def _connect_and_post(self, pool: ConnectionPool, header_lines: str, body: bytes) -> None:
        try:
            self._connection = await pool.connect(self.worker.url)
            self._connecting = None
            self._connection.post(self, self._path, header_lines, body)
        except OSError as error:
            self._connecting = None
            self._lose_worker(FailureKind.NOT_RUN, f"cannot connect ({_describe_os_error(error)})")

    def _update_reading(self) -> None:
        if self._connection is not None:
            self._connection.set_reading(not (self._paused or self._held))

    def _disconnect(self) -> None:
        self.worker.calls.discard(self)
        if self._connecting is not None:
            self._connecting.cancel()
            self._connecting = None
        if self._connection is not None:
            self._connection.hang_up()
            self._connection = None

    def _lose_worker(self, kind: FailureKind, reason: str) -> None:
        error = RouteError(502, f"lost {self.worker}: {reason}")
        self._end_with_failure(LegFailure(error, self.worker, kind, down_status=reason))

    def _end_with_failure(self, failure: LegFailure) -> None:
        self._disconnect()
        if self._failure is None:
            self._failure = failure
        self._report()

    # Reports to the listener, which may hold or close the leg in any call.

    def _report(self) -> None:
        """Reports the whole blocks that are buffered, and then the leg's end if that has come."""
        while self._streamed and self._listener is not None and not self._held:
            segment = self._splitter.take()
            if segment is None:
                break
            if segment.events or segment.log_lines:
                self._listener.on_events(self, segment.events, segment.log_lines, segment.num_tokens)
            if segment.control is not None:
                self._report_control(segment.control)
        if not self._held and (self._ended or self._failure is not None):
            self._report_end()

    def _report_control(self, control: ControlEvent) -> None:
        listener = self._listener
        if listener is None:
            return
        if control.name == stream.WHOLE:
            self.linger()
            listener.on_answer(self, control.data)
        elif control.name == stream.FAIL:
            self.hang_up()
            is_status = len(control.argument) == 3 and control.argument.isdigit()
            status = int(control.argument) if is_status else 0
            listener.on_failure(self, self._failure_for_status(status, control.data))
        else:
            listener.on_control(self, control)

    def _report_end(self) -> None:
        listener = self._listener
        if listener is None:
            return
        self._listener = None
        body = self._splitter.pending
        if self._failure is not None and not self._ended:
            listener.on_failure(self, self._failure)
        elif self._status == 200:
            content = None if self._streamed else bytes(body)
            body.clear()
            listener.on_answer(self, content)
        else:
            error_body = bytes(body) if self._content_type == b"application/json" else None
            listener.on_failure(self, self._failure_for_status(self._status, error_body))

    def _failure_for_status(self, status: int, error_body: bytes | None) -> LegFailure:
        """Classifies a worker's error."""
        if status == 405 or 300 <= status < 400 or (status == 404 and not self._streamed):
            error = RouteError(502, f"{self.worker} has no route {self._path}, so it is not a worker")
        elif not 400 <= status < 600:
            error = RouteError(502, f"{self.worker} answered with a status that is neither a result nor an error")
        else:
            reason = error_message(error_body) or responses.get(status, "no reason")
            error = RouteError(status, f"{self.worker} answered {status}: {reason}", error_body)

        if error.status in (errors.TRANSFER_FAILED, errors.UNAVAILABLE):
            kind = FailureKind.UNKNOWN
        elif error.status in errors.RETRIED_STATUSES:
            kind = FailureKind.NOT_RUN
        else:
            kind = FailureKind.FINAL
        return LegFailure(error, self.worker, kind)


def _describe_os_error(error: OSError) -> str:
    is_system_error = not isinstance(error, ssl.SSLError)  # whose numbers mean something else
    if is_system_error and error.errno is not None and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error)
