"""Errors, in the shape that workers give them."""

import os

import msgspec
from aiohttp import ClientConnectionError, ClientConnectorError, ClientPayloadError, web

HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class RouteError(Exception):
    def __init__(self, status: int, message: str, body: bytes | None = None) -> None:
        """`body` is a worker's own answer, to be passed on as it is."""
        super().__init__(message)
        message = message.encode(errors="replace").decode()  # it may quote bytes of a client's that are not text
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": status}
        self.status = status
        self.body = body or msgspec.json.encode({"error": error, "object": "error", **error})

    def response(self) -> web.Response:
        headers = HEADERS.get(self.status)
        return web.Response(status=self.status, body=self.body, headers=headers, content_type="application/json")


class _Message(msgspec.Struct):
    message: str


class _Error(msgspec.Struct):
    error: _Message


def error_message(body: bytes | None) -> str:
    """Of a worker's error, on one line."""
    try:
        return " ".join(msgspec.json.decode(body or b"", type=_Error).error.message[:1000].split())
    except (ValueError, msgspec.DecodeError, RecursionError):
        return ""


def describe_client_error(error: BaseException) -> str:
    if isinstance(error, ClientConnectorError):
        code = error.os_error.errno or 0
        return f"cannot connect ({os.strerror(code) if code > 0 else error.os_error.strerror})"
    if isinstance(error, ClientConnectionError | ClientPayloadError):
        return "the connection broke"
    return " ".join(str(error).split()) or type(error).__name__
