"""The balancer's routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    disable_created_metrics,
    generate_latest,
)

from router.errors import RouteError, describe
from router.fleet import IDENTITY_HEADER, Fleet, Role, Worker, worker_url
from router.relay import Relay, Upstream

MAX_BODY_BYTES = (32 << 20) - 1024  # what a worker takes, less the fields that we add


class Registration(msgspec.Struct):
    mode: Role
    registry_url: str
    bootstrap_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None


class Balancer:
    def __init__(self, client: aiohttp.ClientSession, request_timeout: float, heartbeat_timeout: float) -> None:
        self.fleet = Fleet(client, heartbeat_timeout)
        self._client, self._patience = client, heartbeat_timeout
        disable_created_metrics()
        registry = self._registry = CollectorRegistry()
        self._requests = Counter("pdserve_lb_requests", "Requests by outcome", ["status"], registry=registry)
        self._healthy = Gauge("pdserve_lb_healthy_workers", "Workers that take requests", ["role"], registry=registry)
        retries = Counter("pdserve_lb_retries", "Requests sent again to another pair", registry=registry)
        tokens = Counter("pdserve_lb_streamed_tokens", "Tokens relayed in streams", registry=registry)
        self._upstream = Upstream(self.fleet, client, request_timeout, retries, tokens)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.add_routes(
            [
                web.post("/generate", self._generate),
                web.put("/generate", self._generate),
                web.post("/v1/completions", self._generate),
                web.post("/v1/chat/completions", self._generate),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.post("/register", self._register),
                web.get("/health", self._health),
                web.get("/readiness", self._readiness),
                web.get("/get_load", self._load),
                web.get("/metrics", self._metrics),
            ]
        )
        return app

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        status = 499  # unless something else happens before the client leaves
        try:
            relay = Relay(self._upstream, request, await request.read())
            response = await relay.run()
            status = relay.status
        except (RouteError, web.HTTPException) as error:
            status = error.status
            raise
        finally:
            self._requests.labels(status).inc()
        return response

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response(await self._served())

    async def _model(self, _: web.Request) -> web.Response:
        return web.json_response((await self._served())["data"][0])

    async def _served(self) -> Any:
        await self.fleet.wait_for_pair()
        return await self._get(self.fleet.healthy("decode")[0], "/v1/models")

    async def _register(self, request: web.Request) -> web.Response:
        try:
            worker = msgspec.json.decode((await request.read()).removeprefix(b"\xef\xbb\xbf"), type=Registration)
            url = worker_url(worker.registry_url)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise RouteError(400, f"invalid registration: {error}") from error
        if worker.mode == "decode" and worker.bootstrap_port is not None:
            raise RouteError(400, "invalid registration: only a prefill worker has a bootstrap_port")
        self.fleet.add(worker.mode, url, worker.bootstrap_port)
        return web.Response()

    async def _health(self, _: web.Request) -> web.Response:
        if self.fleet.starting:
            raise RouteError(503, "the cluster is starting")
        return web.json_response({"status": "ok"}, headers={IDENTITY_HEADER: "load balancer"})

    async def _readiness(self, request: web.Request) -> web.Response:
        if (shortage := self.fleet.shortage()) is not None:
            raise RouteError(503, shortage)
        return await self._health(request)

    async def _load(self, _: web.Request) -> web.Response:
        async def entries(worker: Worker) -> list[dict[str, Any]]:
            about = {"url": worker.url, "role": worker.role}
            if worker.status not in ("ok", "starting", "draining"):
                return [about | {"error": worker.status}]
            try:
                return [rank | about for rank in await self._get(worker, "/get_load")]
            except RouteError as error:
                return [about | {"error": str(error)}]

        loads = await asyncio.gather(*map(entries, self.fleet.workers.values()))
        return web.json_response([entry for load in loads for entry in load])

    async def _metrics(self, _: web.Request) -> web.Response:
        for role in ("prefill", "decode"):
            self._healthy.labels(role).set(len(self.fleet.healthy(role)))
        return web.Response(body=generate_latest(self._registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _get(self, worker: Worker, path: str) -> Any:
        try:
            async with asyncio.timeout(self._patience), self._client.get(worker.url + path) as response:
                response.raise_for_status()
                return await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RouteError(502, f"{worker} did not answer {path}: {describe(error)}") from error


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RouteError as error:
        return error.response()
    except web.HTTPRequestEntityTooLarge:
        return RouteError(413, "the body is larger than 32 MiB").response()
    except web.HTTPClientError as error:
        return RouteError(error.status, f"{error.reason}: {request.method} {request.path}").response()


@asynccontextmanager
async def serve(listener: socket.socket, request_timeout: float, heartbeat_timeout: float) -> AsyncIterator[Fleet]:
    """Run a balancer on a bound socket. On the way out, requests in flight end with an error."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    ) as client:
        balancer = Balancer(client, request_timeout, heartbeat_timeout)
        runner = web.AppRunner(balancer.application(), access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=2048).start()
        try:
            yield balancer.fleet
        finally:
            balancer.fleet.close()
            await runner.cleanup()
