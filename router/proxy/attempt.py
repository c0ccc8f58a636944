"""One try at a request: its legs as one operation, and the moves that workers ask for."""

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
from router.protocol.stream import DONE
from router.proxy.failure import FailureKind, LegFailure
from router.proxy.leg import Leg
from router.proxy.response_budget import ResponseBudget
from router.proxy.resume_log import ResumeLogBuffer
from router.telemetry.metrics import RouterMetrics
from router.telemetry.record import RequestRecord
from router.workers.capacity import MinCapacity, capacity, min_capacity_from_refusal
from router.workers.credentials import authorization
from router.workers.registry import ROLES, WorkerRegistry
from router.workers.worker import Worker

log = logging.getLogger(__name__)

CUTOVER_SECONDS = 10.0  # for a successor to take over, during which the client gets nothing
MAX_REQUEUES = 16
LENGTH = b'"length"'  # the finish reason, in a note or in a whole answer
HEADERS = "content-type: application/json\r\nx-pdserve-whole: 1\r\nx-pdserve-token-ids: 1\r\n"


def _rooms() -> Iterator[int]:
    """Of 63 bits that nobody can guess, many to a system call."""
    while True:
        yield from (number >> 1 for number in memoryview(os.urandom(4096)).cast("Q"))


_ROOMS = _rooms()


@dataclass(slots=True)
class RequestContext:
    """What every attempt at one request shares."""

    fleet: WorkerRegistry
    pool: ConnectionPool
    metrics: RouterMetrics
    request: web.BaseRequest
    fields: dict[str, msgspec.Raw]
    job: RoutingInput
    seed: int
    notes: ResumeLogBuffer
    outlet: ClientStream
    record: RequestRecord
    answers: ResponseBudget
    requeues: int = 0

    def update_job(self) -> None:
        """With how far the answer has come, before it is placed again."""
        self.job.pinned = bool(self.notes.lines)
        self.job.generated_tokens = self.record.tokens
        if (stages := self.record.last_stages()) is not None:
            self.job.prompt_tokens = stages.prompt_tokens


class Completed(NamedTuple):
    content: bytes  # the last events, or the whole answer
    streamed: bool


class Outgrown:
    """The request is too large for its workers, and is to be placed again by its job's `need`."""


AttemptOutcome = (
    Completed | LegFailure | Outgrown | Placement
)  # the last is where to go, because this attempt's worker hands it on


class RelayAttempt:
    def __init__(self, case: RequestContext, placement: Placement) -> None:
        self.placement = placement  # which a move changes
        self.outcome: asyncio.Future[AttemptOutcome] = case.pool.loop.create_future()
        self._case, self._spoke = case, False
        self._decode = Leg(self, placement.decode)
        self._prefill: Leg | None = None
        self._paired: Worker | None = None  # the prefill worker that it began with
        self._successor: Placement | None = None
        self._copy: Leg | None = None
        self._switched: Leg | None = None  # its next order follows from a new role, and not from a drain
        self._move: tuple[Leg, asyncio.TimerHandle] | None = None

    def start(self, prefill: Worker | None, fresh: bool) -> None:
        self._case.record.address(prefill, self._decode.worker)
        self._case.record.sent(prefill, self._decode.worker)
        if prefill is None:
            self._post(self._decode, msgspec.json.encode(self._case.fields), "x-pdserve-alone: 1\r\n", fresh)
            return
        body, below = self._body(prefill), self._case.fleet.settings.local_prefill_below
        self._prefill, self._paired = Leg(self, prefill), prefill
        self._post(self._prefill, body, "x-pdserve-leg: prefill\r\n", fresh)
        local = f"x-pdserve-local-below: {below}\r\n" if below else ""
        self._post(self._decode, body, f"x-pdserve-leg: decode\r\n{local}", fresh)

    def abandon(self) -> None:
        self._close()
        self.placement.close()
        self.outcome.cancel()
        if not self.outcome.cancelled() and isinstance(unused := self.outcome.result(), Placement):
            unused.close()

    def _close(self, *, gently: bool = False) -> None:
        for leg in (self._decode, self._prefill):
            if leg is not None:
                leg.linger() if gently else leg.hang_up()
        self._give_up_move()

    def accepted(self, leg: Leg, stages: bytes) -> None:
        if leg is self._decode:
            self._case.record.attempts[-1].stages = stages
        if self._move is None or leg is not self._move[0]:
            return
        assert self._successor is not None
        self._move[1].cancel()
        self._decode.hang_up()
        self.placement.close()
        if self._copy is not None:
            self._copy.linger()
        self._decode, self.placement, self._spoke = leg, self._successor, True
        self._successor = self._copy = self._move = None
        self._case.metrics.moves.inc()
        self._case.record.left("moved")
        self._case.record.sent(None, leg.worker)

    def events(self, leg: Leg, events: bytes, notes: bytes, tokens: int) -> None:
        if leg is not self._decode:
            return
        if LENGTH in notes and self._continue_on_larger(tokens):
            return
        case, record = self._case, self._case.record
        if not self._spoke and (tokens or not notes):  # other notes may come before the state has
            self._spoke = True
            self.placement.end_prefill()
        if not record.first_event and events:
            record.first_event = time.monotonic()
            case.metrics.first_token.observe(record.first_event - record.began)
        record.tokens += tokens
        if events.endswith(DONE):
            self._end(Completed(events, streamed=True))
            return
        case.notes.add(notes)
        if events and not case.outlet.send(events):
            leg.pause(True)
            case.outlet.when_ready(lambda: leg.pause(False))

    def grew(self, leg: Leg, nbytes: int) -> None:
        if not self._case.answers.take(self._case.outlet, nbytes, lambda: leg.pause(False)):
            leg.pause(True)

    def order(self, leg: Leg, order: bytes) -> None:
        (name, _, rest), case = order.partition(b" "), self._case
        if name == b"role" and (role := rest.decode(errors="replace")) in ROLES:
            self._switched = leg
            case.fleet.set_role(leg.worker, role)
        if name not in (b"queued", b"copy", b"move") or leg not in (self._decode, self._prefill):
            return
        if self._switched is not leg:
            leg.worker.set_status("draining")
        self._switched = None
        case.update_job()
        if name == b"queued":
            self._requeue(leg.worker)
        elif leg is self._decode and not case.notes.dropped:
            self._start_copy(order) if name == b"copy" else self._start_move(order)

    def answered(self, leg: Leg, content: bytes | None) -> None:
        if leg is self._prefill:
            self._prefill = None
            self.placement.end_prefill()
        elif leg is self._copy:
            self._copy = None
        elif content is None or self._case.outlet.stream is not None:
            self._end(
                LegFailure(RouteError(502, f"{leg.worker} ended its stream early"), leg.worker, FailureKind.UNKNOWN)
            )
        elif not (LENGTH in content and self._continue_on_larger(0)):
            self._end(Completed(content, streamed=False))

    def failed(self, leg: Leg, failure: LegFailure) -> None:
        if leg is self._prefill and self._spoke:  # the state has crossed
            self.answered(leg, None)
        elif leg is self._decode or leg is self._prefill:
            self._refused(failure)
        else:
            self._stay(str(failure.error))

    def _refused(self, failure: LegFailure) -> None:
        """The request may be too long for these workers."""
        status, message = failure.error.status, error_message(failure.error.body)
        if status == 400 and self._go_to_larger():
            return
        need = min_capacity_from_refusal(message, self._paired, self._decode.worker) if status in (400, 409) else None
        begun = self._case.outlet.stream is not None
        if need is not None and self._require_size(need, served_before=begun):
            return
        if need is not None and begun:  # a worker has held it, so the fault is not the client's
            error = RouteError(503, f"no worker that is available can hold this request: {message}")
            failure = failure._replace(error=error, kind=FailureKind.FINAL)
        self._end(failure)

    def _end(self, outcome: AttemptOutcome) -> None:
        self._close(gently=isinstance(outcome, Completed))
        if not self.outcome.done():
            self.outcome.set_result(outcome)
        elif isinstance(outcome, Placement):
            outcome.close()

    def _requeue(self, leaving: Worker) -> None:
        case = self._case
        if not self._spoke and case.requeues < MAX_REQUEUES and (placement := case.fleet.place(case.job)):
            case.requeues += 1
            case.metrics.requeues.inc()
            case.record.left("requeued")
            self._end(placement)

    def _continue_on_larger(self, unsent_tokens: int) -> bool:
        """For an answer that ends for its length. If only this worker's size set that, its end is not passed on."""
        case = self._case
        if case.job.max_new_tokens is not None or (stages := case.record.last_stages()) is None:
            return False
        tokens = stages.prompt_tokens + max(stages.tokens, case.record.tokens + unsent_tokens)
        held = capacity(self._decode.worker)
        if tokens < held:
            return False
        return self._go_to_larger(decode_above=held) or self._require_size(
            MinCapacity(decode=held + 1), served_before=False
        )

    def _can_continue(self) -> bool:
        """Whether another worker could go on from what the client has had."""
        case = self._case
        return not case.notes.dropped and (case.outlet.stream is None or bool(case.notes.lines))

    def _require_size(self, need: MinCapacity, *, served_before: bool) -> bool:
        case = self._case
        if not self._can_continue():
            return False
        case.update_job()
        if not case.fleet.placer.require_capacity(case.job, need, served_before=served_before):
            return False
        case.metrics.requeues.inc()
        case.record.left("requeued")
        self._end(Outgrown())
        return True

    def _go_to_larger(self, decode_above: float = 0) -> bool:
        case = self._case
        if not self._can_continue():
            return False
        case.update_job()
        placement = case.fleet.placer.place_on_larger(case.job, self._paired, self._decode.worker, decode_above)
        if placement is not None:
            case.metrics.requeues.inc()
            case.record.left("requeued")
            self._end(placement)
        return placement is not None

    def _start_copy(self, order: bytes) -> None:
        if self._copy is None:
            self._give_up_move()
            self._successor = self._case.fleet.successor(self._case.job, self._decode.worker)
            if self._successor is not None:
                self._case.record.address(None, self._successor.decode)
                self._copy = self._post_order(self._successor.decode, order)

    def _start_move(self, order: bytes) -> None:
        if self._successor is not None:
            self._decode.hold(True)
            timer = self._case.pool.loop.call_later(CUTOVER_SECONDS, self._stay, f"no answer for {CUTOVER_SECONDS:g} s")
            self._move = (self._post_order(self._successor.decode, order), timer)

    def _stay(self, reason: str) -> None:
        assert self._successor is not None
        workers, extra = (self._successor.decode, self._decode.worker), {"request_id": self._case.record.id}
        log.warning("%s could not take a request from %s: %s", *workers, reason, extra=extra)
        self._case.job.failed_workers.append(self._successor.decode)
        self._case.fleet.probe_soon(self._successor.decode)
        self._give_up_move()
        self._decode.hold(False)

    def _give_up_move(self) -> None:
        if self._successor is None:
            return
        if self._copy is not None:
            self._copy.hang_up()
        if self._move is not None:
            self._move[0].hang_up()
            self._move[1].cancel()
        self._successor.close()
        self._successor = self._copy = self._move = None

    def _post_order(self, successor: Worker, order: bytes) -> Leg:
        leg = Leg(self, successor)
        self._post(leg, self._body(self._decode.worker), "", fresh=True, order=b":!" + order + b"\n")
        return leg

    def _body(self, sender: Worker) -> bytes:
        return msgspec.json.encode({**self._case.fields, **sender.bootstrap, "bootstrap_room": next(_ROOMS)})

    def _post(self, leg: Leg, body: bytes, own: str, fresh: bool, order: bytes = b"") -> None:
        case, request, settings = self._case, self._case.request, self._case.fleet.settings
        headers = f"{HEADERS}x-pdserve-seed: {case.seed}\r\n{case.record.headers}{own}"
        if shown := authorization(leg.worker, request.headers, settings):
            headers += f"authorization: {shown}\r\n"
        if case.notes.lines or order:
            headers += f"x-pdserve-notes: {len(case.notes.lines) + len(order)}\r\n"
            body = b"".join((case.notes.lines, order, body))
        leg.post(case.pool, request.path, headers, body, fresh)
