"""A worker is lost, and the client cannot tell. Or the request is to blame, and is stopped."""

import asyncio
import json
import socket

import pytest
from aiohttp import web

from router.protocol.stream import DONE
from tests.router.scripted import (
    balancer,
    become,
    counted,
    counting,
    cut,
    die,
    emit,
    event,
    fail,
    freeze,
    hang,
    health,
    in_turn,
    resume_log_of,
    say,
    succeed,
    synchronous,
    until,
)

TCP_REPAIR = 19


def fail_event(status):
    return b':!fail %d\ndata: {"error": {"message": "the real cause"}}\n\n' % status


def error_of(stream):
    *_, error, done, _ = stream.split(b"\n\n")
    assert done == b"data: [DONE]"
    return json.loads(error.removeprefix(b"data: "))["error"]["message"]


def alone_or(paired, alone):
    async def handler(request):
        return await (alone if "x-pdserve-alone" in request.headers else paired)(request)

    return handler


def healthy(rig):
    return sum(worker.status == "ok" for worker in rig.registry.workers.values())


@pytest.mark.parametrize(
    "fault",
    [(die,), (b":0 4\ndata: 4\n", die), (freeze,), (cut,)]
    + [(b":0 4\n" + fail_event(status),) for status in (409, 429, 502, 503)],
    ids=["dies", "dies within an event", "freezes", "is cut off", "409", "429", "502", "503"],
)
@synchronous
async def test_a_stream_goes_on_elsewhere_from_the_resume_log_of_what_the_client_has(fault):
    decode = in_turn(counting(b':{"id": 1}\n\n', 4, *fault), counting())
    async with balancer([succeed], [decode, decode], heartbeat_timeout=0.5 if freeze in fault else 30) as rig:
        assert await rig.post({"text": "a"}) == (200, counted())
        await rig.idle()
        assert (await rig.metric("failovers"), await rig.metric("streamed_tokens")) == (1, 10)
    assert len(rig.seen) == 4 and len({leg.worker for leg in rig.seen}) == 3
    assert len({leg.headers["x-pdserve-seed"] for leg in rig.seen}) == 1
    for leg in rig.seen[2:]:
        log_lines, body = resume_log_of(leg.headers, leg.body)
        assert (log_lines, body["text"]) == ([b':{"id": 1}', b":0 0", b":0 1", b":0 2", b":0 3"], "a")


@synchronous
async def test_a_worker_that_dies_after_its_last_event_has_answered():
    async with balancer([succeed], [counting(10, DONE, die)]) as rig:
        assert await rig.post() == (200, counted())
        assert await rig.metric("failovers") == 0


@synchronous
async def test_a_prefill_worker_that_dies_is_replaced_only_if_the_state_has_not_crossed():
    crossed = asyncio.Event()

    async def dying(request):
        await die(request)
        return web.Response()

    async def late(request):
        await crossed.wait()
        return await dying(request)

    async def outlive(_):
        await asyncio.sleep(0.05)
        crossed.set()
        await until(lambda: not any(w.calls for w in rig.registry.monitored() if w.role == "prefill"))

    prefill = in_turn(dying, late)
    async with balancer([prefill, prefill], [in_turn(hang, counting(1, outlive))]) as rig:
        assert await rig.post() == (200, counted())
        assert (await rig.metric("retries"), await rig.metric("failovers")) == (1, 0)


@synchronous
async def test_a_fail_event_that_blames_the_request_reaches_the_client():
    decode = in_turn(counting(b":a note\n\n", fail_event(400)), counting(2, fail_event(400)))
    async with balancer([succeed], [decode, decode]) as rig:
        assert await rig.call("POST", "/generate", json={}) == (400, {"error": {"message": "the real cause"}})
        status, content = await rig.post()
        assert (status, content.startswith(event(0) + event(1)), error_of(content)) == (200, True, "the real cause")
        assert (await rig.metric("retries"), await rig.metric("failovers"), healthy(rig)) == (0, 0, 3)


@synchronous
async def test_with_no_worker_left_a_stream_ends_with_the_cause(monkeypatch):
    monkeypatch.setattr("router.policy.placement.GRACE_SECONDS", 0.1)
    async with balancer([succeed], [counting(3, die)], strict_roles=True) as rig:
        message = error_of((await rig.post())[1])
        await rig.idle()
    assert message.startswith("lost the decode worker") and "no decode worker is available" in message


@synchronous
async def test_the_other_role_serves_alone_and_says_so():
    async with balancer([alone_or(succeed, counting())], [counting(3, die)]) as rig:
        assert await rig.post() == (200, counted())
        async with rig.open("POST", "/generate", json={"text": "a"}) as response:
            assert (response.headers["x-pdserve-fallback"], await response.read()) == ("prefill", counted())
        assert await rig.metric('fallbacks_total{role="prefill"}') == 2
    assert json.loads(rig.seen[-1].body) == {"text": "a"}


@synchronous
async def test_a_decode_worker_that_cannot_reach_its_prefill_worker_does_without():
    async with balancer([hang], [alone_or(say({}, 503), succeed)], attempts=2) as rig:
        async with rig.open("POST", "/generate", json={}) as response:
            assert (response.status, response.headers["x-pdserve-fallback"]) == (200, "decode")
        await rig.idle()
        assert (await rig.metric("retries"), healthy(rig)) == (2, 2)


@synchronous
async def test_the_decode_leg_alone_is_told_when_to_prefill_by_itself():
    async with balancer([succeed], [counting()], local_prefill_below=64) as rig:
        async with rig.open("POST", "/generate", json={}) as response:
            assert "x-pdserve-fallback" not in response.headers
        await until(lambda: len(rig.seen) == 2)
        told = {rig.registry.workers[leg.worker].role: leg.headers.get("x-pdserve-local-below") for leg in rig.seen}
    assert told == {"prefill": None, "decode": "64"}


@pytest.mark.parametrize(
    "poison", [(die,), (1, die), (become("stuck"), fail_event(503))], ids=["at once", "after a token", "with a 503"]
)
@synchronous
async def test_a_request_that_kills_workers_is_stopped(poison):
    async def slow_health(request):
        await asyncio.sleep(0.15)
        return await health(request)

    async with balancer([succeed], [{"/generate": counting(*poison), "/health": slow_health}] * 5) as rig:
        content = (await rig.post())[1]
        killed = [leg.worker for leg in rig.seen if rig.registry.workers[leg.worker].role == "decode"]
        assert (len(killed), len(set(killed)), healthy(rig)) == (3, 3, 3)
    assert killed[0].encode() in content or b"the real cause" in content


@synchronous
async def test_a_request_that_kills_workers_is_kept_from_the_last(monkeypatch):
    monkeypatch.setattr("router.policy.placement.GRACE_SECONDS", 0.1)
    async with balancer([alone_or(succeed, counting(die))], [counting(die)] * 2, attempts=9) as rig:
        status, content = await rig.post()
        assert (status, b"kept from it" in content, healthy(rig)) == (503, True, 1)


@synchronous
async def test_nor_does_it_migrate_to_the_last():
    leaving = counting(1, become("draining"), b":!copy a\n\n", b":!move b\n\n")
    decode = in_turn(counting(die), counting(die), leaving)
    async with balancer([succeed], [decode] * 3) as rig:
        assert (await rig.post(), await rig.metric("moves")) == ((200, counted()), 0)
        assert not any(b":!" in leg.body for leg in rig.seen)


@synchronous
async def test_a_connection_that_its_worker_has_forgotten_is_found_out(monkeypatch):
    async def forget(request):
        await asyncio.sleep(0.1)
        request.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        request.transport.abort()

    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        except OSError:
            pytest.skip("it takes CAP_NET_ADMIN to close a connection in silence")
    monkeypatch.setattr("router.http.worker_client.KEEP_ALIVE_SECONDS", 1)
    async with balancer([succeed], [in_turn(counting(2, forget), counting())], timeout=10) as rig:
        assert await rig.post() == (200, counted())


@synchronous
async def test_an_answer_that_advances_outlives_more_losses_than_attempts_but_not_any_number():
    async with balancer([succeed], [counting(2, die)] * 6, attempts=2) as rig:
        assert (await rig.post())[1].startswith(counted().removesuffix(DONE))
    async with balancer([succeed], [counting(2, die, count=99)] * 10, attempts=2) as rig:
        assert "lost the decode worker" in error_of((await rig.post())[1])
        assert healthy(rig) == 3


@synchronous
async def test_workers_that_never_ran_it_use_up_no_attempt():
    decode = in_turn(*[say({}, 503), say({}, 429)] * 2, succeed)
    async with balancer([succeed], [decode] * 5, attempts=2, strict_roles=True) as rig:
        assert (await rig.post())[0] == 200
        assert healthy(rig) == 6


@synchronous
async def test_full_workers_refuse_a_new_request_at_once_and_are_waited_for_by_one_that_has_begun():
    full = say({}, 429)
    decode = in_turn(full, counting(3, fail_event(429)), *[full] * 3, counting())
    async with balancer([succeed], [decode], attempts=2) as rig:
        async with rig.open("POST", "/generate", json={}) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert await rig.post() == (200, counted())


@synchronous
async def test_one_attempt_means_no_failover():
    async with balancer([succeed], [counting(3, die)] * 2, attempts=1) as rig:
        assert "lost the decode worker" in error_of((await rig.post())[1])
        assert healthy(rig) == 2


@synchronous
async def test_the_first_cause_is_the_one_that_is_named():
    async with balancer([succeed], [in_turn(fail(409), say({"error": {"message": "an echo"}}, 503))]) as rig:
        assert await rig.call("POST", "/generate", json={}) == (409, {"error": {"message": "the real cause"}})


@synchronous
async def test_one_deadline_spans_all_attempts():
    async def slow(_):
        await asyncio.sleep(0.3)

    async with balancer([succeed], [counting(2, slow, cut)] * 6, timeout=0.5) as rig:
        assert "deadline" in error_of((await rig.post())[1])
        await rig.idle()


@synchronous
async def test_an_answer_whose_resume_log_is_too_large_is_whole_or_an_error(monkeypatch):
    monkeypatch.setattr("router.proxy.resume_log.MAX_RESUME_LOG_BYTES", 1 << 18)
    large = b":" + b"x" * (1 << 18) + b"\n\n"
    decode = in_turn(counting(2, large), counting(2, large, 2, fail_event(503)), counting())
    async with balancer([succeed], [decode, decode]) as rig:
        assert await rig.post() == (200, counted())
        assert "too long to be continued" in error_of((await rig.post())[1])


@pytest.mark.parametrize("role", ["prefill", "decode"])
@synchronous
async def test_a_kept_connection_that_was_closed_costs_no_request(role):
    known = set()

    async def once_a_connection(request):
        if request.transport in known:
            request.transport.abort()
        known.add(request.transport)
        return await succeed(request)

    async def slow(request):
        await asyncio.sleep(0.1)
        return await succeed(request)

    legs = ([once_a_connection], [slow]) if role == "prefill" else ([succeed], [once_a_connection])
    async with balancer(*legs, attempts=1) as rig:
        assert [(await rig.post())[0] for _ in range(3)] == [200] * 3
    assert len({json.loads(leg.body)["bootstrap_room"] for leg in rig.seen}) == 5


@synchronous
async def test_a_death_on_a_kept_connection_counts_as_a_loss():
    async def killed_by_poison(request):
        if b"poison" in await request.read():
            await die(request)
        return await succeed(request)

    policies = dict.fromkeys(("prefill", "decode"), "round_robin")
    async with balancer([succeed], [killed_by_poison] * 4, attempts=2, policies=policies) as rig:
        for _ in range(4):
            await rig.post()
        assert ((await rig.post({"text": "poison"}))[0], healthy(rig)) == (502, 3)


@synchronous
async def test_a_whole_answer_cannot_continue_a_stream():
    async with balancer([succeed], [in_turn(counting(2, fail_event(503)), succeed, counting())]) as rig:
        assert await rig.post() == (200, counted())


@synchronous
async def test_a_request_that_is_not_streamed_may_be_answered_by_a_control_event():
    async with balancer([succeed], [emit(b":0 1\n\n", b':!whole\ndata: {"text": "ok"}\n\n')]) as rig:
        assert await rig.call("POST", "/generate", json={}) == (200, {"text": "ok"})
