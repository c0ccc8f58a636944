"""The memory budget and the deadline for request bodies."""

import asyncio
import contextlib

import pytest

from router import uploads
from router.refusal import RefusedError
from router.uploads import BodyBudget, Upload
from tests.router.scripted import balancer, succeed, synchronous, until

KIB, MIB = 1 << 10, 1 << 20


async def stall(rig, declared, sent, path="/generate"):
    """The status that an upload ends with."""
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {declared}\r\n\r\n"
    return await rig.raw(head.encode() + b" " * sent)


def of_size(size):
    return b'{"text": "%b"}' % (b"a" * (size - 12))


@synchronous
async def test_a_body_counts_until_its_request_ends_and_only_against_those_of_its_size():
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
        await until(lambda: rig.fleet.bodies.used == 0)
        assert (await rig.post(of_size(8 * MIB)))[0] == 200  # alone, it may be larger than its class's share


@pytest.mark.parametrize(("size", "path"), [(60 * KIB, "/generate"), (60 * KIB, "/register"), (180 * KIB, "/generate")])
@synchronous
async def test_stalled_uploads_stay_within_the_budget_and_give_way_to_a_request_that_comes_whole(size, path):
    async with balancer([succeed], [succeed], max_body_memory=1) as rig:
        size_class = rig.fleet.bodies.class_of(size)
        stalled = [asyncio.create_task(stall(rig, size, size - 1, path)) for _ in range(20)]
        await until(lambda: sum(task.done() for task in stalled) + len(size_class.arriving) == 20)
        assert size_class.limit - size < size_class.used <= size_class.limit
        waiting = [task for task in stalled if not task.done()]
        await asyncio.sleep(size_class.patience)
        assert (await rig.post(of_size(size)))[0] == 200
        assert await next(asyncio.as_completed(waiting)) == 429
        for task in stalled:
            task.cancel()
        await until(lambda: rig.fleet.bodies.used == 0)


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
