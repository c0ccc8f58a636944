"""One HTTP request for text, from its body to the answer that is ready to run."""

from contextlib import suppress
from functools import partial

from fastapi import Request, Response

from pdserve.api import resuming
from pdserve.api.access import BODY
from pdserve.api.answer import Answer
from pdserve.api.bodies import Routing
from pdserve.api.caller import Caller
from pdserve.api.dialect import Dialect, aside, refusal
from pdserve.api.limits import check_shape
from pdserve.api.notes import Past
from pdserve.api.parsing import parse, parse_bootstrap, refuse_unsupported
from pdserve.api.service import Service
from pdserve.api.visit import Observer, Visit
from pdserve.errors import RequestError

INLINE_BYTES = 1 << 16  # a larger body is read on a thread
INLINE_OBJECTS = 64  # and so is one with more objects, since a chat template takes its time for each message


def take_body(request: Request) -> bytearray:
    """What `Admit` has read. It can be taken once, so that it is freed when its reader is done."""
    body: bytearray = request.scope.pop(BODY)
    return body


async def begin(service: Service, observer: Observer, request: Request, kind: type[Dialect]) -> Response:
    caller = Caller.of(service.engine.role, request.headers, switched=bool(service.engine.switched.times))
    routing, prompts = Routing(), 1
    visit = Visit(observer, caller, request.scope["path"], request.headers)
    raw = take_body(request)
    if size := caller.notes_bytes:
        notes, raw = bytes(memoryview(raw)[:size]), raw[size:]
        caller.past = await aside(size > INLINE_BYTES, partial(Past.read, notes))

    def understand() -> Dialect:
        nonlocal routing
        check_shape(raw, service.limits.context_length)
        refuse_unsupported(routing := parse(raw, Routing))
        (dialect := kind(service, routing, caller)).read(raw)
        return dialect

    try:
        if (crossing := caller.past.crossing) is not None and crossing.name in service.expected:
            dialect, choices = service.expected.pop(crossing.name)
            dialect.caller = caller
        else:
            is_large = len(raw) > INLINE_BYTES or raw.count(b"{") > INLINE_OBJECTS
            dialect = await aside(is_large, understand)
            prompts = len(dialect.wishes)
            service.require_room(caller)
            choices = await service.admit(dialect.wishes, routing, parse_bootstrap(raw), caller)
        if caller.notes_bytes:
            await resuming.resume(dialect, choices, parse_bootstrap(raw))
        service.require_room(caller)
    except RequestError as error:
        with suppress(RequestError):
            service.reject(parse_bootstrap(raw), prompts, caller, error.failure)
        visit.settled(error.failure)
        visit.end()
        (response := refusal(error.failure, routing, caller)).headers.update(visit.headers())
        return response
    visit.admitted(choices)
    return Answer(dialect, choices, visit)
