"""Reads and parses request bodies, at a cost in memory and time that a client cannot choose."""

import itertools
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.errors import MALFORMED_JSON, RouteError
from router.guards.refusal import RefusedError
from router.guards.uploads import BodyBudget, Upload, check_size
from router.protocol.surrogates import replace_lone_surrogates

T = TypeVar("T")

MAX_FIELDS = 1000
SMALL_BODY_BYTES = 64 << 10  # the limit on every route that takes no prompt
RESERVED_PREFIXES = ("bootstrap_", "resume", "disagg_")  # of fields that only a balancer may send

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


async def read_body(request: web.BaseRequest, limit: int, upload: Upload) -> memoryview:
    """Reads a body of at most `limit` bytes, which counts against the memory budget through `upload`."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RouteError(415, "compressed bodies are not supported. Send it without a Content-Encoding.")
    try:
        body = await _receive(request, limit, upload)
    except RefusedError as error:
        raise RouteError(error.status, str(error)) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise RouteError(400, "the body ended early, or its chunks are malformed") from error
    if body.startswith(BOM_UTF8):
        return memoryview(body)[len(BOM_UTF8) :]
    return memoryview(body)


async def _receive(request: web.BaseRequest, limit: int, upload: Upload) -> bytes | bytearray:
    if request.content.is_eof():  # it came with the headers, as most do
        body = request.content.read_nowait()
        check_size(len(body), limit)
        upload.count_whole(len(body))
        return body
    declared_size = request.content_length or 0
    check_size(declared_size, limit)
    if "expect" in request.headers and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return await upload.receive(request.content.readany, declared_size, limit)


async def read_json(request: web.BaseRequest, schema: type[T], description: str, budget: BodyBudget) -> T:
    """Reads and validates the small body of a route that takes no prompt. `description` names it in the error."""
    with Upload(budget, control=True) as upload:
        body = await read_body(request, SMALL_BODY_BYTES, upload)
    try:
        return msgspec.json.decode(body, type=schema)
    except MALFORMED_JSON as error:
        raise RouteError(400, f"invalid {description}: {error}") from error


def parse_fields(body: memoryview) -> dict[str, msgspec.Raw]:
    """Splits a JSON object into its top-level fields, and drops those that are reserved.

    Each value stays the bytes that the client sent, as a view of `body`. The balancer decodes only the few that it
    needs, and the workers validate the rest.
    """
    try:
        fields = _decode_repairing(body)
    except RecursionError as error:
        raise RouteError(400, "the body's JSON is nested too deeply") from error
    except MALFORMED_JSON as error:
        raise RouteError(400, f"the body is not a valid JSON object: {error}") from error
    _check_num_fields(len(fields))
    return {name: value for name, value in fields.items() if not name.startswith(RESERVED_PREFIXES)}


def _decode_repairing(body: memoryview) -> dict[str, msgspec.Raw]:
    """Only a body that does not decode is searched for lone surrogates."""
    decode = _decode_fields if len(body) <= SMALL_BODY_BYTES else _decode_counting_fields
    try:
        return decode(body)
    except msgspec.DecodeError:
        repaired = replace_lone_surrogates(bytes(body))
        if repaired is None:
            raise
    return decode(memoryview(repaired))


class _FieldName(str):
    """A type that msgspec must ask us to make, which lets us stop it at a field too many."""


def _decode_counting_fields(body: memoryview) -> dict[str, msgspec.Raw]:
    """For a large body, which might hold millions of tiny fields."""
    counter = itertools.count(1)

    def make_name(_: type, text: Any) -> _FieldName:
        _check_num_fields(next(counter))
        return _FieldName(text)

    fields = msgspec.json.decode(body, type=dict[_FieldName, msgspec.Raw], dec_hook=make_name)
    return {str(name): value for name, value in fields.items()}


def _check_num_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise RouteError(400, f"the body has more than {MAX_FIELDS:,} fields")
