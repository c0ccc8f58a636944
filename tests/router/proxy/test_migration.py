"""The control events of a draining worker."""

import asyncio

import pytest
from aiohttp import web

from tests.router.scripted import (
    balancer,
    become,
    counted,
    counting,
    die,
    emit,
    hang,
    in_turn,
    resume_log_of,
    say,
    succeed,
    synchronous,
    until,
)

PRECOPY, CUTOVER, QUEUED = b":!copy one\n\n", b":!move two\n\n", b":!queued\n\n"
DRAIN = become("draining")


def described(handler):
    """A decode worker that says its bootstrap port."""
    return {"/generate": handler, "/health": say({"bootstrap_port": 9001})}


async def copied(_):
    return web.Response()


def wait_for(count):
    """A step: until the target has had this many requests."""

    async def step(_):
        await until(lambda: len(step.rig.seen) >= count)
        await asyncio.sleep(0.05)

    return step


@synchronous
async def test_a_stream_migrates_with_its_resume_log_and_the_old_worker_is_heard_no_more():
    copying = wait_for(3)
    old = counting(2, PRECOPY, 2, copying, CUTOVER + b":0 4\ndata: stray\n\n", hang)
    decode = described(in_turn(old, copied, counting()))
    async with balancer([succeed], [decode, decode], attempts=1) as rig:
        copying.rig = rig
        assert await rig.post({"text": "a"}) == (200, counted())
        await asyncio.wait_for(rig.hung_up.wait(), 10)
        await rig.idle()
        assert (await rig.metric("moves"), await rig.metric("failovers")) == (1, 0)
    *first, copy, move = rig.seen
    assert copy.worker == move.worker not in {leg.worker for leg in first}
    for leg, count, control in ((copy, 2, b":!copy one"), (move, 4, b":!move two")):
        log_lines, body = resume_log_of(leg.headers, leg.body)
        assert log_lines == [b":0 %d" % number for number in range(count)] + [control]
        assert (body["text"], body["bootstrap_port"], "x-pdserve-alone" in leg.headers) == ("a", 9001, False)


@synchronous
async def test_a_request_that_is_not_streamed_migrates_even_before_its_precopy_is_answered():
    copying = wait_for(3)
    old = counting(b":0 0\n:0 1\n" + PRECOPY, copying, b":0 2\n" + CUTOVER, hang)
    decode = in_turn(old, hang, emit(b':!whole\ndata: {"text": "ok"}\n\n'))
    async with balancer([succeed], [decode, decode]) as rig:
        copying.rig = rig
        assert await rig.call("POST", "/generate", json={}) == (200, {"text": "ok"})
    assert rig.seen[-1].body.startswith(b":0 0\n:0 1\n:0 2\n:!move two\n{")


@pytest.mark.parametrize("target", [say({}, 503), hang], ids=["refuses", "hangs"])
@synchronous
async def test_when_a_cutover_fails_the_old_worker_goes_on(monkeypatch, target):
    monkeypatch.setattr("router.proxy.attempt.CUTOVER_SECONDS", 0.3)
    copying = wait_for(3)
    decode = in_turn(counting(2, PRECOPY, copying, CUTOVER), copied, target)
    async with balancer([succeed], [decode, decode]) as rig:
        copying.rig = rig
        assert await rig.post() == (200, counted())
        await rig.idle()
        assert (len(rig.seen), await rig.metric("moves")) == (4, 0)


@synchronous
async def test_after_a_failed_precopy_another_target_is_tried():
    refused, copying = wait_for(3), wait_for(4)
    decode = in_turn(counting(2, PRECOPY, refused, PRECOPY, copying, CUTOVER, hang), say({}, 503), copied, counting())
    async with balancer([succeed], [decode] * 3) as rig:
        refused.rig = copying.rig = rig
        assert await rig.post() == (200, counted())
    assert len({leg.worker for leg in rig.seen}) == 4


@synchronous
async def test_a_target_that_dies_is_replaced_like_any_worker():
    copying = wait_for(3)
    decode = in_turn(counting(2, DRAIN, PRECOPY, copying, CUTOVER, hang), copied, counting(3, die), counting())
    async with balancer([succeed], [decode] * 3) as rig:
        copying.rig = rig
        assert await rig.post() == (200, counted())
        await rig.idle()
    assert resume_log_of(rig.seen[-1].headers, rig.seen[-1].body)[0] == [b":0 %d" % number for number in range(5)]


@synchronous
async def test_with_nobody_to_take_it_a_request_stays():
    async with balancer([succeed], [counting(DRAIN, QUEUED, 2, PRECOPY, CUTOVER)], strict_roles=True) as rig:
        assert await rig.post() == (200, counted())
        assert [worker.status for worker in rig.registry.workers.values()] == ["ok", "draining"]
        assert not any("x-pdserve-notes" in leg.headers for leg in rig.seen)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@synchronous
async def test_a_queued_request_leaves_a_draining_worker_and_uses_up_no_attempt(role):
    both = wait_for(2)
    leaving, other = in_turn(counting(both, DRAIN, b":a note\n" + QUEUED, hang), counting()), in_turn(hang, counting())
    legs = ([leaving, leaving], [other]) if role == "prefill" else ([other], [leaving, leaving])
    async with balancer(*legs, attempts=1) as rig:
        both.rig = rig
        assert await rig.post() == (200, counted())
        await asyncio.wait_for(rig.hung_up.wait(), 10)
        await rig.idle()
        assert (await rig.metric("requeues"), await rig.metric("retries")) == (1, 0)
    assert len({leg.worker for leg in rig.seen}) == 3
