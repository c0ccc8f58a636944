"""A client's request from start to end: its body, its admission, its attempts and its deadline."""

import asyncio
import logging
import random
import time
from functools import partial

import msgspec
from aiohttp import web

from router.errors import CLIENT_CLOSED, MALFORMED_JSON, RouteError
from router.guards.uploads import UNREAD_SECONDS, Upload
from router.http.body import parse_fields, read_body
from router.http.client_stream import ClientStream
from router.http.server import CORS_HEADERS
from router.http.worker_client import ConnectionPool
from router.interrupt import Interrupt
from router.policy.placement import Placement, RoutingInput, WorkerPair
from router.protocol.apis import RESPONSES_PATH, api_of
from router.protocol.errors import OVERLOADED
from router.protocol.headers import REQUEST_ID_HEADER
from router.proxy.admission import AdmissionQueue
from router.proxy.attempt import AttemptOutcome, Completed, RelayAttempt, RequestContext, Requeued
from router.proxy.leg import FailureKind, LegFailure
from router.proxy.response_budget import ResponseBudget
from router.proxy.resume_log import ResumeLogBudget, ResumeLogBuffer
from router.proxy.retries import FailedAttempt, RetryPolicy
from router.proxy.stored_responses import continue_conversation, keep_response
from router.state import RouterState
from router.telemetry.record import RequestRecord
from router.workers.worker import Worker

log = logging.getLogger(__name__)

FALLBACK_HEADER = "x-pdserve-fallback"  # tells the client the role of a worker that did the whole request
ABORT_SECONDS = 2.0  # for a worker to end an aborted request. One that is still reading it has not heard its id.


class RequestProxy:
    """The handler of the routes that generate. It runs a `RequestRelay` for each request, and ends overdue ones."""

    def __init__(self, state: RouterState) -> None:
        self._state = state
        self._loop = asyncio.get_running_loop()
        self._pool = ConnectionPool()
        self._admission = AdmissionQueue(state.registry.model_index, state.settings)
        self._resume_log_budget = ResumeLogBudget()
        self._response_budget = ResponseBudget()
        self._seeds = random.Random(state.settings.random_seed)
        # Every request has the same timeout, so these are in order, and one timer does for all.
        self._deadlines: dict[RequestRelay, float] = {}
        self._deadline_timer = self._loop.call_later(state.settings.request_timeout, self._end_overdue_requests)
        state.metrics.queued.set_function(lambda: len(self._admission.queue))
        state.metrics.in_flight.set_function(lambda: self._admission.num_in_flight)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Serves one request, and records how it ended."""
        state = self._state
        record = state.request_log.begin(request)
        try:
            if state.draining:
                raise RouteError(503, "the load balancer is draining")
            with Upload(state.body_budget) as upload:
                response = await self._read_and_relay(request, record, upload)
        except RouteError as error:
            record.set_error(error)
            response = error.response(api_of(request.path))
        except Exception as error:
            record.status = CLIENT_CLOSED if isinstance(error, ConnectionError) else 500
            record.error = type(error).__name__
            raise
        finally:
            state.request_log.end(record)
        if not response.prepared:
            response.headers[REQUEST_ID_HEADER] = record.id
        if state.draining:
            response.force_close()
        return response

    async def _read_and_relay(
        self, request: web.BaseRequest, record: RequestRecord, upload: Upload
    ) -> web.StreamResponse:
        settings = self._state.settings
        body = await read_body(request, settings.max_body_bytes, upload)
        body_size = len(body)
        fields = parse_fields(body)
        del body  # so that it is freed with the fields, which refer to it
        turn_to_store = None
        if request.path == RESPONSES_PATH:
            turn_to_store = continue_conversation(self._state, fields, upload)
            body_size = sum(map(len, fields.values()))

        # While the client does not read, the request may be ended to free its body's memory for others.
        interrupt = Interrupt(self._loop)
        while_client_is_behind = partial(upload.waiting_for_client, partial(_end_unread_request, interrupt))
        context = RequestContext(
            http_request=request,
            fields=fields,
            seed=self._seeds.getrandbits(63),
            routing=RoutingInput(fields),
            resume_log=ResumeLogBuffer(self._resume_log_budget),
            client=ClientStream(request, while_client_is_behind),
            record=record,
            state=self._state,
            loop=self._loop,
            pool=self._pool,
            response_budget=self._response_budget,
            turn_to_store=turn_to_store,
        )
        del turn_to_store  # so that it is freed with the body
        relay = RequestRelay(context, self._admission, interrupt, upload)
        self._deadlines[relay] = time.monotonic() + settings.request_timeout
        try:
            return await relay.run(body_size)
        finally:
            del self._deadlines[relay]
            context.resume_log.clear()
            self._response_budget.release(context.client)
            relay.release_body()

    def abort(self, rid: str | None) -> None:
        """Aborts the requests that have this `rid` in their body, or all of them."""
        for relay in self._deadlines:
            relay.abort(rid)

    def close(self) -> None:
        """Ends the open requests with an error."""
        for relay in self._deadlines:
            relay.interrupt.fail(RouteError(503, "the load balancer is stopping"))
        self._deadline_timer.cancel()
        self._pool.close()

    def _end_overdue_requests(self) -> None:
        now = time.monotonic()
        timeout = self._state.settings.request_timeout
        next_check = timeout
        for relay, deadline in self._deadlines.items():
            if deadline > now:
                next_check = deadline - now
                break
            relay.interrupt.fail(RouteError(504, f"the request did not finish within its deadline of {timeout:g} s"))
        self._deadline_timer = self._loop.call_later(max(next_check, 0.01), self._end_overdue_requests)


class RequestRelay:
    """Takes one request through admission and through attempts, until one completes or no more are allowed."""

    def __init__(
        self, context: RequestContext, admission: AdmissionQueue, interrupt: Interrupt, upload: Upload
    ) -> None:
        self.interrupt = interrupt  # ends `run` from outside
        self._context = context
        self._admission = admission
        self._upload = upload
        self._attempt: RelayAttempt | None = None
        self._abort_error: RouteError | None = None
        self._unaborted_rids: set[str] | None = None  # of its prompts; read at the first abort

    async def run(self, body_size: int) -> web.StreamResponse:
        """Answers the client. The record gets the true status, even where a stream's head had to say 200."""
        context = self._context
        placer = context.state.placer
        completed = None
        try:
            async with self.interrupt:
                if not placer.can_serve(context.routing.model):
                    with self._admission.waiting_for_workers(body_size):
                        await placer.wait_for_workers(context.routing.model)
                if not self._admission.try_enter():
                    await self._admission.wait_to_enter(context.fields, body_size)
                try:
                    completed = await self._attempt_until_completed()
                finally:
                    self._admission.leave()
                if context.turn_to_store is not None:
                    keep_response(context.state, context.turn_to_store, completed.content, streamed=completed.streamed)
                self.release_body()
                response = await context.client.finish(completed.content, completed.streamed)
        except RouteError as error:
            # Its frames refer to it, and that cycle would keep the body until the next collection.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            self.release_body()
            if completed is None:
                response = await context.client.fail(error)
            else:  # the client has not read the end of its answer in time
                context.client.abort()
                response = error.response(context.client.api)
            context.record.set_error(error)
        else:
            context.record.status = 200
        return response

    def release_body(self) -> None:
        """Frees the body once no further attempt can need it. The client may take much longer to read its answer."""
        self._context.fields.clear()  # a failed attempt may refer to them until the next collection
        self._context.turn_to_store = None
        self._upload.release()

    def abort(self, rid: str | None) -> None:
        """Makes sure that the request ends, if it has this `rid` or that is None.

        The workers are told too. One that has the prompt ends it in the shape of its route, and the rest of a batch
        goes on. So this ends the request only if they do not.
        """
        if rid is not None:
            if self._unaborted_rids is None:
                self._unaborted_rids = _rids(self._context.fields)
            if rid not in self._unaborted_rids:
                return
            self._unaborted_rids.remove(rid)
            if self._unaborted_rids and self._attempt is not None:
                return
        self._abort_error = RouteError(CLIENT_CLOSED, "the request was aborted while no worker had it")
        delay = 0 if self._attempt is None else ABORT_SECONDS
        self._context.loop.call_later(delay, self.interrupt.fail, self._abort_error)

    async def _attempt_until_completed(self) -> Completed:
        """Places the request and sends it, as often as it takes. Raises when it is given up."""
        context = self._context
        placer = context.state.placer
        retries: RetryPolicy | None = None  # most requests never need one
        placement = placer.place(context.routing) or await placer.wait_to_place(context.routing)
        prefill = placement.prefill  # a retry may leave it out, if hand-overs keep failing
        try:
            while True:
                outcome, last_placement = await self._run_attempt(placement, prefill)
                if isinstance(outcome, Completed):
                    return outcome
                if isinstance(outcome, Requeued):
                    placement = outcome.placement or await placer.wait_to_place(context.routing)
                    prefill = placement.prefill
                else:
                    migrated = last_placement is not placement
                    pair = (None if migrated else prefill, last_placement.decode)
                    retries = retries or RetryPolicy(context.routing, context.state.settings.attempts)
                    await self._raise_unless_retried(retries, FailedAttempt(outcome, pair, last_placement.down_counts))
                    placement = await self._place_retry(retries)
                    prefill = await self._prepare_retry(retries, outcome, placement)
                if self._abort_error is not None:
                    raise self._abort_error
        finally:
            placement.close()

    async def _run_attempt(self, placement: Placement, prefill: Worker | None) -> tuple[AttemptOutcome, Placement]:
        """Runs one attempt. Returns its outcome, and where the request was by then, as it may have migrated.

        If a kept-alive connection turns out to have been closed, the same workers get it once more on new ones.
        """
        context = self._context
        context.client.headers = {REQUEST_ID_HEADER: context.record.id, **context.http_request.get(CORS_HEADERS, {})}
        if prefill is None:
            context.client.headers[FALLBACK_HEADER] = placement.decode.role
            context.state.metrics.fallbacks.labels(placement.decode.role).inc()

        stale: LegFailure | None = None
        while True:
            attempt = self._attempt = RelayAttempt(context, placement)
            try:
                attempt.start(prefill, new_connections=stale is not None)
                outcome = await attempt.outcome
            except BaseException:
                attempt.abandon()
                raise
            finally:
                self._attempt = None
            if not isinstance(outcome, LegFailure):
                break
            is_stale = outcome.kind is FailureKind.STALE_CONNECTION
            context.record.end_attempt("reconnected" if is_stale else outcome.cause)
            if is_stale and self._abort_error is None:
                stale = outcome
                continue
            if stale is not None and outcome.worker is stale.worker and outcome.down_status:
                # It cannot be reached now, so what had ended was not the connection but the worker.
                outcome = stale._replace(kind=FailureKind.WORKER_LOST, down_status=outcome.down_status)
            break
        attempt.placement.close()
        return outcome, attempt.placement

    # After a failure.

    async def _raise_unless_retried(self, retries: RetryPolicy, failed: FailedAttempt) -> None:
        """Takes note of a failed attempt, and raises the client's error unless the request is to go on."""
        context = self._context
        failure = failed.failure
        error = failure.error
        context.state.metrics.failed_attempts.labels(failure.cause).inc()
        if failure.kind is FailureKind.FINAL:
            raise error
        level = logging.DEBUG if error.status == OVERLOADED else logging.WARNING
        log.log(level, "an attempt failed: %s", error, extra={"request_id": context.record.id})
        self._check_workers(failure, failed.pair)

        if context.resume_log.dropped:
            raise RouteError(error.status, f"{error}, and the answer is too long to be continued on another worker")
        if self._abort_error is not None or not context.can_continue_elsewhere:
            raise error
        context.update_routing()
        retries.record(failed, advanced=context.resume_log.has_advanced())
        if error.status != OVERLOADED:
            await context.state.registry.wait_until_probed(retries.workers_in_doubt)
        retries.raise_if_exhausted(failure)

    def _check_workers(self, failure: LegFailure, pair: WorkerPair) -> None:
        """Has the workers probed that a failure puts in doubt."""
        registry = self._context.state.registry
        if failure.down_status:
            failure.worker.set_status(failure.down_status)  # until its health check says otherwise
            registry.probe_soon(failure.worker)
        if failure.kind is FailureKind.UNKNOWN:
            for worker in filter(None, pair):
                registry.probe_soon(worker)

    async def _place_retry(self, retries: RetryPolicy) -> Placement:
        """Places the request again. If no worker is left for it, the error also says what went wrong first."""
        try:
            return await self._context.state.placer.wait_to_place(self._context.routing)
        except RouteError as shortage:
            cause = retries.root_cause
            if cause is None:
                raise
            raise RouteError(503, f"{cause}; then {shortage}") from shortage

    async def _prepare_retry(self, retries: RetryPolicy, last: LegFailure, placement: Placement) -> Worker | None:
        """Waits out any back-off, and returns the prefill worker to use.

        A decode worker that cannot reach its prefill workers does without, as if there were none.
        """
        context = self._context
        prefill = placement.prefill
        if retries.handovers_exhausted and not context.state.settings.strict_roles:
            placement.end_prefill()
            prefill = None
        resumes = bool(context.resume_log.lines)
        delay = retries.delay_before((prefill, placement.decode), last, resumes=resumes)
        if delay:
            await asyncio.sleep(delay)
        counter = context.state.metrics.failovers if resumes else context.state.metrics.retries
        counter.inc()
        return prefill


def _end_unread_request(interrupt: Interrupt) -> None:
    cause = f"the answer was not read for {UNREAD_SECONDS:g} s, and other requests needed the memory of its body"
    interrupt.fail(RouteError(429, cause))


def _rids(fields: dict[str, msgspec.Raw]) -> set[str]:
    """The ids that the client gave to the prompts of a body."""
    try:
        rids = msgspec.json.decode(fields.get("rid", b"[]"), type=str | list[str])
    except MALFORMED_JSON:
        return set()
    return {rids} if isinstance(rids, str) else set(rids)
