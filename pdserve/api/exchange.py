"""One HTTP request for text, from its body to its last event. Each route supplies a `Dialect`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from pdserve.api.admission import Wish
from pdserve.api.bodies import Bootstrap, parse
from pdserve.api.service import Choice, Service
from pdserve.errors import Failure, RequestError

MAX_BODY_BYTES = 32 << 20
DONE = b"data: [DONE]\n\n"


class Dialect(ABC):
    """How a route spells its requests and answers."""

    stream: bool
    wishes: list[Wish]

    @abstractmethod
    def whole(self, choices: list[Choice]) -> Any: ...

    @abstractmethod
    def event(self, choice: Choice, choices: list[Choice]) -> Any: ...

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        return ()


def error_body(failure: Failure) -> bytes:
    """OpenAI's clients read the nested form and SGLang's the flat one, so both are here."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
    return msgspec.json.encode({"error": error, "object": "error", **error})


def error_response(failure: Failure) -> Response:
    return Response(error_body(failure), failure.status, media_type="application/json")


async def _read_body(request: Request) -> bytes:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413)
    return bytes(raw)


async def begin(service: Service, request: Request, dialect: Callable[[Service, bytes], Dialect]) -> Response:
    raw = await _read_body(request)
    bootstrap, prompts = parse(raw, Bootstrap), 1
    try:
        spoken = dialect(service, raw)
        prompts = len(spoken.wishes)
        choices = await service.admit(spoken.wishes, bootstrap, request.headers.get("x-pdserve-seed"))
    except RequestError as error:
        service.reject(bootstrap, prompts, error.failure)
        raise
    return Answer(service, spoken, choices, "x-pdserve-token-ids" in request.headers)


class Answer(Response):
    """Sends no status before there is a result, and stops the work when the client leaves."""

    def __init__(self, service: Service, dialect: Dialect, choices: list[Choice], with_ids: bool) -> None:
        super().__init__()
        self._service, self._dialect, self._choices, self._with_ids = service, dialect, choices, with_ids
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
        dialect, choices = self._dialect, self._choices
        try:
            async with aclosing(self._service.generate(choices)) as progress:
                async for choice in progress:
                    if dialect.stream:
                        # Our router asks for the ids, in a line that it can take off without parsing JSON.
                        ids = (
                            b":%d %d\n" % (choice.index, choice.tokens[-1].id)
                            if self._with_ids and choice.tokens
                            else b""
                        )
                        await self._stream(send, ids + _event(dialect.event(choice, choices)))
        except RequestError as error:
            if self._streaming:
                await self._stream(send, b"data: " + error_body(error.failure) + b"\n\n" + DONE, more=False)
            else:
                await error_response(error.failure)(scope, receive, send)
            return
        if dialect.stream:
            await self._stream(send, b"".join(map(_event, dialect.closing_events(choices))) + DONE, more=False)
        else:
            await Response(msgspec.json.encode(dialect.whole(choices)), media_type="application/json")(
                scope, receive, send
            )

    async def _stream(self, send: Send, data: bytes, *, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": more})


def _event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
