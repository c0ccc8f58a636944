"""A client's request from start to end: its place in the queue, its attempts and its deadline."""

import asyncio
import logging
import time
from functools import partial

import msgspec
from aiohttp import web

from router.errors import RouteError
from router.guards.uploads import UNREAD_SECONDS, Upload
from router.http.body import MALFORMED, parse_fields, read_body
from router.http.client_stream import CORS_HEADERS, ClientStream
from router.http.worker_client import ConnectionPool
from router.interrupt import Interrupt
from router.policy.placement import Pair, Placement, RoutingInput
from router.proxy.admission import AdmissionQueue
from router.proxy.attempt import AttemptOutcome, Completed, Outgrown, RelayAttempt, RequestContext
from router.proxy.failure import FailureKind, LegFailure
from router.proxy.response_budget import ResponseBudget
from router.proxy.resume_log import ResumeLogBudget, ResumeLogBuffer
from router.proxy.retries import RetryPolicy
from router.telemetry.metrics import RouterMetrics
from router.telemetry.record import ID_HEADER
from router.telemetry.request_log import RequestLog
from router.workers.registry import WorkerRegistry
from router.workers.worker import Worker

log = logging.getLogger(__name__)

FALLBACK_HEADER = "x-pdserve-fallback"
ABORT_SECONDS = 2.0  # for a worker to end it. One that is still reading the request has not heard its id.


class RequestProxy:
    """The requests that are open."""

    def __init__(self, fleet: WorkerRegistry) -> None:
        self._fleet, self._pool, self._allowance = fleet, ConnectionPool(), ResumeLogBudget()
        self._admission, self._answers = AdmissionQueue(fleet), ResponseBudget()
        self._open: dict[
            RequestRelay, float
        ] = {}  # with their deadlines, which are in order, so that one timer does for all
        self._timer = self._pool.loop.call_later(fleet.settings.request_timeout, self._expire)
        self.metrics = RouterMetrics(fleet)
        self.journal = RequestLog(fleet.settings, self.metrics)
        self.metrics.queued.set_function(lambda: len(self._admission.queue))
        self.metrics.in_flight.set_function(lambda: self._admission.in_flight)

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        fleet, status = self._fleet, 499  # unless something else happens before the client leaves
        record, cause = self.journal.begin(request), ""
        fleet.open_requests += 1
        try:
            if fleet.draining:
                raise RouteError(503, "the load balancer is draining")
            with Upload(fleet.body_budget) as upload:
                body = await read_body(request, fleet.settings.max_body_bytes, upload)
                fields, seed, notes = parse_fields(body), fleet.seeds.getrandbits(63), ResumeLogBuffer(self._allowance)
                size = len(body)
                del body  # so that it is freed with the fields, which refer to it
                interrupt = Interrupt(self._pool.loop)
                outlet = ClientStream(request, partial(upload.waiting_for_client, partial(_give_way, interrupt)))
                case = RequestContext(
                    fleet,
                    self._pool,
                    self.metrics,
                    request,
                    fields,
                    RoutingInput(fields),
                    seed,
                    notes,
                    outlet,
                    record,
                    self._answers,
                )
                relay = RequestRelay(case, self._admission, interrupt, upload)
                self._open[relay] = time.monotonic() + fleet.settings.request_timeout
                try:
                    response, status, cause = await relay.run(size)
                finally:
                    del self._open[relay]
                    notes.clear()
                    self._answers.release(outlet)
                    relay.release_body()
        except RouteError as error:
            response, status, cause = error.response(), error.status, str(error)
        except Exception as error:
            status, cause = 499 if isinstance(error, ConnectionError) else 500, type(error).__name__
            raise
        finally:
            fleet.open_requests -= 1
            self.journal.end(record, status, cause)
        if not response.prepared:
            response.headers[ID_HEADER] = record.id
        if fleet.draining:
            response.force_close()
        return response

    def abort(self, rid: str | None) -> None:
        """Those with this id, or all."""
        for relay in self._open:
            relay.abort(rid)

    def close(self) -> None:
        for relay in self._open:
            relay.interrupt.fire(RouteError(503, "the load balancer is stopping"))
        self._timer.cancel()
        self._pool.close()

    def _expire(self) -> None:
        now, seconds = time.monotonic(), self._fleet.settings.request_timeout
        for relay, deadline in self._open.items():
            if deadline > now:
                seconds = deadline - now
                break
            relay.interrupt.fire(RouteError(504, f"the request did not finish within its deadline of {seconds:g} s"))
        self._timer = self._pool.loop.call_later(max(seconds, 0.01), self._expire)


class RequestRelay:
    def __init__(self, case: RequestContext, admission: AdmissionQueue, interrupt: Interrupt, upload: Upload) -> None:
        self.interrupt = interrupt
        self._case, self._admission, self._upload = case, admission, upload
        self._attempt: RelayAttempt | None = None
        self._aborted: RouteError | None = None
        self._unaborted: set[str] | None = None  # the ids of its prompts, once they are needed

    async def run(self, size: int) -> tuple[web.StreamResponse, int, str]:
        """With the status and any cause of the outcome, even where a stream's header had to say 200."""
        case, result = self._case, None
        try:
            async with self.interrupt:
                if not case.fleet.placer.can_serve(case.job.model):
                    with self._admission.lobby(size):
                        await case.fleet.placer.wait_for_group(case.job.model)
                if not self._admission.enter():
                    await self._admission.wait(case.fields, size)
                try:
                    result = await self._try()
                finally:
                    self._admission.leave()
                self.release_body()
                return await case.outlet.finish(*result), 200, ""
        except RouteError as error:
            # Its frames refer to it, and that cycle would keep the body until the next collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            self.release_body()
            if result is None:
                return await case.outlet.fail(error), error.status, str(error)
            case.outlet.abort()  # it has not read the end of its answer in time
            return error.response(), error.status, str(error)

    def release_body(self) -> None:
        """Once no further attempt can need it. The client may take much longer to read its answer."""
        self._case.fields.clear()  # a failed attempt may refer to them until the next collection
        self._upload.release()

    def abort(self, rid: str | None) -> None:
        """A worker that has the prompt ends it, in the shape of its route. The rest of a batch then goes on."""
        if rid is not None:
            self._unaborted = left = _rids(self._case.fields) if self._unaborted is None else self._unaborted
            if rid not in left:
                return
            left.remove(rid)
            if left and self._attempt is not None:
                return
        self._aborted = RouteError(499, "the request was aborted while no worker had it")
        self._case.pool.loop.call_later(ABORT_SECONDS if self._attempt else 0, self.interrupt.fire, self._aborted)

    async def _try(self) -> Completed:
        case, retries = self._case, None
        placement = case.fleet.place(case.job) or await case.fleet.wait_to_place(case.job)
        prefill = placement.prefill
        try:
            while True:
                outcome, used = await self._send(placement, prefill)
                pair = prefill if used is placement else None, used.decode
                if isinstance(outcome, Completed):
                    return outcome
                if isinstance(outcome, Placement):
                    placement, prefill = outcome, outcome.prefill
                elif isinstance(outcome, Outgrown):
                    placement = await case.fleet.wait_to_place(case.job)
                    prefill = placement.prefill
                else:
                    retries = retries or RetryPolicy(case.job, case.fleet.settings.attempts)
                    await self._judge(retries, outcome, pair, used.down_counts)
                    placement = await self._place_again(retries)
                    prefill = await self._choose_prefill(retries, outcome, placement)
                if self._aborted is not None:
                    raise self._aborted
        finally:
            placement.close()

    async def _send(self, placement: Placement, prefill: Worker | None) -> tuple[AttemptOutcome, Placement]:
        """With where it was last. Sends once more, on new connections, if a kept one turns out to have been closed."""
        case, stale = self._case, None
        case.outlet.headers = {ID_HEADER: case.record.id, **case.request.get(CORS_HEADERS, {})}
        if prefill is None:
            case.outlet.headers[FALLBACK_HEADER] = placement.decode.role
            case.metrics.fallbacks.labels(placement.decode.role).inc()
        while True:
            attempt = self._attempt = RelayAttempt(case, placement)
            try:
                attempt.start(prefill, fresh=stale is not None)
                outcome = await attempt.outcome
            except BaseException:
                attempt.abandon()
                raise
            finally:
                self._attempt = None
            if isinstance(outcome, LegFailure):
                case.record.left("reconnected" if outcome.kind is FailureKind.STALE_CONNECTION else outcome.cause)
            if not isinstance(outcome, LegFailure) or outcome.kind is not FailureKind.STALE_CONNECTION or self._aborted:
                break
            stale = outcome
        attempt.placement.close()
        if stale and isinstance(outcome, LegFailure) and outcome.worker is stale.worker and outcome.down_status:
            outcome = stale._replace(
                kind=FailureKind.WORKER_LOST, down_status=outcome.down_status
            )  # it was not the connection that had ended
        return outcome, attempt.placement

    async def _judge(self, retries: RetryPolicy, failure: LegFailure, pair: Pair, lapses: dict[Worker, int]) -> None:
        """Raises unless the request is to go on."""
        case, error = self._case, failure.error
        case.metrics.failed_attempts.labels(failure.cause).inc()
        if failure.kind is FailureKind.FINAL:
            raise error
        level = logging.DEBUG if error.status == 429 else logging.WARNING
        log.log(level, "an attempt failed: %s", error, extra={"request_id": case.record.id})
        if failure.down_status:
            failure.worker.set_status(failure.down_status)  # until its health check says otherwise
        for worker in pair if failure.kind is FailureKind.UNKNOWN else [failure.worker] if failure.down_status else []:
            if worker is not None:
                case.fleet.probe_soon(worker)
        if case.notes.dropped:
            raise RouteError(error.status, f"{error}, and the answer is too long to be continued on another worker")
        if self._aborted or (case.outlet.stream is not None and not case.notes.lines):
            raise error
        case.update_job()
        retries.record(failure, pair, lapses, case.notes.advanced())
        if error.status != 429:
            await case.fleet.wait_until_probed(retries.in_doubt)
        retries.judge(failure)

    async def _place_again(self, retries: RetryPolicy) -> Placement:
        fleet, job = self._case.fleet, self._case.job
        try:
            return fleet.place(job) or await fleet.wait_to_place(job)
        except RouteError as shortage:
            if (cause := retries.cause) is None:
                raise
            raise RouteError(503, f"{cause}; then {shortage}") from shortage

    async def _choose_prefill(self, retries: RetryPolicy, last: LegFailure, placement: Placement) -> Worker | None:
        """A decode worker that cannot reach its prefill worker does without, as if there were none."""
        case, prefill = self._case, placement.prefill
        if retries.cut_off and not case.fleet.settings.strict_roles:
            placement.end_prefill()
            prefill = None
        if delay := retries.delay((prefill, placement.decode), last, begun=bool(case.notes.lines)):
            await asyncio.sleep(delay)
        (case.metrics.failovers if case.notes.lines else case.metrics.retries).inc()
        return prefill


def _give_way(interrupt: Interrupt) -> None:
    cause = f"the answer was not read for {UNREAD_SECONDS:g} s, and other requests needed the memory of its body"
    interrupt.fire(RouteError(429, cause))


def _rids(fields: dict[str, msgspec.Raw]) -> set[str]:
    try:
        own = msgspec.json.decode(fields.get("rid", b"[]"), type=str | list[str])
    except MALFORMED:
        return set()
    return {own} if isinstance(own, str) else set(own)
