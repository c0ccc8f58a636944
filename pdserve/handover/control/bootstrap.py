"""The bootstrap server: a small HTTP server, where a receiver finds a sender and opens its session.

GET /route      the address of a rank, or with -1 for all three indexes the parallel sizes
PUT /route      registers a rank at another address
GET /challenge  a challenge, over which a caller proves the cluster key
GET /health
GET <service>   opens a channel: /pair for a receiver, /measure for the doctor, /join for a worker's own ranks
"""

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
from router.protocol.headers import BOOTSTRAP_SERVER, SERVER_KIND_HEADER

log = logging.getLogger(__name__)
# A caller that sends garbage or hangs up is no fault of ours, and must not be able to fill the log.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | OSError)))

RankIndex = Annotated[int, msgspec.Meta(ge=0, lt=1024)]
ParallelSize = Annotated[int, msgspec.Meta(ge=1, le=1024)]
ROUTE_QUERY_NAMES = ("engine_rank", "target_dp_group", "target_pp_rank")
PUBLIC_PATHS = ("/health", "/challenge")  # to callers without the cluster key
MAX_BODY_BYTES = 16 << 10
BODY_MEMORY_BYTES = 16 << 20
BODY = web.RequestKey("body", bytes)

ChannelHandler = Callable[[Channel, str], Awaitable[None]]
"""Serves one channel until it ends. It also gets the caller's host."""


class RankAddress(msgspec.Struct, frozen=True):
    """The response of GET /route."""

    rank_ip: str
    rank_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    protocol: int = 0  # a server that names none is not ours


class RankRegistration(RankAddress, frozen=True):
    """The body of PUT /route."""

    attn_tp_size: ParallelSize = 1
    attn_tp_rank: RankIndex = 0
    attn_dp_size: ParallelSize = 1
    attn_dp_rank: RankIndex = 0
    pp_size: ParallelSize = 1
    pp_rank: RankIndex = 0


class BootstrapServer:
    """Serves the routes above. Until a PUT says otherwise, it gives its own address for every rank."""

    def __init__(
        self,
        host: str | None,
        timeout: float,
        keys: tuple[bytes, ...],
        services: dict[str, ChannelHandler],
        sizes: tuple[int, int, int] = (1, 1, 1),
        allowed_hosts: tuple[str, ...] = (),
    ) -> None:
        """`host` is the name to give for this server; without one, it gives the address that it was reached at.

        `timeout` is that of its channels, `services` are their handlers by path, and `sizes` are the worker's tensor-,
        data- and pipeline-parallel sizes.
        """
        self._host = host
        self._timeout = timeout
        self._keys = keys
        self._services = services
        self._verifier = ChallengeVerifier(keys)
        self._registered: dict[tuple[int, ...], RankAddress] = {}  # by tensor-, data- and pipeline-parallel rank
        self._own_sizes = sizes
        self._reported_sizes = sizes  # those of the last registration
        self._origins = OriginRules(allowed_hosts=allowed_hosts, own_names=(host,) if host else ())
        self._budget = BodyBudget(BODY_MEMORY_BYTES)

    async def start(self, listener: socket.socket) -> None:
        """Start serving on a socket that already listens."""
        # On loopback and without a key, only the Host header tells a local caller from a web page with a rebound name.
        local_only = is_loopback(listener.getsockname()[0]) and not self._keys
        self._origins = dataclasses.replace(self._origins, local_only=True) if local_only else OriginRules()
        middlewares = [self._screen_and_read, self._require_key] if self._keys else [self._screen_and_read]
        app = web.Application(middlewares=middlewares)
        app.router.add_get("/challenge", self._challenge)
        app.router.add_get("/health", self._health)
        app.router.add_put("/route", self._register)
        app.router.add_get("/route", self._look_up)
        for path in self._services:
            app.router.add_get(path, self._open_channel)
        runner = web.AppRunner(app, access_log=None, logger=log, auto_decompress=False)
        await runner.setup()
        await web.SockSite(runner, listener).start()

    @web.middleware
    async def _screen_and_read(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse web pages, and read the body within its limits."""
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
    async def _require_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse a request that does not prove a cluster key."""
        if request.path not in PUBLIC_PATHS:
            header = request.headers.get("Authorization", "")
            if not self._verifier.admits(header, request.method, request.raw_path, request[BODY], time.monotonic()):
                text = "this needs a fresh proof of the cluster key"
                raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": SCHEME})
        return await handler(request)

    async def _challenge(self, _: web.Request) -> web.Response:
        if not self._keys:
            return web.Response(status=204)
        return web.Response(text=self._verifier.challenge(time.monotonic()))

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK", headers={SERVER_KIND_HEADER: BOOTSTRAP_SERVER})

    async def _register(self, request: web.Request) -> web.Response:
        try:
            rank = msgspec.json.decode(request[BODY], type=RankRegistration)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"invalid registration: {error}") from error
        indexes = (rank.attn_tp_rank, rank.attn_dp_rank, rank.pp_rank)
        sizes = (rank.attn_tp_size, rank.attn_dp_size, rank.pp_size)
        if not _is_within(indexes, sizes):
            raise web.HTTPBadRequest(text="invalid registration: a rank must be below its size")
        self._registered[indexes] = RankAddress(rank.rank_ip, rank.rank_port, PROTOCOL_VERSION)
        self._reported_sizes = sizes
        return web.Response(text="OK")

    async def _look_up(self, request: web.Request) -> web.Response:
        try:
            indexes = tuple(int(request.query[name]) for name in ROUTE_QUERY_NAMES)
        except (KeyError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"/route needs the integers {', '.join(ROUTE_QUERY_NAMES)}") from error
        if indexes == (-1, -1, -1):
            names = ("prefill_attn_tp_size", "prefill_dp_size", "prefill_pp_size")
            return web.json_response(dict(zip(names, self._reported_sizes, strict=True)))
        if indexes in self._registered:
            address = self._registered[indexes]
        elif _is_within(indexes, self._own_sizes):
            host, port = request.get_extra_info("sockname")[:2]
            address = RankAddress(self._host or host.removeprefix("::ffff:"), port, PROTOCOL_VERSION)
        else:
            raise web.HTTPNotFound(text="no such rank")
        return web.json_response(msgspec.to_builtins(address))

    async def _open_channel(self, request: web.Request) -> web.WebSocketResponse:
        """Upgrade to a WebSocket, and run the service of its path on it."""
        connection = web.WebSocketResponse(max_msg_size=max_message_bytes(request.path), compress=False)
        await connection.prepare(request)
        with contextlib.suppress(ChannelError, ConnectionError):  # a failed handshake costs the caller its connection
            async with Channel(connection, self._timeout, self._keys, caller=False) as channel:
                await self._services[request.path](channel, request.remote or "an unknown address")
        return connection


def _is_within(indexes: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    return all(0 <= index < size for index, size in zip(indexes, sizes, strict=True))
