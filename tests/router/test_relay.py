"""The balancer in front of scripted workers, for the failures that real ones cannot be made to have on cue."""

import asyncio
import contextlib
import errno
import functools
import json
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener

from router.app import serve
from router.fleet import Fleet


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


HUNG_UP = web.AppKey("hung up", asyncio.Event)


@contextlib.asynccontextmanager
async def balancer(prefills, decodes, timeout=30, patience=30):
    """Yields a function that posts a body, the requests that workers got, and an event for a dropped leg."""
    seen, hung_up = [], asyncio.Event()

    @web.middleware
    async def record(request, handler):
        if request.method == "POST":
            seen.append((await request.json(), request.headers["x-pdserve-seed"]))
        return await handler(request)

    async with contextlib.AsyncExitStack() as stack:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/generate"
        client = await stack.enter_async_context(aiohttp.ClientSession())
        members = []
        for role, handler in [*(("prefill", h) for h in prefills), *(("decode", h) for h in decodes)]:
            app = web.Application(middlewares=[record])
            app[HUNG_UP] = hung_up
            app.add_routes([web.get("/health", succeed), web.post("/generate", handler)])
            server = await stack.enter_async_context(Listener(app))
            members.append((role, f"http://127.0.0.1:{server.port}", 8998 if role == "prefill" else None))
        fleet = await stack.enter_async_context(serve(listener, timeout, patience))
        for member in members:
            fleet.add(*member)
        while any(worker.status != "ok" for worker in fleet.workers.values()):
            await asyncio.sleep(0.01)

        async def post(body=None):
            async with client.post(url, json=body or {}) as response:
                return response.status, await response.read()

        yield post, seen, hung_up


def synchronous(test):
    return functools.wraps(test)(lambda *arguments, **keywords: asyncio.run(test(*arguments, **keywords)))


@synchronous
async def test_both_legs_get_one_body_in_a_room_that_the_client_cannot_choose():
    async with balancer([succeed], [emit(b"data: [DONE]\n\n")]) as (post, seen, _):
        await post({"text": "é", "bootstrap_host": "2.2.2.2", "bootstrap_room": 5})
    (body, _), other = seen
    assert other == seen[0]
    assert body.pop("bootstrap_room") != 5
    assert body == {"text": "é", "bootstrap_host": "127.0.0.1", "bootstrap_port": 8998}


@pytest.mark.parametrize("legs", [(fail(400), hang), (hang, fail(400)), (fail(503), hang)])
@synchronous
async def test_a_failed_leg_gives_its_cause_and_cancels_the_other(legs):
    async with balancer([legs[0]], [legs[1]]) as (post, seen, hung_up):
        status, content = await post()
        await asyncio.wait_for(hung_up.wait(), 10)
    assert status >= 400 and b"the real cause" in content
    assert len(seen) == (4 if status == 503 else 2)


@pytest.mark.parametrize("status", [404, 409, 503])
@synchronous
async def test_a_worker_fault_is_retried_elsewhere_with_the_same_seed_and_a_new_room(status):
    async with balancer([succeed], [fail(status), succeed]) as (post, seen, _):
        assert await post() == (200, b'{"text": "ok"}')
    assert len({body["bootstrap_room"] for body, _ in seen}) == 2
    assert len({seed for _, seed in seen}) == 1


@synchronous
async def test_a_bad_request_is_not_retried():
    async with balancer([succeed], [fail(400), succeed]) as (post, _, _):
        assert (await post())[0] == 400


@synchronous
async def test_events_pass_whole_without_their_token_lines():
    large = b"data: " + b"x" * 200_000 + b"\n\n"
    chunks = (b":0 5\nda", b"ta: :1\n", b"\n:0 6\n" + large[:70_000], large[70_000:] + b"data: [DONE]\n\n")
    async with balancer([succeed], [emit(*chunks)]) as (post, _, _):
        assert await post() == (200, b"data: :1\n\n" + large + b"data: [DONE]\n\n")


@pytest.mark.parametrize("cut", [False, True])
@synchronous
async def test_a_broken_stream_ends_with_an_error_and_no_half_event(cut):
    async with balancer([succeed], [emit(b"data: {}\n\n", b'data: {"ha', cut=cut)]) as (post, _, _):
        first, error, done, _ = (await post())[1].split(b"\n\n")
    assert (first, done) == (b"data: {}", b"data: [DONE]")
    assert "decode worker" in json.loads(error.removeprefix(b"data: "))["error"]["message"]


@synchronous
async def test_a_stream_that_breaks_before_its_first_event_is_not_a_200():
    async with balancer([succeed], [emit(b"data: ", cut=True)]) as (post, _, _):
        assert (await post())[0] == 502


@synchronous
async def test_a_leg_does_not_hang_on_a_worker_that_can_no_longer_be_reached(monkeypatch):
    async def unreachable(*_):
        raise aiohttp.ClientOSError(errno.ENETUNREACH, "Network is unreachable")

    async def lose_route(request):
        monkeypatch.setattr(Fleet, "_probe", unreachable)
        await hang(request)

    async with balancer([succeed], [lose_route], patience=1) as (post, _, _):
        status, content = await post()
    assert status == 503 and b"lost the decode worker" in content


@synchronous
async def test_a_request_ends_at_its_deadline():
    async with balancer([hang], [hang], timeout=0.3) as (post, _, hung_up):
        status, content = await post()
        await asyncio.wait_for(hung_up.wait(), 10)
    assert status == 504 and b"deadline" in content


@synchronous
async def test_requests_are_spread_over_the_workers():
    def named(name):
        async def handler(request):
            return web.json_response(name)

        return handler

    async with balancer([succeed], [named(1), named(2)]) as (post, _, _):
        assert sorted([(await post())[1] for _ in range(4)]) == [b"1", b"1", b"2", b"2"]
