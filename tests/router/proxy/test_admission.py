"""Overload, aborts of what waits, and the balancer's own drain."""

import asyncio
import json
import socket

import pytest

from tests.router.scripted import balancer, counted, counting, die, hang, in_turn, say, succeed, synchronous, until


class Gate:
    """A decode worker that answers when it is let."""

    def __init__(self):
        self.open, self.names = asyncio.Event(), []

    async def wait(self, request):
        self.names.append((await request.json()).get("rid"))
        await self.open.wait()

    async def answer(self, request):
        await self.wait(request)
        return await succeed(request)


async def arrive(rig, **body):
    """Returns once the balancer has it, or has answered."""
    before = await taken(rig)
    task = asyncio.create_task(rig.post(body))
    async with asyncio.timeout(20):
        while await taken(rig) == before:
            await asyncio.sleep(0.005)
    return task


async def taken(rig):
    return await rig.metric("running_requests", "queued_requests", "requests_total")


async def statuses(tasks):
    return [status for status, _ in await asyncio.gather(*tasks)]


@synchronous
async def test_past_a_full_queue_a_request_gets_a_429_that_says_when_to_retry():
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=2, queue_size=1) as rig:
        tasks = [await arrive(rig) for _ in range(3)]
        async with rig.open("POST", "/generate", json={}) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert (await rig.metric("running_requests"), await rig.metric("queued_requests")) == (2, 1)
        gate.open.set()
        assert await statuses(tasks) == [200] * 3


@synchronous
async def test_higher_priority_goes_first_and_displaces_the_last_of_the_lowest():
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=1, queue_size=3) as rig:
        priorities = {"running": -9, "a": None, "b": 0, "c": 1, "d": 10**30, "e": 0, "f": "high"}
        tasks = [await arrive(rig, rid=name, priority=priority) for name, priority in priorities.items()]
        gate.open.set()
        assert await statuses(tasks) == [200, 200, 429, 200, 200, 429, 400]
    assert gate.names == ["running", "d", "c", "a"]


@synchronous
async def test_the_queue_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("router.proxy.admission.QUEUE_BYTES", 2500)
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=1) as rig:
        sizes = [(0, 0), (1000, 0), (1000, 0), (1000, 0), (3000, 2), (1000, 1)]
        tasks = [await arrive(rig, text="a" * size, priority=priority) for size, priority in sizes]
        gate.open.set()
        assert await statuses(tasks) == [200, 200, 429, 429, 429, 200]


@synchronous
async def test_a_request_waits_no_longer_than_the_queue_timeout():
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=1, queue_timeout=0.1) as rig:
        first = await arrive(rig)
        status, content = await rig.post()
        assert (status, b"within 0.1 s" in content, await rig.metric("queued_requests")) == (429, True, 0)
        gate.open.set()
        await first


@synchronous
async def test_clients_that_leave_free_their_places():
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=1, queue_size=1) as rig:
        running, queued = await arrive(rig, rid="a"), await arrive(rig, rid="b")
        queued.cancel()
        await until(lambda: rig.state.num_open_requests == 1 and gate.names)
        last = await arrive(rig, rid="c")
        running.cancel()
        await until(lambda: gate.names == ["a", "c"])
        gate.open.set()
        assert (await last)[0] == 200
        await rig.idle()
        assert (await rig.metric("running_requests"), await rig.metric('requests_total{status="499"}')) == (0, 2)


@synchronous
async def test_the_limit_follows_what_the_workers_can_run():
    gate = Gate()
    decode = {"/generate": gate.answer, "/health": say({"max_running": 1})}
    async with balancer([succeed], [decode]) as rig:
        tasks = [await arrive(rig) for _ in range(9)]
        assert await rig.metric("running_requests") == 4
        rig.registry.add("decode", await rig.worker(decode))
        await until(lambda: len(gate.names) == 8)
        gate.open.set()
        assert await statuses(tasks) == [200] * 9


@synchronous
async def test_a_stream_that_is_continued_does_not_queue_again():
    gate = Gate()
    decode = in_turn(counting(2, gate.wait, die), counting(), succeed)
    async with balancer([succeed], [decode] * 2, max_concurrent_requests=1) as rig:
        first, second = await arrive(rig), await arrive(rig, priority=9)
        gate.open.set()
        assert await asyncio.gather(first, second) == [(200, counted()), (200, b'{"text": "ok"}')]


@pytest.mark.parametrize(("body", "ends"), [({"rid": "b"}, [499, 499, 200]), ({"abort_all": True}, [499] * 3)])
@synchronous
async def test_an_abort_reaches_requests_that_no_worker_has(body, ends):
    gate = Gate()
    prefill, decode = ({"/generate": own, "/abort_request": succeed} for own in (succeed, gate.answer))
    async with balancer([prefill], [decode], max_concurrent_requests=1) as rig:
        tasks = [await arrive(rig, rid=rid) for rid in ("b", "b", ["a", "b"], "bb")]
        assert (await rig.call("POST", "/abort_request", json=body))[0] == 200
        gate.open.set()
        assert await statuses(tasks) == [200, *ends]  # the first is its worker's to end
    assert [json.loads(leg.body) for leg in rig.seen if leg.path == "/abort_request"] == [body] * 2


@synchronous
async def test_a_request_that_was_aborted_is_not_continued():
    gate = Gate()
    prefill, decode = ({"/generate": own, "/abort_request": succeed} for own in (succeed, counting(2, gate.wait, die)))
    async with balancer([prefill], [decode] * 2) as rig:
        stream = await arrive(rig, rid="a")
        await rig.call("POST", "/abort_request", json={"rid": "a"})
        gate.open.set()
        assert b"lost the decode worker" in (await stream)[1]
        assert gate.names == ["a"]


@synchronous
async def test_the_rest_of_a_batch_is_continued():
    gate = Gate()
    decode = {"/generate": in_turn(counting(2, gate.wait, die), counting()), "/abort_request": succeed}
    async with balancer([{"/generate": succeed, "/abort_request": succeed}], [decode] * 2) as rig:
        stream = await arrive(rig, rid=["a", "b"])
        await rig.call("POST", "/abort_request", json={"rid": "a"})
        gate.open.set()
        assert await stream == (200, counted())


@synchronous
async def test_an_abort_that_the_workers_miss_still_ends_the_request(monkeypatch):
    monkeypatch.setattr("router.proxy.relay.ABORT_SECONDS", 0.1)
    deaf = {"/generate": hang, "/abort_request": succeed}
    async with balancer([deaf], [deaf]) as rig:
        task = await arrive(rig, rid="a")
        await until(lambda: len(rig.seen) == 2)
        await rig.call("POST", "/abort_request", json={"rid": "a"})
        assert (await task)[0] == 499
        await rig.hung_up.wait()


@synchronous
async def test_requests_for_a_model_that_is_loading_take_no_place_from_another_and_are_bounded():
    ready = {"/generate": succeed, "/health": say({"model": "a"})}
    async with balancer([ready], [ready], max_concurrent_requests=1, queue_size=1) as rig:
        loading = rig.registry.add(
            "decode", await rig.worker({"/health": say({"model": "b", "status": "starting"}, 503)})
        )
        await until(lambda: loading.status == "starting")
        waiting = [asyncio.create_task(rig.post({"model": "b"})) for _ in range(2)]
        await until(lambda: rig.state.num_open_requests == 2)
        assert [(await rig.post({"model": name}))[0] for name in "ab"] == [200, 429]
        for task in waiting:
            task.cancel()


@synchronous
async def test_a_request_is_open_until_its_last_byte_has_left_the_process(monkeypatch):
    def with_small_buffers(*arguments, create=socket.create_server):
        (listener := create(*arguments)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(socket, "create_server", with_small_buffers)
    async with balancer([succeed], [say({"text": "x" * 50_000})]) as rig:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", rig.port))
            client.sendall(b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n{}")
            await asyncio.to_thread(client.recv, 1)
            assert rig.state.num_open_requests == 1
        await rig.idle()


@synchronous
async def test_a_draining_balancer_finishes_what_it_has_and_refuses_the_rest():
    gate = Gate()
    async with balancer([succeed], [gate.answer], max_concurrent_requests=1) as rig:
        tasks = [await arrive(rig) for _ in range(2)]
        draining = asyncio.create_task(rig.state.drain())
        async with rig.open("POST", "/generate", json={}) as response:
            assert (response.status, response.headers["connection"], draining.done()) == (503, "close", False)
        gate.open.set()
        assert await statuses(tasks) == [200, 200]
        await asyncio.wait_for(draining, 10)
