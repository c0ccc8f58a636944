"""One try at a request: its prefill and decode legs as one operation, and any migration that a worker asks for."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from aiohttp import web

from router.errors import RouteError, error_message
from router.http.client_stream import ClientStream
from router.http.worker_client import ConnectionPool
from router.policy.placement import Placement, RoutingInput
from router.protocol import errors, stream
from router.protocol.headers import (
    ALONE_HEADER,
    LEG_HEADER,
    LOCAL_PREFILL_HEADER,
    OUR_BALANCER_HEADER,
    RESUME_BYTES_HEADER,
    RESUME_LOG_HEADER,
    SEED_HEADER,
    SENT_EVENTS_HEADER,
)
from router.protocol.health import DRAINING, ROLES
from router.protocol.response_store import PendingTurn
from router.protocol.stream import DONE, ControlEvent
from router.proxy.leg import FailureKind, Leg, LegFailure
from router.proxy.response_budget import ResponseBudget
from router.proxy.resume_log import ResumeLogBuffer
from router.state import RouterState
from router.telemetry.record import RequestRecord
from router.workers.capacity import MinCapacity, capacity, min_capacity_from_refusal
from router.workers.worker import Worker

log = logging.getLogger(__name__)

CUTOVER_SECONDS = 10.0  # for a migration's target to take over, during which the client gets nothing
MAX_REQUEUES = 16
LENGTH_MARKER = b'"length"'  # how that finish reason shows in the resume log

COMMON_HEADERS = f"content-type: application/json\r\n{OUR_BALANCER_HEADER}: 1\r\n{RESUME_LOG_HEADER}: 1\r\n"
PREFILL_LEG_HEADERS = f"{LEG_HEADER}: prefill\r\n"
DECODE_LEG_HEADERS = f"{LEG_HEADER}: decode\r\n"
ALONE_HEADERS = f"{ALONE_HEADER}: 1\r\n"  # for a fallback, in which one worker does the whole request


def _room_numbers() -> Iterator[int]:
    """Numbers of 63 bits that nobody can guess, many to a system call."""
    while True:
        yield from (number >> 1 for number in memoryview(os.urandom(4096)).cast("Q"))


_ROOM_NUMBERS = _room_numbers()


@dataclass(slots=True)
class RequestContext:
    """One client request, as all its attempts share it."""

    http_request: web.BaseRequest
    fields: dict[str, msgspec.Raw]  # of its JSON body, undecoded
    seed: int  # for sampling, so that every worker would give the same answer
    routing: RoutingInput
    resume_log: ResumeLogBuffer
    client: ClientStream
    record: RequestRecord

    # Shared with all other requests.
    state: RouterState
    loop: asyncio.AbstractEventLoop
    pool: ConnectionPool
    response_budget: ResponseBudget

    turn_to_store: PendingTurn | None = None  # on the Responses API, unless `store` is false
    num_requeues: int = 0

    @property
    def can_continue_elsewhere(self) -> bool:
        """Whether another worker could go on from what the client has had."""
        if self.resume_log.dropped:
            return False
        return not self.client.started or bool(self.resume_log.lines)

    def update_routing(self) -> None:
        """Tells placement how far the answer has come. Call it before the request is placed again."""
        self.routing.pinned = bool(self.resume_log.lines)
        self.routing.generated_tokens = self.record.num_streamed_tokens
        timings = self.record.last_timings()
        if timings is not None:
            self.routing.prompt_tokens = timings.prompt_tokens


class Completed(NamedTuple):
    """The answer is complete, and its last part is yet to be sent to the client."""

    content: bytes  # the last events, or the whole answer
    streamed: bool


class Requeued(NamedTuple):
    """The request is to go on elsewhere, though nothing has failed: its worker drains, or is too small for it."""

    placement: Placement | None  # None if workers that are large enough have yet to be found


AttemptOutcome = Completed | Requeued | LegFailure


@dataclass(slots=True)
class _PendingMigration:
    """A migration, from its precopy until the target answers its cutover."""

    target: Placement
    precopy_leg: Leg | None = None  # until it is answered
    cutover_leg: Leg | None = None
    cutover_timer: asyncio.TimerHandle | None = None


class RelayAttempt:
    """Posts a request to its workers, and passes the decode worker's events to the client until there is an `outcome`.

    It runs in the callbacks of its legs, and has no task. The first leg to fail closes the other. If one worker does
    the whole request, its leg counts as the decode leg, whatever its role.
    """

    def __init__(self, context: RequestContext, placement: Placement) -> None:
        self.placement = placement  # which a migration replaces
        self.outcome: asyncio.Future[AttemptOutcome] = context.loop.create_future()
        self._context = context
        self._decode_leg = Leg(self, placement.decode)
        self._prefill_leg: Leg | None = None  # until it is answered
        self._prefill_worker: Worker | None = None
        self._decoding = False  # the decode worker has the KV cache, so the prefill worker no longer matters
        self._switched_leg: Leg | None = None  # its next control event follows from a new role, and not from a drain
        self._migration: _PendingMigration | None = None

    def start(self, prefill: Worker | None, new_connections: bool) -> None:
        """Posts the legs. Without `prefill`, the placement's decode worker does the whole request."""
        context = self._context
        context.record.prepare_attempt(prefill, self.placement.decode)
        context.record.begin_attempt(prefill, self.placement.decode)
        if prefill is None:
            self._post(self._decode_leg, msgspec.json.encode(context.fields), ALONE_HEADERS, new_connections)
            return

        self._prefill_worker = prefill
        self._prefill_leg = Leg(self, prefill)
        body = self._body_with_room(sender=prefill)
        self._post(self._prefill_leg, body, PREFILL_LEG_HEADERS, new_connections)

        decode_headers = DECODE_LEG_HEADERS
        local_prefill_below = context.state.settings.local_prefill_below
        if local_prefill_below:
            decode_headers += f"{LOCAL_PREFILL_HEADER}: {local_prefill_below}\r\n"
        self._post(self._decode_leg, body, decode_headers, new_connections)

    def abandon(self) -> None:
        """Ends it from outside: the client has left, or the deadline has passed."""
        self._close_legs(linger=False)
        self.placement.close()
        self.outcome.cancel()
        if not self.outcome.cancelled():
            _discard(self.outcome.result())

    def _body_with_room(self, sender: Worker) -> bytes:
        """The client's body, with the fields that name a new room on the worker that sends the KV cache."""
        return msgspec.json.encode({**self._context.fields, **sender.bootstrap, "bootstrap_room": next(_ROOM_NUMBERS)})

    def _post(self, leg: Leg, body: bytes, leg_headers: str, new_connection: bool, control_line: bytes = b"") -> None:
        """Sends one leg. Any resume log goes before the body, and ends with a migration's `control_line`."""
        context = self._context
        headers = f"{COMMON_HEADERS}{SEED_HEADER}: {context.seed}\r\n{context.record.header_lines}{leg_headers}"
        authorization = leg.worker.authorization(context.http_request.headers, context.state.settings)
        if authorization:
            headers += f"authorization: {authorization}\r\n"
        log_lines = context.resume_log.lines
        if log_lines or control_line:
            headers += f"{RESUME_BYTES_HEADER}: {len(log_lines) + len(control_line)}\r\n"
            headers += f"{SENT_EVENTS_HEADER}: {context.client.num_events}\r\n"
            body = b"".join((log_lines, control_line, body))
        leg.post(context.pool, context.http_request.path, headers, body, new_connection)

    def _end(self, outcome: AttemptOutcome) -> None:
        self._close_legs(linger=isinstance(outcome, Completed))
        if self.outcome.done():
            _discard(outcome)
        else:
            self.outcome.set_result(outcome)

    def _close_legs(self, *, linger: bool) -> None:
        for leg in (self._decode_leg, self._prefill_leg):
            if leg is None:
                continue
            if linger:
                leg.linger()
            else:
                leg.hang_up()
        self._cancel_migration()

    # The callbacks of the legs.

    def on_accepted(self, leg: Leg, timings_header: bytes) -> None:
        if leg is self._decode_leg:
            self._context.record.attempts[-1].timings_header = timings_header
        elif self._migration is not None and leg is self._migration.cutover_leg:
            self._finish_migration(self._migration, leg)

    def on_events(self, leg: Leg, events: bytes, log_lines: bytes, num_tokens: int) -> None:
        """Passes the decode worker's events on, and keeps their resume log. This runs for every token."""
        if leg is not self._decode_leg:
            return
        if LENGTH_MARKER in log_lines and self._continue_on_larger_worker(num_tokens):
            return
        context = self._context
        record = context.record

        # A token means that the hand-over is complete. Log lines alone do not, since they may come before that.
        only_log_lines = log_lines and not num_tokens
        if not self._decoding and not only_log_lines:
            self._decoding = True
            self.placement.end_prefill()
        if not record.first_event and events:
            record.first_event = time.monotonic()
            context.state.metrics.first_token.observe(record.first_event - record.began)
        record.num_streamed_tokens += num_tokens

        if events.endswith(DONE):
            last_events = events.removesuffix(DONE) if context.client.api.names_events else events
            self._end(Completed(last_events, streamed=True))
            return
        context.resume_log.append(log_lines)
        if events and not context.client.send(events):
            leg.set_paused(True)
            context.client.when_caught_up(lambda: leg.set_paused(False))

    def on_large_answer(self, leg: Leg, num_bytes: int) -> None:
        context = self._context
        if not context.response_budget.take(context.client, num_bytes, resume=lambda: leg.set_paused(False)):
            leg.set_paused(True)

    def on_answer(self, leg: Leg, content: bytes | None) -> None:
        if leg is self._prefill_leg:
            self._end_prefill_leg()
        elif self._migration is not None and leg is self._migration.precopy_leg:
            self._migration.precopy_leg = None
        elif content is None or self._context.client.started:
            # A stream that is whole has ended the attempt at its [DONE], and a whole answer cannot continue a stream.
            error = RouteError(502, f"{leg.worker} ended its stream early")
            self._end(LegFailure(error, leg.worker, FailureKind.UNKNOWN))
        elif not (self._context.client.api.length_marker in content and self._continue_on_larger_worker(0)):
            self._end(Completed(content, streamed=False))

    def on_failure(self, leg: Leg, failure: LegFailure) -> None:
        if leg is self._prefill_leg and self._decoding:
            self._end_prefill_leg()
        elif leg is self._decode_leg or leg is self._prefill_leg:
            self._fail_unless_too_large(failure)
        else:
            self._fail_migration(str(failure.error))

    def on_control(self, leg: Leg, control: ControlEvent) -> None:
        """Acts for a worker that wants to be rid of the request, because it drains or has switched roles."""
        context = self._context
        if control.name == stream.ROLE:
            role = control.argument.decode(errors="replace")
            if role in ROLES:
                self._switched_leg = leg
                context.state.registry.set_role(leg.worker, role)
            return
        if control.name not in (stream.QUEUED, stream.PRECOPY, stream.CUTOVER):
            return
        if leg is not self._decode_leg and leg is not self._prefill_leg:
            return

        if self._switched_leg is not leg:
            leg.worker.set_status(DRAINING)
        self._switched_leg = None
        context.update_routing()

        if control.name == stream.QUEUED:
            self._leave_worker_queue()
        elif leg is self._decode_leg and not context.resume_log.dropped:
            if control.name == stream.PRECOPY:
                self._start_precopy(control)
            else:
                self._start_cutover(control)

    def _end_prefill_leg(self) -> None:
        self._prefill_leg = None
        self.placement.end_prefill()

    # Going on elsewhere, without a failure.

    def _requeue(self, placement: Placement | None) -> None:
        self._context.state.metrics.requeues.inc()
        self._context.record.end_attempt("requeued")
        self._end(Requeued(placement))

    def _leave_worker_queue(self) -> None:
        """Takes a request that has not begun from its worker, if others can have it now."""
        context = self._context
        if self._decoding or context.num_requeues >= MAX_REQUEUES:
            return
        placement = context.state.placer.place(context.routing)
        if placement is not None:
            context.num_requeues += 1
            self._requeue(placement)

    def _fail_unless_too_large(self, failure: LegFailure) -> None:
        """Ends the attempt. If the request is only too large for these workers, larger ones get it."""
        status = failure.error.status
        if status == errors.INVALID and self._requeue_on_larger():
            return
        if status in (errors.INVALID, errors.INCOMPATIBLE):
            message = error_message(failure.error.worker_body)
            needed = min_capacity_from_refusal(message, self._prefill_worker, self._decode_leg.worker)
            if needed is not None:
                started = self._context.client.started
                if self._requeue_with_min_capacity(needed, served_before=started):
                    return
                if started:  # a worker has held it, so the fault is not the client's
                    error = RouteError(503, f"no worker that is available can hold this request: {message}")
                    failure = failure._replace(error=error, kind=FailureKind.FINAL)
        self._end(failure)

    def _continue_on_larger_worker(self, num_unsent_tokens: int) -> bool:
        """Requeues on a larger worker if this one's capacity cut the answer short. Returns whether it did."""
        context = self._context
        limit = context.routing.max_new_tokens
        if limit is not None and not context.client.api.cuts_limit_to_fit:
            return False
        timings = context.record.last_timings()
        if timings is None:
            return False
        num_generated = max(timings.tokens, context.record.num_streamed_tokens + num_unsent_tokens)
        if limit is not None and num_generated >= limit:
            return False
        worker_capacity = capacity(self._decode_leg.worker)
        if timings.prompt_tokens + num_generated < worker_capacity:
            return False
        if self._requeue_on_larger(decode_above=worker_capacity):
            return True
        return self._requeue_with_min_capacity(MinCapacity(decode=worker_capacity + 1), served_before=False)

    def _requeue_on_larger(self, decode_above: float = 0) -> bool:
        """Requeues the request on healthy workers that are larger than these. Returns whether there are any."""
        context = self._context
        if not context.can_continue_elsewhere:
            return False
        context.update_routing()
        placer = context.state.placer
        placement = placer.place_on_larger(context.routing, self._prefill_worker, self._decode_leg.worker, decode_above)
        if placement is None:
            return False
        self._requeue(placement)
        return True

    def _requeue_with_min_capacity(self, needed: MinCapacity, *, served_before: bool) -> bool:
        """Requeues a request that only a worker which is away could hold. Returns whether placement allows that."""
        context = self._context
        if not context.can_continue_elsewhere:
            return False
        context.update_routing()
        if not context.state.placer.require_capacity(context.routing, needed, served_before=served_before):
            return False
        self._requeue(None)
        return True

    # Migration. The decode worker sends the request's KV cache to a target, in a precopy and then a cutover. Each phase
    # is a further leg, to the target. Until that answers the cutover with a 200, the request can still go on in place.

    def _start_precopy(self, control: ControlEvent) -> None:
        if self._migration is not None and self._migration.precopy_leg is not None:
            return
        self._cancel_migration()
        context = self._context
        target = context.state.placer.place_migration(context.routing, self._decode_leg.worker)
        if target is not None:
            self._migration = _PendingMigration(target)
            context.record.prepare_attempt(None, target.decode)
            self._migration.precopy_leg = self._post_to_target(target.decode, control)

    def _start_cutover(self, control: ControlEvent) -> None:
        migration = self._migration
        if migration is None:
            return
        self._decode_leg.set_held_for_cutover(True)
        reason = f"no answer for {CUTOVER_SECONDS:g} s"
        migration.cutover_timer = self._context.loop.call_later(CUTOVER_SECONDS, self._fail_migration, reason)
        migration.cutover_leg = self._post_to_target(migration.target.decode, control)

    def _post_to_target(self, target: Worker, control: ControlEvent) -> Leg:
        leg = Leg(self, target)
        body = self._body_with_room(sender=self._decode_leg.worker)
        control_line = stream.control_line(control.name, control.argument)
        self._post(leg, body, "", new_connection=True, control_line=control_line)
        return leg

    def _finish_migration(self, migration: _PendingMigration, cutover_leg: Leg) -> None:
        """Makes the target the decode worker. Hanging up on the old one lets it free the request."""
        assert migration.cutover_timer is not None
        migration.cutover_timer.cancel()
        if migration.precopy_leg is not None:
            migration.precopy_leg.linger()
        self._migration = None

        self._decode_leg.hang_up()
        self.placement.close()
        self._decode_leg = cutover_leg
        self.placement = migration.target
        self._decoding = True

        self._context.state.metrics.migrations.inc()
        self._context.record.end_attempt("moved")
        self._context.record.begin_attempt(None, cutover_leg.worker)

    def _fail_migration(self, reason: str) -> None:
        """Lets the request go on in place. Its worker will ask again, and another target is then preferred."""
        assert self._migration is not None
        context = self._context
        target = self._migration.target.decode
        source = self._decode_leg.worker
        extra = {"request_id": context.record.id}
        log.warning("%s could not take a request from %s: %s", target, source, reason, extra=extra)
        context.routing.failed_workers.append(target)
        context.state.registry.probe_soon(target)
        self._cancel_migration()
        self._decode_leg.set_held_for_cutover(False)

    def _cancel_migration(self) -> None:
        migration = self._migration
        if migration is None:
            return
        self._migration = None
        for leg in (migration.precopy_leg, migration.cutover_leg):
            if leg is not None:
                leg.hang_up()
        if migration.cutover_timer is not None:
            migration.cutover_timer.cancel()
        migration.target.close()


def _discard(outcome: AttemptOutcome) -> None:
    """Releases the load that is counted for an outcome which nobody will act on."""
    if isinstance(outcome, Requeued) and outcome.placement is not None:
        outcome.placement.close()
