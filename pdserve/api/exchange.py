"""One HTTP request for text, from its body to its last event. Each route supplies a `Dialect`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pdserve.api.admission import Wish
from pdserve.api.bodies import Routing
from pdserve.api.choice import Choice
from pdserve.api.limits import MAX_BODY_BYTES, check_shape
from pdserve.api.parsing import parse, parse_bootstrap, refuse_unsupported
from pdserve.api.service import Service
from pdserve.errors import Failure, RequestError
from pdserve.sampling.params import SCORE

DONE = b"data: [DONE]\n\n"
INLINE_BYTES = 1 << 16  # a larger body is read on a thread, so that streams keep flowing
INLINE_LOGPROBS = 1000  # and more of these are written on one
BACKLOG_STEPS = 64  # a reader that is this far behind gets several tokens in an event

Result = TypeVar("Result")


class Dialect(ABC):
    """How a route spells its requests and answers."""

    wishes: list[Wish]

    def __init__(self, service: Service, routing: Routing, alone: bool) -> None:
        """`alone`: our router is asking, and passes on the decode worker's answer as it is."""
        self.service, self.routing, self.alone = service, routing, alone

    @abstractmethod
    def read(self, raw: bytearray) -> None:
        """Sets `wishes`."""

    @abstractmethod
    def whole(self, choices: list[Choice]) -> Any: ...

    @abstractmethod
    def event(self, choice: Choice, choices: list[Choice]) -> Any: ...

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        return ()


def encoded(value: Any) -> msgspec.Raw:
    """A large answer is encoded in parts, since one long call would hold the GIL, and its objects much memory."""
    return msgspec.Raw(msgspec.json.encode(value))


def error_body(failure: Failure) -> bytes:
    """OpenAI's clients read the nested form and SGLang's the flat one, so both are here."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
    return msgspec.json.encode({"error": error, "object": "error", **error})


def error_response(failure: Failure, headers: dict[str, str] | None = None) -> Response:
    return Response(error_body(failure), failure.status, headers, media_type="application/json")


async def read_body(request: Request, most: int = MAX_BODY_BYTES) -> bytearray:
    raw, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= most:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > most:
                break
    if max(declared, len(raw)) > most:
        raise RequestError(f"the body is larger than {most >> 20} MiB", 413)
    return raw


async def begin(service: Service, request: Request, kind: type[Dialect]) -> Response:
    raw, headers, prompts = await read_body(request), request.headers, 1
    routing, alone = Routing(), "x-pdserve-whole" in headers

    def understand() -> Dialect:
        nonlocal routing
        check_shape(raw, service.limits.context_length)
        refuse_unsupported(routing := parse(raw, Routing))
        (dialect := kind(service, routing, alone)).read(raw)
        return dialect

    try:
        dialect = await _aside(len(raw) > INLINE_BYTES, understand)
        prompts = len(dialect.wishes)
        seed = headers.get("x-pdserve-seed")
        choices = await service.admit(dialect.wishes, dialect.routing, parse_bootstrap(raw), seed)
    except RequestError as error:
        with suppress(RequestError):
            service.reject(parse_bootstrap(raw), prompts, error.failure)
        return _failed(error.failure, service, routing, alone)
    return Answer(dialect, choices, "x-pdserve-token-ids" in headers)


class Answer(Response):
    """Sends no status before there is a result, and stops the work when the client leaves."""

    def __init__(self, dialect: Dialect, choices: list[Choice], with_ids: bool) -> None:
        super().__init__()
        self._dialect, self._choices, self._with_ids = dialect, choices, with_ids
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, choices, stream = self._dialect, self._choices, self._dialect.routing.stream
        try:
            async with aclosing(dialect.service.generate(choices)) as progress:
                async for choice, backlog in progress:
                    if stream and self._is_due(choice, backlog):
                        await self._stream(send, await _aside(_is_large([choice]), partial(self._event, choice)))
        except RequestError as error:
            if self._streaming:
                await self._stream(send, _last_events(error.failure), more=False)
            else:
                await _failed(error.failure, dialect.service, dialect.routing, dialect.alone)(scope, receive, send)
            return
        if stream:
            await self._stream(send, b"".join(map(_framed, dialect.closing_events(choices))) + DONE, more=False)
        else:
            body = await _aside(_is_large(choices), lambda: msgspec.json.encode(dialect.whole(choices)))
            await Response(body, media_type="application/json")(scope, receive, send)

    def _is_due(self, choice: Choice, backlog: int) -> bool:
        interval = choice.prompt.wish.sampling.stream_interval or self._dialect.service.config.stream_interval
        if backlog > BACKLOG_STEPS * len(self._choices):
            interval = max(interval, BACKLOG_STEPS)
        return choice.finish is not None or not choice.told or len(choice.tokens) - choice.told >= interval

    def _event(self, choice: Choice) -> bytes:
        """Our router asks for the ids, in lines that it can take off without parsing JSON."""
        ids = [b":%d %d\n" % (choice.index, token.id) for token in choice.news] if self._with_ids else []
        event = b"".join([*ids, _framed(self._dialect.event(choice, self._choices))])
        choice.mark_told()
        return event

    async def _stream(self, send: Send, data: bytes, *, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": more})


def _failed(failure: Failure, service: Service, routing: Routing, alone: bool) -> Response:
    """SGLang's mini-lb relays a stream under a 200 of its own, and its clients see nothing that is not an event."""
    if routing.stream and service.config.role != "colocated" and not alone:
        response = Response(_last_events(failure), failure.status, media_type="text/event-stream")
        del response.headers["content-length"]  # the Rust router would cut its own, longer body to it
        return response
    return error_response(failure)


def _last_events(failure: Failure) -> bytes:
    return b"data: %b\n\n%b" % (error_body(failure), DONE)


def _framed(content: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def _is_large(choices: list[Choice]) -> bool:
    def logprobs(choice: Choice) -> int:
        scores = 0 if choice.told else len(choice.prompt.receipt.scores) // SCORE.size
        return scores + (len(choice.tokens) - choice.told) * choice.prompt.request.params.score_width

    return sum(map(logprobs, choices)) > INLINE_LOGPROBS


async def _aside(large: bool, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if large else work()
