import asyncio
import errno
import gc
import json
import time

import aiohttp
import pytest
from aiohttp import web

from router.protocol.stream import DONE
from router.proxy.relay import RequestRelay
from router.workers.registry import WorkerRegistry
from tests.router.scripted import (
    balancer,
    counted,
    counting,
    emit,
    fail,
    hang,
    in_turn,
    say,
    succeed,
    synchronous,
    until,
)


@synchronous
async def test_both_legs_get_one_body_and_nothing_that_is_the_balancers_to_say():
    body = rb"""{"text": "\u00e9", "bootstrap_host": "2.2.2.2", "bootstrap_room": 5, "\u0062ootstrap_x": 1,
        "resume": [1], "resum\u0065_ids": [2], "disagg_prefill_dp_rank": 0}"""
    headers = {"x-pdserve-seed": "x", "x-pdserve-resume": "1", "cookie": "a=b", "authorization": "Bearer theirs"}
    async with balancer([succeed], [emit(DONE)]) as rig:
        await rig.post(body, headers=headers)
    assert rig.seen[0].body == rig.seen[1].body
    sent = json.loads(rig.seen[0].body)
    assert sent.pop("bootstrap_room") != 5
    assert sent == {"text": "é", "bootstrap_host": "127.0.0.1", "bootstrap_port": 8998}
    for leg in rig.seen:
        assert leg.headers["x-pdserve-whole"] == "1"
        assert headers.items() & leg.headers.items() == {("authorization", "Bearer theirs")}


@pytest.mark.parametrize("legs", [(fail(400), hang), (hang, fail(400)), (fail(503), hang)])
@synchronous
async def test_a_failed_leg_gives_its_cause_and_cancels_the_other(legs):
    async with balancer([legs[0]], [legs[1]], strict_roles=True) as rig:
        status, content = await rig.post()
        await asyncio.wait_for(rig.hung_up.wait(), 10)
    assert status >= 400 and b"the real cause" in content
    assert len(rig.seen) == (6 if status == 503 else 2)


@pytest.mark.parametrize("status", [404, 409, 503])
@synchronous
async def test_a_worker_fault_is_retried_elsewhere_with_the_same_seed_and_a_new_room(status):
    async with balancer([succeed], [fail(status), succeed]) as rig:
        assert await rig.post() == (200, b'{"text": "ok"}')
    assert len({json.loads(leg.body)["bootstrap_room"] for leg in rig.seen}) == 2
    assert len({leg.headers["x-pdserve-seed"] for leg in rig.seen}) == 1


@synchronous
async def test_a_random_seed_makes_the_seeds_of_requests_repeatable():
    seeds = []
    for random_seed in (5, 5, None):
        async with balancer([succeed], [succeed], random_seed=random_seed) as rig:
            for _ in range(2):
                await rig.post()
        seeds.append({leg.headers["x-pdserve-seed"] for leg in rig.seen})
    assert (len(seeds[0]), seeds[0] == seeds[1] != seeds[2]) == (2, True)


@synchronous
async def test_a_bad_request_is_not_retried():
    async with balancer([succeed], [fail(400), succeed]) as rig:
        assert (await rig.post())[0] == 400


@synchronous
async def test_events_pass_whole_without_their_token_lines():
    large = b"data: " + b"x" * 20_000_000 + b"\n\n"
    chunks = (b":0 5\nda", b"ta: :1\n", b"\n:0 6\n:1 7\n:0 8\n" + large[:70_000], large[70_000:] + b"data: [DONE]\n\n")
    async with balancer([succeed], [emit(*chunks)]) as rig:
        assert await rig.post() == (200, b"data: :1\n\n" + large + DONE)
        assert "pdserve_lb_streamed_tokens_total 4.0" in (await rig.call("GET", "/metrics"))[1]


@pytest.mark.parametrize("cut", [False, True])
@synchronous
async def test_a_broken_stream_ends_with_an_error_and_no_half_event(cut):
    async with balancer([succeed], [emit(b"data: {}\n\n", b'data: {"ha', cut=cut)]) as rig:
        first, error, done, _ = (await rig.post())[1].split(b"\n\n")
    assert (first, done) == (b"data: {}", b"data: [DONE]")
    assert "decode worker" in json.loads(error.removeprefix(b"data: "))["error"]["message"]


@synchronous
async def test_a_stream_that_breaks_before_its_first_event_is_not_a_200():
    async with balancer([succeed], [emit(b"data: ", cut=True)], attempts=1) as rig:
        assert (await rig.post())[0] == 502


@synchronous
async def test_a_leg_does_not_hang_on_a_worker_that_can_no_longer_be_reached(monkeypatch):
    async def unreachable(*_):
        raise aiohttp.ClientOSError(errno.ENETUNREACH, "Network is unreachable")

    async def lose_route(request):
        monkeypatch.setattr(WorkerRegistry, "_probe", unreachable)
        await hang(request)

    async with balancer([succeed], [lose_route], heartbeat_timeout=0.5, attempts=1) as rig:
        status, content = await rig.post()
    assert status == 503 and b"lost the decode worker" in content


@synchronous
async def test_a_request_ends_at_its_deadline():
    async with balancer([hang], [hang], timeout=0.3) as rig:
        status, content = await rig.post()
        await asyncio.wait_for(rig.hung_up.wait(), 10)
    assert status == 504 and b"deadline" in content


@synchronous
async def test_requests_are_spread_over_the_workers():
    def named(name):
        async def handler(request):
            return web.json_response(name)

        return handler

    async with balancer([succeed], [named(1), named(2)]) as rig:
        assert sorted([(await rig.post())[1] for _ in range(4)]) == [b"1", b"1", b"2", b"2"]


@pytest.mark.parametrize("wakes", [True, pytest.param(False, marks=pytest.mark.matrix)])
@synchronous
async def test_a_client_that_does_not_read_holds_back_its_own_worker_alone_until_its_deadline(monkeypatch, wakes):
    monkeypatch.setattr("router.http.client_stream.FINAL_ERROR_SECONDS", 20 if wakes else 0.1)
    written = []

    async def flood(request):
        if b"flood" not in await request.read():
            return await succeed(request)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(256):
            await response.write(b"data: " + b"x" * (1 << 20) + b"\n\n")
            written.append(1)
        return response

    async with (
        balancer([succeed], [flood], timeout=1) as rig,
        rig.open("POST", "/generate", json={"flood": 1}) as stream,
    ):
        assert (await rig.post())[0] == 200
        await until(lambda: not any(worker.requests for worker in rig.registry.monitored()))
        if wakes:
            assert b"deadline" in (await stream.read()).split(b"\n\n")[-3]
        async with asyncio.timeout(20):
            while 'status="504"' not in (await rig.call("GET", "/metrics"))[1]:
                await asyncio.sleep(0.05)
    assert len(written) < 100  # the rest is what four sockets may buffer


@synchronous
async def test_an_aborted_request_is_an_answer_and_is_not_sent_again():
    aborted = {"meta_info": {"finish_reason": {"type": "abort"}}}
    async with balancer([say(aborted)], [say(aborted), succeed]) as rig:
        assert await rig.call("POST", "/generate", json={}) == (200, aborted)
        await until(lambda: len(rig.seen) == 2)


@synchronous
async def test_one_attempt_means_no_retry():
    async with balancer([succeed], [fail(503), succeed], attempts=1) as rig:
        assert (await rig.post())[0] == 503


@synchronous
async def test_a_client_that_reads_late_gets_all_of_a_stream_that_failed_over_meanwhile():
    large = b"data: " + b"x" * (1 << 20) + b"\n\n"
    decode = in_turn(counting(1, *[large] * 24, 1, b":!fail 503\ndata: {}\n\n"), counting(*[large] * 24))
    async with balancer([succeed], [decode]) as rig, rig.open("POST", "/generate", json={}) as stream:
        await asyncio.sleep(0.3)
        content = await stream.read()
    assert (content.count(large), content.replace(large, b"")) == (48, counted())


@synchronous
async def test_a_client_that_leaves_is_hung_up_for():
    async with balancer([hang], [counting(1, hang)]) as rig:
        async with rig.open("POST", "/generate", json={}) as stream:
            await stream.content.readany()
        await asyncio.wait_for(rig.hung_up.wait(), 10)
        await rig.idle()


@synchronous
async def test_each_request_has_a_deadline_of_its_own():
    async with balancer([succeed], [hang], timeout=0.6) as rig:
        first = asyncio.create_task(rig.post())
        await asyncio.sleep(0.3)
        began = time.monotonic()
        assert ((await rig.post())[0], (await first)[0]) == (504, 504)
        assert time.monotonic() - began > 0.59


@synchronous
async def test_a_client_of_http_1_0_gets_a_stream_without_chunks():
    async with balancer([succeed], [counting()]) as rig:
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
        writer.write(b"POST /generate HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}")
        assert (await asyncio.wait_for(reader.read(), 10)).partition(b"\r\n\r\n")[2] == counted()
        writer.close()


@pytest.mark.parametrize("decode", [counting(), say({}, 400), say({}, 409), hang], ids=["200", "400", "409", "504"])
@synchronous
async def test_a_request_is_freed_at_its_end_without_the_garbage_collector(decode):
    async with balancer([succeed], [decode], timeout=0.3, attempts=2) as rig:
        gc.disable()
        try:
            await rig.post()
            await rig.idle()
            assert not [
                found for found in gc.get_objects() if type(found) is RequestRelay and found._context.state is rig.state
            ]
        finally:
            gc.enable()
