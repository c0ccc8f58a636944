"""The bootstrap server, where a receiver finds a sender's ranks and opens its session."""

import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from pdserve.handover.control.auth import SCHEME, ChallengeVerifier
from pdserve.handover.control.channel import Channel, ChannelError, max_message_bytes
from pdserve.handover.protocol.messages import PROTOCOL_VERSION
from router.guards.origins import OriginRules, is_loopback
from router.guards.refusal import RefusedError
from router.guards.uploads import BodyBudget, Upload

log = logging.getLogger(__name__)
# A caller that sends garbage or hangs up is no fault of ours, and must not be able to fill the log.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | OSError)))

Rank = Annotated[int, msgspec.Meta(ge=0, lt=1024)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1024)]
ROUTE_QUERY_NAMES = ("engine_rank", "target_dp_group", "target_pp_rank")
PUBLIC_PATHS = ("/health", "/challenge")  # to callers without the cluster key
MAX_BODY_BYTES = 16 << 10
BODY_MEMORY_BYTES = 16 << 20
BODY = web.RequestKey("body", bytes)

ChannelHandler = Callable[[Channel, str], Awaitable[None]]
"""Serves a channel from a caller at this host."""


class RankAddress(msgspec.Struct, frozen=True):
    rank_ip: str
    rank_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    protocol: int = 0  # a server that names none is not ours


class RankRegistration(RankAddress, frozen=True):
    attn_tp_size: Size = 1
    attn_tp_rank: Rank = 0
    attn_dp_size: Size = 1
    attn_dp_rank: Rank = 0
    pp_size: Size = 1
    pp_rank: Rank = 0


class BootstrapServer:
    """Until a PUT says otherwise, this process answers for every rank, at this server's own port."""

    def __init__(
        self,
        host: str | None,
        timeout: float,
        keys: tuple[bytes, ...],
        services: dict[str, ChannelHandler],
        sizes: tuple[int, int, int] = (1, 1, 1),  # tensor, data and pipeline
        allowed_hosts: tuple[str, ...] = (),
    ) -> None:
        self._host, self._timeout, self._keys, self._services = host, timeout, keys, services
        self._doorman = ChallengeVerifier(keys)
        self._ranks: dict[tuple[int, ...], RankAddress] = {}
        self._own = self._sizes = sizes
        self._origins = OriginRules(allowed_hosts=allowed_hosts, own_names=(host,) if host else ())
        self._budget = BodyBudget(BODY_MEMORY_BYTES)

    async def start(self, listener: socket.socket) -> None:
        local_only = is_loopback(listener.getsockname()[0]) and not self._keys
        self._origins = dataclasses.replace(self._origins, local_only=True) if local_only else OriginRules()
        app = web.Application(middlewares=[self._admit, self._guard] if self._keys else [self._admit])
        app.router.add_get("/challenge", self._challenge)
        app.router.add_get("/health", self._health)
        app.router.add_put("/route", self._register)
        app.router.add_get("/route", self._route)
        for path in self._services:
            app.router.add_get(path, self._open)
        runner = web.AppRunner(app, access_log=None, logger=log, auto_decompress=False)
        await runner.setup()
        await web.SockSite(runner, listener).start()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses web pages, and reads the body."""
        try:
            if "Origin" in request.headers:  # a browser sends it with every WebSocket, and this server has no page
                raise RefusedError(403, "a web page may not call the bootstrap server")
            self._origins.check(request.method, request.path, request.headers)
            with Upload(self._budget) as upload:
                body = await upload.receive(request.content.readany, request.content_length or 0, MAX_BODY_BYTES)
        except RefusedError as error:
            return web.Response(status=error.status, text=str(error))
        request[BODY] = bytes(body)
        return await handler(request)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in PUBLIC_PATHS:
            header, body = request.headers.get("Authorization", ""), request[BODY]
            if not self._doorman.admits(header, request.method, request.raw_path, body, time.monotonic()):
                text = "this needs a fresh proof of the cluster key"
                raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": SCHEME})
        return await handler(request)

    async def _challenge(self, _: web.Request) -> web.Response:
        return web.Response(text=self._doorman.challenge(time.monotonic())) if self._keys else web.Response(status=204)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK", headers={"x-pdserve-server": "bootstrap server"})

    async def _register(self, request: web.Request) -> web.Response:
        try:
            rank = msgspec.json.decode(request[BODY], type=RankRegistration)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"invalid registration: {error}") from error
        place = (rank.attn_tp_rank, rank.attn_dp_rank, rank.pp_rank)
        sizes = (rank.attn_tp_size, rank.attn_dp_size, rank.pp_size)
        if any(index >= size for index, size in zip(place, sizes, strict=True)):
            raise web.HTTPBadRequest(text="invalid registration: a rank must be below its size")
        self._ranks[place], self._sizes = RankAddress(rank.rank_ip, rank.rank_port, PROTOCOL_VERSION), sizes
        return web.Response(text="OK")

    async def _route(self, request: web.Request) -> web.Response:
        try:
            place = tuple(int(request.query[name]) for name in ROUTE_QUERY_NAMES)
        except (KeyError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"/route needs the integers {', '.join(ROUTE_QUERY_NAMES)}") from error
        if place == (-1, -1, -1):
            names = ("prefill_attn_tp_size", "prefill_dp_size", "prefill_pp_size")
            return web.json_response(dict(zip(names, self._sizes, strict=True)))
        host, port = request.get_extra_info("sockname")[:2]
        own = RankAddress(self._host or host.removeprefix("::ffff:"), port, PROTOCOL_VERSION)
        route = self._ranks.get(
            place, own if all(0 <= at < size for at, size in zip(place, self._own, strict=True)) else None
        )
        if route is None:
            raise web.HTTPNotFound(text="no such rank")
        return web.json_response(msgspec.to_builtins(route))

    async def _open(self, request: web.Request) -> web.WebSocketResponse:
        connection = web.WebSocketResponse(max_msg_size=max_message_bytes(request.path), compress=False)
        await connection.prepare(request)
        with contextlib.suppress(ChannelError, ConnectionError):  # a failed handshake costs the caller its connection
            async with Channel(connection, self._timeout, self._keys, caller=False) as channel:
                await self._services[request.path](channel, request.remote or "an unknown address")
        return connection
