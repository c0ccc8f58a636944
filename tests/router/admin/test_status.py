"""What the balancer tells of requests that went wrong."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from router.admin import status
from router.http import server
from router.protocol.headers import StageTimes
from router.proxy import relay
from router.telemetry import request_log
from tests.router.proxy.test_migration import CUTOVER, PRECOPY, copied, described, wait_for
from tests.router.scripted import balancer, counted, counting, cut, fail, hang, in_turn, succeed, synchronous, until


@pytest.fixture
def traced():
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return SimpleNamespace(tracer=provider.get_tracer("test"), spans=spans.get_finished_spans)


async def shown(rig):
    await rig.idle()
    return (await rig.call("GET", "/status"))[1]


@synchronous
async def test_a_failover_and_a_migration_are_attempts_of_one_request(traced):
    copying = wait_for(5)
    decode = described(in_turn(counting(2, cut), counting(2, PRECOPY, copying, CUTOVER, hang), copied, counting()))
    async with balancer([succeed], [decode] * 3, tracer=traced.tracer) as rig:
        copying.rig = rig
        assert await rig.post({}, headers={"x-request-id": "one"}) == (200, counted())
        (request,) = (await shown(rig))["requests"]
        assert await rig.metric('failed_attempts_total{cause="lost"}') == await rig.metric("failed_attempts") == 1
        assert await rig.metric("time_to_first_token_seconds_count") == 1
    assert [attempt["outcome"] for attempt in request["attempts"]] == ["lost", "moved", None]
    assert sum(bar["seconds"] for bar in request["bars"]) == pytest.approx(request["seconds"])
    assert (request["id"], request["tokens"]) == ("one", 10)
    assert {leg.headers["x-request-id"] for leg in rig.seen} == {"one"}
    attempts = [span for span in traced.spans() if span.name == "attempt"]
    assert [span.status.is_ok for span in attempts] == [False, True, True]
    parents = {int(leg.headers["traceparent"].split("-")[2], 16) for leg in rig.seen}
    assert parents == {span.context.span_id for span in attempts}


@synchronous
async def test_a_first_token_that_is_held_back_still_has_its_time():
    async with balancer([succeed], [counting(b":0 0\n\n", lambda _: asyncio.sleep(0.05))]) as rig:
        assert await rig.post() == (200, counted())
        assert await rig.metric("time_to_first_token_seconds_count") == 1


@pytest.mark.parametrize(("code", "cause"), [(400, "invalid"), (409, "incompatible"), (500, "internal")])
@synchronous
async def test_a_failure_is_counted_by_its_cause(code, cause):
    async with balancer([succeed], [fail(code)], attempts=1) as rig:
        assert (await rig.post())[0] == code
        (request,) = (await shown(rig))["requests"]
        assert (request["status"], request["attempts"][0]["outcome"]) == (code, cause)
        assert await rig.metric(f'failed_attempts_total{{cause="{cause}"}}') == 1


@pytest.mark.parametrize("stages", ["", "[", json.dumps({"first_token": -1})])
@synchronous
async def test_records_are_bounded_and_outlast_nonsense_from_a_worker(monkeypatch, stages):
    async def answer(_):
        return web.json_response({}, headers={"x-pdserve-stages": stages})

    monkeypatch.setattr(request_log, "MAX_RECENT", 3)
    async with balancer([succeed], [answer]) as rig:
        for number in range(5):
            await rig.post({}, headers={"x-request-id": str(number)})
        assert [request["id"] for request in (await shown(rig))["requests"]] == ["4", "3", "2"]


@synchronous
async def test_an_open_request_is_shown_and_one_whose_client_left_is_closed(traced):
    async with balancer([succeed], [counting(1, hang)], tracer=traced.tracer) as rig:
        async with rig.open("POST", "/generate", json={}) as response:
            await response.content.readline()
            (request,) = (await rig.call("GET", "/status"))[1]["requests"]
            assert (request["status"], request["id"]) == (None, response.headers["x-request-id"])
        await until(lambda: len(traced.spans()) == 3)
        assert [request["status"] for request in (await shown(rig))["requests"]] == [499]


@synchronous
async def test_a_bug_is_not_taken_for_a_client_that_left(monkeypatch):
    monkeypatch.setattr(relay, "parse_fields", lambda _: 1 / 0)
    monkeypatch.setattr(server.log, "disabled", True)
    async with balancer([succeed], [succeed]) as rig:
        assert (await rig.post())[0] == 500
        assert [request["status"] for request in (await shown(rig))["requests"]] == [500]


@synchronous
async def test_time_per_token_is_that_of_one_choice():
    async def answer(_):
        sizes = dict.fromkeys(StageTimes.__struct_fields__, 0) | {"transfer_backend": None}
        return web.json_response({}, headers={"x-pdserve-stages": json.dumps(sizes | {"tokens": 12, "choices": 4})})

    async with balancer([succeed], [answer]) as rig:
        await rig.post()
        content = await shown(rig)
    (point,), (request,) = content["points"], content["requests"]
    assert point["first_token"] + 2 * point["per_token"] == pytest.approx(request["seconds"])


@synchronous
async def test_the_page_needs_no_key_and_its_data_does():
    async with balancer([succeed], [succeed], api_key="key") as rig:
        codes = {path: (await rig.call("GET", path))[0] for path in (*status.PAGE_FILES, "/status", "/debug/handovers")}
    assert codes == dict.fromkeys(status.PAGE_FILES, 200) | {"/status": 401, "/debug/handovers": 401}
