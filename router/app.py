"""Starts and stops a balancer."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from router.autobalance.loop import keep_balanced
from router.guards.access import KeyRules
from router.guards.origins import OriginRules, is_loopback
from router.http.server import serve_routes
from router.proxy.relay import RequestProxy
from router.proxy.stored_responses import keep_evicting
from router.routes import metrics_route_table, route_table
from router.settings import RouterSettings
from router.state import RouterState

# New objects before a garbage collection. At Python's 700, walking the open requests is a large part of our time.
GC_THRESHOLD = 100_000


@asynccontextmanager
async def serve(
    listener: socket.socket, settings: RouterSettings, metrics_listener: socket.socket | None = None
) -> AsyncIterator[RouterState]:
    """Runs a balancer on a bound socket. On the way out, requests in flight end with an error."""
    # For health checks and the admin routes. A request's legs use `http/worker_client.py`.
    client = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    )
    async with client, AsyncExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(GC_THRESHOLD)

        state = RouterState(client, settings)
        proxy = RequestProxy(state)
        origins, keys = _main_port_guards(listener, settings)
        await stack.enter_async_context(serve_routes(listener, route_table(state, proxy), origins, keys))
        if metrics_listener is not None:
            origins, keys = _metrics_port_guards(metrics_listener, settings)
            await stack.enter_async_context(serve_routes(metrics_listener, metrics_route_table(state), origins, keys))

        # These run before the servers stop, so that clients still get their errors.
        stack.callback(state.registry.close)
        stack.callback(proxy.close)
        stack.callback(asyncio.create_task(keep_evicting(state)).cancel)
        if settings.balance is not None:
            balancing = asyncio.create_task(keep_balanced(state, settings.balance))
            stack.callback(balancing.cancel)
        yield state


def _main_port_guards(listener: socket.socket, settings: RouterSettings) -> tuple[OriginRules, KeyRules]:
    on_loopback = is_loopback(listener.getsockname()[0])
    origins = OriginRules(
        local_only=on_loopback and settings.api_key is None,
        allowed_hosts=settings.allowed_hosts,
        allowed_origins=settings.cors_allowed_origins,
        own_names=settings.own_names,
    )
    keys = KeyRules(
        api_key=settings.api_key,
        cluster_tokens=settings.cluster_tokens,
        trusts_callers=on_loopback or settings.trust_network,
        registration_token=settings.registration_token,
    )
    return origins, keys


def _metrics_port_guards(listener: socket.socket, settings: RouterSettings) -> tuple[OriginRules, KeyRules]:
    """That port asks for no key, and admits no other origin."""
    on_loopback = is_loopback(listener.getsockname()[0])
    origins = OriginRules(local_only=on_loopback, allowed_hosts=settings.allowed_hosts, own_names=settings.own_names)
    return origins, KeyRules()
