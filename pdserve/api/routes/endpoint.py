"""One HTTP request for text, from its body to the answer that is ready to run."""

from contextlib import suppress
from functools import partial

from fastapi import Request, Response

from pdserve.api.failover import resume
from pdserve.api.failover.resume_log import ResumeState
from pdserve.api.input.bodies import CommonFields
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.limits import check_shape
from pdserve.api.input.parsing import parse, parse_bootstrap, refuse_unsupported
from pdserve.api.input.processor import InputProcessor
from pdserve.api.middleware import BODY_KEY
from pdserve.api.output.request_stats import RequestStats, WorkerTelemetry
from pdserve.api.routes.base import RouteHandler, maybe_in_thread, refusal
from pdserve.api.routes.response import GenerateResponse
from pdserve.errors import RequestError

INLINE_BYTES = 1 << 16  # a larger body is read on a thread
INLINE_OBJECTS = 64  # and so is one with more objects, since a chat template takes its time for each message


def take_body(request: Request) -> bytearray:
    """What `Admit` has read. It can be taken once, so that it is freed when its reader is done."""
    body: bytearray = request.scope.pop(BODY_KEY)
    return body


async def handle_generate(
    service: InputProcessor, observer: WorkerTelemetry, request: Request, kind: type[RouteHandler]
) -> Response:
    caller = RouterHeaders.of(service.engine.role, request.headers, switched=bool(service.engine.role_switches.times))
    routing, prompts = CommonFields(), 1
    visit = RequestStats(observer, caller, request.scope["path"], request.headers)
    raw = take_body(request)
    if size := caller.resume_log_bytes:
        notes, raw = bytes(memoryview(raw)[:size]), raw[size:]
        caller.past = await maybe_in_thread(size > INLINE_BYTES, partial(ResumeState.read, notes))

    def understand() -> RouteHandler:
        nonlocal routing
        check_shape(raw, service.limits.context_length)
        refuse_unsupported(routing := parse(raw, CommonFields))
        (dialect := kind(service, routing, caller)).read(raw)
        return dialect

    try:
        if (crossing := caller.past.crossing) is not None and crossing.name in service.expected:
            dialect, choices = service.expected.pop(crossing.name)
            dialect.headers = caller
        else:
            is_large = len(raw) > INLINE_BYTES or raw.count(b"{") > INLINE_OBJECTS
            dialect = await maybe_in_thread(is_large, understand)
            prompts = len(dialect.inputs)
            service.require_room(caller)
            choices = await service.admit(dialect.inputs, routing, parse_bootstrap(raw), caller)
        if caller.resume_log_bytes:
            await resume.resume(dialect, choices, parse_bootstrap(raw))
        service.require_room(caller)
    except RequestError as error:
        with suppress(RequestError):
            service.reject(parse_bootstrap(raw), prompts, caller, error.failure)
        visit.settled(error.failure)
        visit.end()
        (response := refusal(error.failure, routing, caller)).headers.update(visit.headers())
        return response
    visit.admitted(choices)
    return GenerateResponse(dialect, choices, visit)
