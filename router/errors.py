"""The error that ends a request, and short descriptions of what went wrong with a worker."""

import os

import msgspec
from aiohttp import ClientConnectionError, ClientConnectorError, ClientPayloadError, web

from router.protocol.apis import Api

CLIENT_CLOSED = 499  # the status that logs and metrics give to a request whose client left, or that was aborted
HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
MALFORMED_JSON = (ValueError, msgspec.DecodeError, RecursionError)  # all that decoding untrusted JSON may raise


class RouteError(Exception):
    """An error for the client."""

    def __init__(self, status: int, message: str, worker_body: bytes | None = None) -> None:
        """`worker_body` is a worker's own answer, to be passed on as it is."""
        super().__init__(message)
        self.status = status
        self.worker_body = worker_body

    def body(self, api: Api) -> bytes:
        message = str(self).encode(errors="replace").decode()  # it may quote bytes of a client's that are not text
        return self.worker_body or api.error_body(self.status, message)

    def response(self, api: Api) -> web.Response:
        headers = HEADERS_BY_STATUS.get(self.status)
        return web.Response(status=self.status, body=self.body(api), headers=headers, content_type="application/json")


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorBody(msgspec.Struct):
    error: _ErrorDetail


def error_message(body: bytes | None) -> str:
    """The message in a worker's error body, on one line. Empty if the body is something else."""
    try:
        message = msgspec.json.decode(body or b"", type=_ErrorBody).error.message
    except MALFORMED_JSON:
        return ""
    return " ".join(message[:1000].split())


def describe_client_error(error: BaseException) -> str:
    """Why a call with aiohttp's client failed, in a few words."""
    if isinstance(error, ClientConnectorError):
        code = error.os_error.errno or 0
        reason = os.strerror(code) if code > 0 else error.os_error.strerror
        return f"cannot connect ({reason})"
    if isinstance(error, ClientConnectionError | ClientPayloadError):
        return "the connection broke"
    return " ".join(str(error).split()) or type(error).__name__
