"""One request to one worker, and what comes back."""

import asyncio
import os
import ssl
from http.client import responses
from typing import Protocol

from router.errors import RouteError, error_message
from router.http.worker_client import ConnectionPool, WorkerConnection
from router.protocol.stream import SINGLE_EVENT, StreamSplitter
from router.proxy.failure import FailureKind, LegFailure
from router.proxy.response_budget import OWN_BYTES
from router.workers.worker import Worker

RETRIED = (409, 429, 502, 503)  # 409: these two cannot pair, but others may


class LegListener(Protocol):
    def accepted(self, leg: "Leg", stages: bytes) -> None: ...
    def events(self, leg: "Leg", events: bytes, notes: bytes, tokens: int) -> None: ...
    def order(self, leg: "Leg", order: bytes) -> None: ...
    def grew(self, leg: "Leg", nbytes: int) -> None:
        """More has come of a large answer that is not streamed."""

    def answered(self, leg: "Leg", content: bytes | None) -> None:
        """With None at the end of an event stream."""

    def failed(self, leg: "Leg", failure: LegFailure) -> None: ...


class Leg:
    def __init__(self, owner: LegListener, worker: Worker) -> None:
        self.worker = worker
        self._owner: LegListener | None = owner
        self._connection: WorkerConnection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._blocks = StreamSplitter()
        self._path, self._status, self._content_type, self._streamed = "", 0, b"", False
        self._held = self._paused = self._ended = False
        self._failure: LegFailure | None = None

    def post(self, pool: ConnectionPool, path: str, headers: str, body: bytes, fresh: bool) -> None:
        self._path = path
        self.worker.calls.add(self)
        self._connection = None if fresh else pool.take(self.worker.url)
        if self._connection is None:
            self._connecting = asyncio.create_task(self._connect(pool, headers, body))
        else:
            self._connection.post(self, path, headers, body)

    def hang_up(self) -> None:
        self._owner = None
        self._disconnect()

    def linger(self) -> None:
        """Lets the answer end by itself, unheard."""
        if self._connection is not None:
            self._connection.linger()
            self._connection = None
        self.hang_up()

    def pause(self, paused: bool) -> None:
        """Reads no more, but passes on what it has read."""
        self._paused = paused
        if self._connection is not None:
            self._connection.read(not (paused or self._held))

    def hold(self, held: bool) -> None:
        """Says nothing more, not even of its end."""
        self._held = held
        self.pause(self._paused)
        if not held:
            self._report()

    def fire(self, cause: RouteError) -> None:
        """The worker fell silent."""
        self._fail(
            LegFailure(cause, self.worker, FailureKind.NOT_RUN if self._connection is None else FailureKind.WORKER_LOST)
        )

    def began(self, status: int, content_type: bytes, stages: bytes) -> None:
        self._status, self._content_type = status, content_type
        self._streamed = status == 200 and content_type == b"text/event-stream"
        if status == 200 and self._owner is not None:
            self._owner.accepted(self, stages)

    def received(self, data: bytes) -> None:
        if (owner := self._owner) is None:
            return
        if self._streamed and not (self._blocks.pending or self._held) and (match := SINGLE_EVENT.fullmatch(data)):
            notes, token, events = match.groups()
            owner.events(self, events, notes, token is not None)
        else:
            self._blocks.pending += data
            if self._streamed:
                self._report()
            elif len(self._blocks.pending) > OWN_BYTES:
                owner.grew(self, len(data))

    def ended(self) -> None:
        self._connection, self._ended = None, True
        self._disconnect()
        self._report()

    def broke(self, reason: str, stale: bool) -> None:
        error = RouteError(502, f"lost {self.worker}: {reason}")
        self._fail(
            LegFailure(error, self.worker, FailureKind.STALE_CONNECTION if stale else FailureKind.WORKER_LOST, reason)
        )

    async def _connect(self, pool: ConnectionPool, headers: str, body: bytes) -> None:
        try:
            self._connection = await pool.connect(self.worker.url)
            self._connecting = None
            self._connection.post(self, self._path, headers, body)
        except OSError as error:
            self._connecting, code = None, 0 if isinstance(error, ssl.SSLError) else error.errno or 0
            reason = f"cannot connect ({os.strerror(code) if code > 0 else error.strerror or error})"
            self._fail(
                LegFailure(RouteError(502, f"lost {self.worker}: {reason}"), self.worker, FailureKind.NOT_RUN, reason)
            )

    def _disconnect(self) -> None:
        self.worker.calls.discard(self)
        if self._connecting is not None:
            self._connecting.cancel()
        if self._connection is not None:
            self._connection.hang_up()
        self._connecting = self._connection = None

    def _fail(self, failure: LegFailure) -> None:
        self._disconnect()
        self._failure = self._failure or failure
        self._report()

    def _report(self) -> None:
        """The owner may hold the leg, or let go of it, at any call."""
        while self._streamed and (owner := self._owner) and not self._held and (run := self._blocks.take()):
            if run.events or run.notes:
                owner.events(self, run.events, run.notes, run.tokens)
            if not run.order or self._owner is None:
                continue
            if run.order == b"whole":
                self.linger()
                owner.answered(self, run.data)
            elif run.order.startswith(b"fail"):
                self.hang_up()
                status = run.order[5:]
                owner.failed(self, self._refusal(int(status) if len(status) == 3 and status.isdigit() else 0, run.data))
            else:
                owner.order(self, run.order)
        if (owner := self._owner) is None or self._held or not (self._ended or self._failure):
            return
        self._owner = None
        if self._failure is not None and not self._ended:
            owner.failed(self, self._failure)
        elif self._status == 200:
            content = None if self._streamed else bytes(self._blocks.pending)
            self._blocks.pending.clear()
            owner.answered(self, content)
        else:
            json = self._content_type == b"application/json"
            owner.failed(self, self._refusal(self._status, bytes(self._blocks.pending) if json else None))

    def _refusal(self, status: int, body: bytes | None) -> LegFailure:
        if status == 405 or 300 <= status < 400 or (status == 404 and not self._streamed):
            error = RouteError(502, f"{self.worker} has no route {self._path}, so it is not a worker")
        elif not 400 <= status < 600:
            error = RouteError(502, f"{self.worker} answered with a status that is neither a result nor an error")
        else:
            said = f"{self.worker} answered {status}: {error_message(body) or responses.get(status, 'no reason')}"
            error = RouteError(status, said, body)
        harm = (
            FailureKind.UNKNOWN
            if error.status in (502, 503)
            else FailureKind.NOT_RUN
            if error.status in RETRIED
            else FailureKind.FINAL
        )
        return LegFailure(error, self.worker, harm)
