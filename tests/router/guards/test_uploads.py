"""The memory budget and the deadline for request bodies."""

import asyncio
import contextlib
import json
import socket
import time
import tracemalloc

import pytest
from aiohttp import web

from router.guards import uploads
from router.guards.refusal import RefusedError
from router.guards.uploads import BodyBudget, Upload
from tests.router.scripted import balancer, counting, hang, in_turn, succeed, synchronous, until

KIB, MIB = 1 << 10, 1 << 20
WORKER = {"/generate": succeed, "/abort_request": succeed}


async def stall(rig, declared, sent, path="/generate"):
    """The status that an upload ends with."""
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {declared}\r\n\r\n"
    return await rig.raw(head.encode() + b" " * sent)


def of_size(size):
    return b'{"text": "%b"}' % (b"a" * (size - 12))


@synchronous
async def test_a_body_counts_until_its_request_is_answered_and_only_against_those_of_its_size():
    async def answer_later(request):
        if request.content_length > MIB:
            await released.wait()
        return await succeed(request)

    released = asyncio.Event()
    async with balancer([succeed], [answer_later], max_body_memory=12) as rig:
        held = [asyncio.create_task(rig.post(of_size(2 * MIB))) for _ in range(2)]
        await until(lambda: len(rig.seen) == 4)
        status, content = await rig.post(of_size(2 * MIB))
        assert (status, b"--max-body-memory" in content) == (429, True)
        assert [(await rig.post(of_size(size)))[0] for size in (100, 500 * KIB)] == [200, 200]
        released.set()
        assert [(await task)[0] for task in held] == [200, 200]
        await until(lambda: rig.state.body_budget.used == 0)
        assert (await rig.post(of_size(8 * MIB)))[0] == 200  # alone, it may be larger than its class's share


@pytest.mark.parametrize(("size", "path"), [(60 * KIB, "/generate"), (7 * KIB, "/register"), (180 * KIB, "/generate")])
@synchronous
async def test_stalled_uploads_stay_within_the_budget_and_give_way_to_a_request_that_comes_whole(size, path):
    async with balancer([WORKER], [WORKER], max_body_memory=1) as rig:
        size_class = rig.state.body_budget.class_of(size, control=path == "/register")
        stalled = [asyncio.create_task(stall(rig, size, size - 1, path)) for _ in range(20)]
        await until(lambda: sum(task.done() for task in stalled) + len(size_class.arriving) == 20)
        assert size_class.limit - size < size_class.used <= size_class.limit
        waiting = [task for task in stalled if not task.done()]
        size_class.patience /= 10
        await asyncio.sleep(size_class.patience)
        if path == "/register":
            assert (await rig.call("POST", "/abort_request", data=b"{}".ljust(size)))[0] == 200
        else:
            assert (await rig.post(of_size(size)))[0] == 200
        assert await next(asyncio.as_completed(waiting)) == 429
        for task in stalled:
            task.cancel()
        await until(lambda: rig.state.body_budget.used == 0)


@pytest.mark.parametrize(("chunk", "stall_seconds", "request_timeout"), [(1, 0.1, 60), (64 * KIB, 60, 0.1)])
@synchronous
async def test_an_upload_that_trickles_or_never_ends_is_given_up(monkeypatch, chunk, stall_seconds, request_timeout):
    async def read():
        await asyncio.sleep(0.01)
        return b" " * chunk

    monkeypatch.setattr(uploads, "STALL_SECONDS", stall_seconds)
    budget = BodyBudget(64 * MIB, request_timeout)
    with Upload(budget) as upload:
        with pytest.raises(RefusedError, match="too slowly") as caught:
            await asyncio.wait_for(upload.receive(read, 0, 32 * MIB), 10)
        assert (caught.value.status, budget.used) == (408, 0)


@synchronous
async def test_a_body_of_unknown_length_moves_to_the_class_of_its_size():
    async def read():
        return next(chunks, b"")

    chunks, budget = iter([b" " * 50 * KIB] * 30), BodyBudget(16 * MIB)
    with contextlib.ExitStack() as stack:
        body = await stack.enter_context(Upload(budget)).receive(read, 0, 32 * MIB)
        assert budget.used == budget.class_of(2 * MIB).used == len(body) == 1500 * KIB
    assert budget.used == 0


@synchronous
async def test_workers_register_and_tiny_prompts_queue_by_priority_while_the_class_of_small_bodies_is_full():
    limits = {"max_body_memory": 1, "max_concurrent_requests": 1, "queue_size": 3}
    async with balancer([WORKER], [WORKER | {"/generate": in_turn(hang, succeed)}], **limits) as rig:
        size_class = rig.state.body_budget.class_of(64 * KIB)
        held = [asyncio.create_task(rig.post(of_size(size_class.limit // 4))) for _ in range(4)]
        await until(lambda: size_class.used == size_class.limit and len(rig.seen) == 2)
        assert (await rig.post(of_size(5 * KIB)))[0] == 429
        registration = json.dumps({"mode": "prefill", "registry_url": next(iter(rig.workers))}).encode()
        for size in (0, 10 * KIB):
            assert (await rig.call("POST", "/register", data=registration.ljust(size)))[0] == 200
            assert (await rig.call("POST", "/abort_request", data=b'{"rid": "x"}'.ljust(size)))[0] == 200
        urgent = asyncio.create_task(rig.post({"text": "hi", "priority": 100}))
        status, content = await next(asyncio.as_completed(held))
        assert (status, b"higher priority" in content) == (429, True)
        for task in held:
            task.cancel()
        assert (await urgent)[0] == 200


@synchronous
async def test_tiny_bodies_that_have_arrived_never_fill_their_class():
    async def read():
        return next(chunks, b"")

    budget = BodyBudget(MIB)
    for _ in range(100):
        chunks = iter([b" " * KIB] * 4)
        assert len(await Upload(budget).receive(read, 4 * KIB, MIB)) == 4 * KIB
    assert budget.used == 0


@contextlib.asynccontextmanager
async def unread_request(rig, size):
    """Gives the reader of a connection that takes next to nothing until that is used."""
    end = socket.socket()
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    end.connect(("127.0.0.1", rig.port))
    reader, writer = await asyncio.open_connection(sock=end, limit=KIB)
    with contextlib.closing(writer):
        writer.write(b"POST /generate HTTP/1.0\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % size)
        writer.write(b"{}".ljust(size))
        yield reader


@synchronous
async def test_a_body_is_freed_when_its_answer_is_complete_though_the_client_has_not_read_it():
    content = b" " * 8 * MIB

    async def answer_at_length(request):
        return web.Response(body=content)

    async with balancer([succeed], [answer_at_length]) as rig:
        tracemalloc.start()
        try:
            async with unread_request(rig, 24 * MIB) as reader:
                assert b"200" in await reader.readline()
                assert (rig.state.num_open_requests, rig.state.body_budget.used) == (1, 0)
                assert tracemalloc.get_traced_memory()[0] < 24 * MIB
        finally:
            tracemalloc.stop()


@synchronous
async def test_a_stream_that_is_not_read_gives_way_only_when_it_is_overdue_and_its_class_is_full(monkeypatch):
    flood = counting(1, *[b"data: %b\n\n" % (b"a" * 64 * KIB)] * 400)
    async with balancer([succeed], [in_turn(flood, succeed)], max_body_memory=12) as rig:
        size_class = rig.state.body_budget.class_of(3 * MIB)
        async with unread_request(rig, 3 * MIB) as reader:
            await until(lambda: size_class.unread and time.monotonic() - min(size_class.unread.values()) > 0.3)
            assert (await rig.post(of_size(3 * MIB)))[0] == 429
            monkeypatch.setattr(uploads, "UNREAD_SECONDS", 0)
            assert (await rig.post(of_size(MIB + KIB)))[0] == 200
            assert size_class.used == 3 * MIB
            assert (await rig.post(of_size(3 * MIB)))[0] == 200
            *_, error, done, _ = (await reader.read()).split(b"\n\n")
        assert (json.loads(error.removeprefix(b"data: "))["code"], done) == (429, b"data: [DONE]")
        await rig.idle()
        assert (rig.state.body_budget.used, size_class.unread) == (0, {})
