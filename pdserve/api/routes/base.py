"""What a route supplies to an exchange, and the shapes that all routes share."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from fastapi import Response

from pdserve.api.input.bodies import CommonFields
from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.processor import InputProcessor
from pdserve.api.input.validation import GenerateInput
from pdserve.api.output.choice import Choice
from pdserve.errors import Failure

DONE = b"data: [DONE]\n\n"
RETRY_AFTER = {"retry-after": "1"}

Result = TypeVar("Result")


class RouteHandler(ABC):
    """How a route spells its requests and answers."""

    inputs: list[GenerateInput]
    is_cumulative = False  # each event holds all that came before

    def __init__(self, service: InputProcessor, routing: CommonFields, caller: RouterHeaders) -> None:
        self.service, self.common, self.headers = service, routing, caller
        self.begun = next(iter(caller.past.prompts.values()), None)  # on another worker
        self.created = int(time.time()) if self.begun is None else self.begun.created

    @abstractmethod
    def read(self, raw: bytearray) -> None:
        """Sets `wishes`."""

    @abstractmethod
    def full_response(self, choices: list[Choice]) -> Any:
        """An iterator may stand for its list of choices, so that only one of them is in memory as JSON at a time."""

    @abstractmethod
    def stream_event(self, choice: Choice, choices: list[Choice]) -> Any: ...

    def closing_events(self, choices: list[Choice]) -> Iterable[Any]:
        return ()

    def repeated_bytes(self, choice: Choice) -> int:
        """What its next event would repeat of the earlier ones."""
        return 0


def json_parts(value: Any) -> Iterator[bytes]:
    """Its JSON in parts. It may be an iterator, or a dict with some, whose items are encoded as they are needed."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(map(msgspec.json.encode, value)):
            yield b"," if index else b""
            yield item
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", msgspec.json.encode(name))
            yield from json_parts(item)
        yield b"}"
    else:
        yield msgspec.json.encode(value)


def encoded(value: Any) -> msgspec.Raw:
    """A large answer is encoded in parts, since one long call would hold the GIL, and its objects much memory."""
    return msgspec.Raw(msgspec.json.encode(value))


def error_body(failure: Failure) -> bytes:
    """OpenAI's clients read the nested form and SGLang's the flat one, so both are here."""
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
    return msgspec.json.encode({"error": error, "object": "error", **error})


def error_response(failure: Failure, headers: dict[str, str] | None = None) -> Response:
    headers = RETRY_AFTER if failure.status == 429 else headers
    return Response(error_body(failure), failure.status, headers, media_type="application/json")


def error_events(failure: Failure) -> bytes:
    return b"data: %b\n\n%b" % (error_body(failure), DONE)


def refusal(failure: Failure, routing: CommonFields, caller: RouterHeaders) -> Response:
    """SGLang's mini-lb relays a stream under a 200 of its own, and its clients see nothing that is not an event."""
    if routing.stream and caller.role != "colocated" and not caller.is_our_balancer:
        headers = RETRY_AFTER if failure.status == 429 else None
        response = Response(error_events(failure), failure.status, headers, media_type="text/event-stream")
        del response.headers["content-length"]  # the Rust router would cut its own, longer body to it
        return response
    return error_response(failure)


async def maybe_in_thread(large: bool, work: Callable[[], Result]) -> Result:
    """Large work goes to a thread, so that streams keep flowing."""
    return await asyncio.to_thread(work) if large else work()
