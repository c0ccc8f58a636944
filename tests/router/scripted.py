"""A real balancer in front of scripted workers, for what real ones cannot be made to do on cue."""

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import socket
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener

from router.app import serve
from router.proxy.relay import RequestProxy
from router.routes import route_table
from router.settings import RouterSettings
from router.state import RouterState

HUNG_UP = web.AppKey("hung up", asyncio.Event)
STATE = web.AppKey("state", SimpleNamespace)


async def health(request):
    if (status := request.app[STATE].status) is None:
        await asyncio.sleep(60)
    return web.json_response({"status": status}, status=200 if status == "ok" else 503)


async def succeed(request):
    return web.json_response({"text": "ok"})


async def hang(request):
    try:
        await asyncio.sleep(60)
    finally:
        request.app[HUNG_UP].set()


def fail(status):
    async def handler(request):
        await asyncio.sleep(0.1)  # so that the other leg has begun
        return web.json_response({"error": {"message": "the real cause"}}, status=status)

    return handler


def emit(*chunks, cut=False):
    async def handler(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0.01)
        if cut:
            request.transport.abort()
        return response

    return handler


def say(content, status=200):
    async def handler(request):
        if isinstance(content, str):
            return web.Response(text=content, status=status)
        return web.json_response(content, status=status)

    return handler


class Seen(NamedTuple):
    worker: str
    path: str
    headers: dict
    body: bytes


@dataclass
class Rig:
    port: int
    client: aiohttp.ClientSession
    stack: contextlib.AsyncExitStack
    state: RouterState = None
    workers: dict = field(default_factory=dict)  # servers by URL
    seen: list = field(default_factory=list)  # by the workers, bar health checks
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def registry(self):
        return self.state.registry

    def routes(self):
        """Each method and path that the balancer serves."""
        table = route_table(self.state, RequestProxy(self.state))
        return [(method, route.path) for route in table for method in route.methods]

    async def worker(self, script):
        """From a handler for /generate, or handlers by path."""

        @web.middleware
        async def record(request, handler):
            if request.path != "/health":
                headers = {name.lower(): value for name, value in request.headers.items()}
                self.seen.append(Seen(url, request.path_qs, headers, await request.read()))
            return await handler(request)

        app = web.Application(middlewares=[record], client_max_size=32 << 20)
        app[HUNG_UP], app[STATE] = self.hung_up, SimpleNamespace(status="ok")
        for path, handler in (
            {"/health": health} | (script if isinstance(script, dict) else {"/generate": script})
        ).items():
            app.router.add_route("*", path, handler)
        server = app[STATE].server = await self.stack.enter_async_context(Listener(app))
        self.workers[url := f"http://127.0.0.1:{server.port}"] = server
        return url

    async def ready(self):
        await until(lambda: all(worker.status == "ok" for worker in self.registry.workers.values()))

    def open(self, method, path, **keywords):
        return self.client.request(method, f"http://127.0.0.1:{self.port}{path}", **keywords)

    async def call(self, method, path, **keywords):
        async with self.open(method, path, **keywords) as response:
            json = response.content_type == "application/json"
            return response.status, await (response.json() if json else response.text())

    async def post(self, body=None, **keywords):
        content = {"data": body} if isinstance(body, bytes) else {"json": body or {}}
        async with self.open("POST", "/generate", **content, **keywords) as response:
            return response.status, await response.read()

    async def metric(self, *names):
        """Their sum over all labels."""
        lines = (await self.call("GET", "/metrics"))[1].splitlines()
        starts = tuple(f"pdserve_lb_{name}" for name in names)
        return sum(float(line.split()[-1]) for line in lines if line.startswith(starts))

    async def idle(self):
        await until(lambda: not self.state.num_open_requests)
        await until(lambda: not any(worker.requests or worker.calls for worker in self.registry.monitored()))

    async def raw(self, data):
        """The status of the first answer to these bytes."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(data)
            return int((await asyncio.wait_for(reader.readline(), 10)).split()[1])


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def balancer(prefills, decodes, timeout=30, heartbeat_timeout=30, **settings):
    """Nothing may log a traceback meanwhile."""
    tracebacks, watch = [], logging.Handler()
    watch.emit = lambda record: record.exc_info and tracebacks.append(watch.format(record))
    async with contextlib.AsyncExitStack() as stack:
        logging.root.addHandler(watch)
        stack.callback(logging.root.removeHandler, watch)
        listener = socket.create_server(("127.0.0.1", 0))
        rig = Rig(listener.getsockname()[1], await stack.enter_async_context(aiohttp.ClientSession()), stack)
        members = [("prefill", await rig.worker(script), 8998) for script in prefills]
        members += [("decode", await rig.worker(script), None) for script in decodes]
        rig.state = await stack.enter_async_context(
            serve(listener, RouterSettings(timeout, heartbeat_timeout, **settings))
        )
        for member in members:
            rig.registry.add(*member)
        await rig.ready()
        yield rig
        assert not tracebacks


def synchronous(test):
    return functools.wraps(test)(lambda *arguments, **keywords: uvloop.run(test(*arguments, **keywords)))


def resume_log_of(headers, body):
    """The lines of the resume log before a body, and its JSON."""
    size = int(headers.get("x-pdserve-notes", 0))
    return body[:size].splitlines(), json.loads(body[size:])


def event(number):
    return b"data: %d\n\n" % number


def counted(count=10):
    """What a client gets from `counting`."""
    return b"".join(map(event, range(count))) + b"data: [DONE]\n\n"


def counting(*script, count=10):
    """A worker that counts on from its resume log. A step of the script is a number of tokens, bytes to send, or a
    coroutine function of the request. After the last it counts to the end."""

    async def handler(request):
        done = sum(line[1:2].isdigit() for line in resume_log_of(request.headers, await request.read())[0])
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for step in (*script, count):
                if isinstance(step, int):
                    for number in range(done, done := min(count, done + step)):
                        await response.write(b":0 %d\n" % number + event(number))
                else:
                    await (response.write(step) if isinstance(step, bytes) else step(request))
            await response.write(b"data: [DONE]\n\n")
        return response

    return handler


async def cut(request):
    await asyncio.sleep(0.01)  # so that what it wrote is read first
    request.transport.abort()


async def die(request):
    """Refuses connections from now on, and breaks those that it has."""
    await asyncio.sleep(0.01)
    runner = request.app[STATE].server.runner
    for site in runner.sites:
        await site.stop()
    for connection in runner.server.connections:
        if connection.transport is not None:
            connection.transport.abort()


async def freeze(request):
    request.app[STATE].status = None
    await asyncio.sleep(60)


def become(status):
    async def step(request):
        request.app[STATE].status = status

    return step


def in_turn(*handlers):
    """One for each request, and the last for all further ones."""
    turns = itertools.chain(handlers, itertools.repeat(handlers[-1]))

    async def handler(request):
        return await next(turns)(request)

    return handler
