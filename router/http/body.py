"""Reads what clients send, at a cost that they cannot choose."""

import itertools
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.errors import RouteError
from router.guards.refusal import RefusedError
from router.guards.uploads import BodyBudget, Upload, check_size

T = TypeVar("T")

MAX_FIELDS = 1000
SMALL_BODY_BYTES = 64 << 10  # on every route that takes no prompt
RESERVED = ("bootstrap_", "resume", "disagg_")  # fields that only a balancer may send
SMALL_BODY = web.RequestKey("small body", memoryview)  # kept for a route that has two readers
MALFORMED = (ValueError, msgspec.DecodeError)

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Name(str):
    """A type that msgspec must ask us to make, which lets us stop it at a field too many."""


async def read_body(request: web.BaseRequest, limit: int, upload: Upload) -> memoryview:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RouteError(415, "compressed bodies are not supported. Send it without a Content-Encoding.")
    try:
        body = await _receive(request, limit, upload)
    except RefusedError as error:
        raise RouteError(error.status, str(error)) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise RouteError(400, "the body ended early, or its chunks are malformed") from error
    return memoryview(body)[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else memoryview(body)


async def _receive(request: web.BaseRequest, limit: int, upload: Upload) -> bytes | bytearray:
    if request.content.is_eof():  # it came with the headers, as most do
        body = request.content.read_nowait()
        check_size(len(body), limit)
        upload.count_whole(len(body))
        return body
    check_size(declared := request.content_length or 0, limit)
    if "expect" in request.headers and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return await upload.receive(request.content.readany, declared, limit)


async def read_json(request: web.BaseRequest, kind: type[T], what: str, budget: BodyBudget) -> T:
    if SMALL_BODY not in request:
        with Upload(budget, control=True) as upload:
            request[SMALL_BODY] = await read_body(request, SMALL_BODY_BYTES, upload)
    try:
        return msgspec.json.decode(request[SMALL_BODY], type=kind)
    except (*MALFORMED, RecursionError) as error:
        raise RouteError(400, f"invalid {what}: {error}") from error


def parse_fields(body: memoryview) -> dict[str, msgspec.Raw]:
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
    if count > MAX_FIELDS:
        raise RouteError(400, f"the body has more than {MAX_FIELDS:,} fields")
