"""Serves a table of routes behind the guards.

It uses aiohttp's low-level server. Its `Application` would answer `Expect: 100-continue`, and so invite the body,
before the key and the size have been checked.
"""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.errors import RouteError
from router.guards.access import KeyRules
from router.guards.origins import OriginRules, preflight_headers
from router.guards.refusal import RefusedError
from router.protocol.apis import api_of, no_such_route

log = logging.getLogger(__name__)

READ_AHEAD_BYTES = 16 << 10  # of a body, after twice which aiohttp stops reading. The budget does not count these.

CORS_HEADERS = web.RequestKey("CORS headers", dict[str, str])
"""Set on a request from a web page of another origin. A handler that sends its own headers must add these."""

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Route(NamedTuple):
    methods: Sequence[str]
    path: str  # a final * stands for any rest
    handler: Handler


@asynccontextmanager
async def serve_routes(
    listener: socket.socket, routes: Sequence[Route], origins: OriginRules, keys: KeyRules
) -> AsyncIterator[None]:
    """Serves on a bound socket until the block ends. A handler is cancelled when its client disconnects."""
    log.addFilter(_is_our_fault)
    server = web.Server(
        _Dispatcher(routes, origins, keys).handle,
        access_log=None,
        logger=log,
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=READ_AHEAD_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        yield
    finally:
        await runner.cleanup()


class _Dispatcher:
    def __init__(self, routes: Sequence[Route], origins: OriginRules, keys: KeyRules) -> None:
        self._origins = origins
        self._keys = keys
        self._handlers: dict[str, dict[str, Handler]] = {}  # by path, and then by method
        for route in routes:
            for method in route.methods:
                self._handlers.setdefault(route.path, {})[method] = route.handler

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Checks the request's origin and key, calls its handler, and turns an error into a response."""
        method = request.method
        path = request.path
        cors_headers: dict[str, str] = {}
        response: web.StreamResponse
        try:
            cors_headers = self._origins.check(method, path, request.headers)
            if cors_headers:
                if method == "OPTIONS":
                    return web.Response(status=204, headers=cors_headers | preflight_headers(request.headers))
                request[CORS_HEADERS] = cors_headers
            self._keys.check(method, path, request.headers)

            handlers = self._handlers.get(path) or self._match_wildcard(path)
            if method in handlers:
                response = await handlers[method](request)
            else:
                response = _no_route(request, allowed_methods=list(handlers))
        except RefusedError as error:
            response = RouteError(error.status, str(error)).response(api_of(path))
        except RouteError as error:
            response = error.response(api_of(path))
        if cors_headers and not response.prepared:
            response.headers.update(cors_headers)
        return response

    def _match_wildcard(self, path: str) -> dict[str, Handler]:
        for pattern, handlers in self._handlers.items():
            if pattern.endswith("*") and path.startswith(pattern[:-1]):
                return handlers
        return {}


def _no_route(request: web.BaseRequest, allowed_methods: list[str]) -> web.Response:
    api = api_of(request.path)
    if not allowed_methods:
        return RouteError(404, no_such_route(request.method, request.path)).response(api)
    response = RouteError(405, f"Method Not Allowed: {request.method} {request.path}").response(api)
    response.headers["allow"] = ", ".join(allowed_methods)
    return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and would log a traceback that quotes it, key and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
