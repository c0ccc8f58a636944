"""Errors, in the shape that workers give them."""

import msgspec
from aiohttp import web


class RouteError(Exception):
    def __init__(self, status: int, message: str, body: bytes | None = None) -> None:
        """`body` is a worker's own answer, to be passed on as it is."""
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": status}
        self.status = status
        self.body = body or msgspec.json.encode({"error": error, "object": "error", **error})

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type="application/json")


def describe(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
