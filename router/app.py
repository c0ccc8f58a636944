"""The balancer's routes, and its server."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.admin.broadcast import AbortRequestBody, BroadcastRoutes
from router.admin.info import InfoRoutes
from router.admin.membership import MembershipRoutes
from router.admin.status import FILES, StatusRoute, page
from router.autobalance.loop import keep_balanced
from router.errors import RouteError
from router.guards.access import KeyRules
from router.guards.origins import OriginRules, is_loopback, preflight_headers
from router.guards.refusal import RefusedError
from router.http.body import read_json
from router.http.client_stream import CORS_HEADERS
from router.proxy.relay import RequestProxy
from router.settings import RouterSettings
from router.workers.registry import WorkerRegistry

log = logging.getLogger(__name__)

YOUNG_OBJECTS = 100_000  # before a collection. At Python's 700, walking the open requests is a large part of our time.
READ_AHEAD_BYTES = 16 << 10  # of a body, after twice which aiohttp stops reading. The budget does not count these.

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Routes = list[tuple[str, str, Handler]]  # methods, and paths of which a last * stands for any rest


def routes(fleet: WorkerRegistry, relays: RequestProxy) -> Routes:
    reports, orders, members = InfoRoutes(fleet), BroadcastRoutes(fleet), MembershipRoutes(fleet)

    async def abort_request(request: web.BaseRequest) -> web.StreamResponse:
        order = await read_json(request, AbortRequestBody, "request to abort", fleet.body_budget)
        if order.abort_all or order.rid:
            relays.abort(None if order.abort_all else order.rid)
        return await orders.abort_request(request)

    return [
        ("POST PUT", "/generate", relays.serve),
        ("POST", "/v1/completions /v1/chat/completions", relays.serve),
        ("GET HEAD", "/v1/models", reports.models),
        ("GET HEAD", "/v1/models/*", reports.model),
        ("GET HEAD", "/health", reports.health),
        ("GET HEAD", "/liveness", reports.liveness),
        ("GET HEAD", "/readiness", reports.readiness),
        ("GET", "/health_generate", reports.health_generate),
        ("GET", "/server_info /get_server_info", reports.server_info),
        ("GET", "/model_info /get_model_info", reports.model_info),
        ("GET", "/openapi.json", reports.openapi),
        ("GET HEAD", "/get_load", reports.load),
        ("GET", "/get_loads /v1/loads", reports.loads),
        ("GET", "/engine_metrics", reports.engine_metrics),
        ("GET HEAD", "/metrics", relays.metrics.show),
        ("GET HEAD", " ".join(FILES), page),
        ("GET", "/status", StatusRoute(fleet, relays.journal).show),
        ("GET", "/debug/handovers", reports.handovers),
        ("GET POST", "/flush_cache", orders.flush_cache),
        ("POST", "/abort_request", abort_request),
        ("POST", "/register", members.register),
        ("POST", "/workers", members.add),
        ("GET", "/workers", members.show_all),
        ("GET", "/workers/*", members.show),
        ("PUT", "/workers/*", members.change),
        ("DELETE", "/workers/*", members.remove),
    ]


@asynccontextmanager
async def serve(
    listener: socket.socket, settings: RouterSettings, metrics_listener: socket.socket | None = None
) -> AsyncIterator[WorkerRegistry]:
    """Run a balancer on a bound socket. On the way out, requests in flight end with an error."""
    log.addFilter(_is_our_fault)
    client = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    )
    async with client, AsyncExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(YOUNG_OBJECTS)
        fleet = WorkerRegistry(client, settings)
        relays = RequestProxy(fleet)
        await _listen(stack, listener, routes(fleet, relays), *_rules(listener, settings))
        if metrics_listener is not None:
            table: Routes = [("GET", "/ /metrics", relays.metrics.show)]
            await _listen(stack, metrics_listener, table, *_metrics_rules(metrics_listener, settings))
        stack.callback(fleet.close)
        stack.callback(relays.close)
        if settings.balance is not None:
            stack.callback(asyncio.create_task(keep_balanced(fleet, settings.balance)).cancel)
        yield fleet


def _rules(listener: socket.socket, settings: RouterSettings) -> tuple[OriginRules, KeyRules]:
    loopback = is_loopback(listener.getsockname()[0])
    local_only, trusts_callers = loopback and settings.api_key is None, loopback or settings.trust_network
    return (
        OriginRules(local_only, settings.allowed_hosts, settings.cors_allowed_origins, settings.own_names),
        KeyRules(settings.api_key, settings.cluster_tokens, trusts_callers, settings.registration_token),
    )


def _metrics_rules(listener: socket.socket, settings: RouterSettings) -> tuple[OriginRules, KeyRules]:
    """That port asks for no key, and admits no other origin."""
    local_only = is_loopback(listener.getsockname()[0])
    return OriginRules(local_only, settings.allowed_hosts, own_names=settings.own_names), KeyRules()


async def _listen(
    stack: AsyncExitStack, listener: socket.socket, table: Routes, origins: OriginRules, keys: KeyRules
) -> None:
    """Without aiohttp's Application, which would act on `Expect` before the key and the size have been checked."""
    handlers: dict[str, dict[str, Handler]] = {}
    for methods, paths, handler in table:
        for path in paths.split():
            handlers.setdefault(path, {}).update(dict.fromkeys(methods.split(), handler))

    def wild(asked: str) -> dict[str, Handler]:
        return next((own for path, own in handlers.items() if path.endswith("*") and asked.startswith(path[:-1])), {})

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        method, path, headers = request.method, request.path, request.headers
        methods = handlers.get(path) or wild(path)
        cors: dict[str, str] = {}
        response: web.StreamResponse
        try:
            if cors := origins.check(method, path, headers):
                request[CORS_HEADERS] = cors
                if method == "OPTIONS":
                    return web.Response(status=204, headers=cors | preflight_headers(headers))
            keys.check(method, path, headers)
            response = await methods[method](request) if method in methods else _unrouted(request, list(methods))
        except RefusedError as error:
            response = RouteError(error.status, str(error)).response()
        except RouteError as error:
            response = error.response()
        if cors and not response.prepared:
            response.headers.update(cors)
        return response

    server = web.Server(
        handle,
        access_log=None,
        logger=log,
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=READ_AHEAD_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listener, backlog=2048).start()


def _unrouted(request: web.BaseRequest, methods: list[str]) -> web.Response:
    status, reason = (405, "Method Not Allowed") if methods else (404, "Not Found")
    response = RouteError(status, f"{reason}: {request.method} {request.path}").response()
    if methods:
        response.headers["allow"] = ", ".join(methods)
    return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and would log a traceback that quotes it, key and all."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
