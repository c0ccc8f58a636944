"""Reads what clients send, at a cost that they cannot choose."""

import asyncio
import itertools
from typing import Any, TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.errors import RouteError

T = TypeVar("T")

MOST_FIELDS = 1000
SMALL_BODY_BYTES = 64 << 10  # on every route that takes no prompt
UPLOAD_BYTES = 1 << 30
STALL_SECONDS = 60
RESERVED = ("bootstrap_", "resume", "disagg_")  # fields that only a balancer may send
SMALL_BODY = web.RequestKey("small body", memoryview)  # kept for a route that has two readers
MALFORMED = (ValueError, msgspec.DecodeError)

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Name(str):
    """A type that msgspec must ask us to make, which lets us stop it at a field too many."""


class Uploads:
    """Bodies of which more is to come."""

    def __init__(self) -> None:
        self._bytes = 0

    async def more(self, request: web.BaseRequest, held: int) -> bytes:
        if held > SMALL_BODY_BYTES and self._bytes + held > UPLOAD_BYTES:
            raise RouteError(429, "the load balancer is receiving too many large bodies. Try again later.")
        self._bytes += held
        try:
            async with asyncio.timeout(STALL_SECONDS):
                return await request.content.readany()
        finally:
            self._bytes -= held


async def read(request: web.BaseRequest, limit: int, uploads: Uploads) -> memoryview:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RouteError(415, "compressed bodies are not supported. Send it without a Content-Encoding.")
    try:
        body = request.content.read_nowait() if request.content.is_eof() else await _rest(request, limit, uploads)
    except TimeoutError:
        raise RouteError(408, f"nothing more of the body came for {STALL_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise RouteError(400, "the body ended early, or its chunks are malformed") from error
    _check_size(len(body), limit)
    return memoryview(body.removeprefix(b"\xef\xbb\xbf"))


async def _rest(request: web.BaseRequest, limit: int, uploads: Uploads) -> bytes:
    _check_size(request.content_length or 0, limit)
    if "expect" in request.headers and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while not request.content.at_eof():
        body += request.content.read_nowait() or await uploads.more(request, len(body))
        _check_size(len(body), limit)
    return bytes(body)


async def read_as(request: web.BaseRequest, kind: type[T], what: str) -> T:
    if SMALL_BODY not in request:
        request[SMALL_BODY] = await read(request, SMALL_BODY_BYTES, Uploads())
    try:
        return msgspec.json.decode(request[SMALL_BODY], type=kind)
    except (*MALFORMED, RecursionError) as error:
        raise RouteError(400, f"invalid {what}: {error}") from error


def fields_of(body: memoryview) -> dict[str, msgspec.Raw]:
    """The top level, less what is reserved. Values are skipped over and not built; the workers check them."""
    try:
        fields = _decode_fields(body) if len(body) <= SMALL_BODY_BYTES else _counted_fields(body)
    except RecursionError as error:
        raise RouteError(400, "the body's JSON is nested too deeply") from error
    except MALFORMED as error:
        raise RouteError(400, f"the body is not a valid JSON object: {error}") from error
    _check_count(len(fields))
    return {name: value for name, value in fields.items() if not name.startswith(RESERVED)}


def _counted_fields(body: memoryview) -> dict[str, msgspec.Raw]:
    count = itertools.count(1)

    def name(_: type, text: Any) -> _Name:
        _check_count(next(count))
        return _Name(text)

    fields = msgspec.json.decode(body, type=dict[_Name, msgspec.Raw], dec_hook=name)
    return {str(name): value for name, value in fields.items()}


def _check_count(count: int) -> None:
    if count > MOST_FIELDS:
        raise RouteError(400, f"the body has more than {MOST_FIELDS:,} fields")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RouteError(413, f"the body is larger than the limit of {limit:,} bytes")
