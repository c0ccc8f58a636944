"""The routes that ask, command and list workers."""

import asyncio
from urllib.parse import quote

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from router.protocol.stream import DONE
from tests.router.scripted import balancer, hang, say, succeed, synchronous, until


def worker(tokens, **changes):
    return {
        "/generate": succeed,
        "/health_generate": succeed,
        "/flush_cache": say("flushed"),
        "/abort_request": succeed,
        "/server_info": say({"tokenizer_path": "t", "internal_states": [{"last_gen_throughput": tokens}]}),
        "/model_info": say({"model_path": f"m{tokens}"}),
        "/v1/models": say({"data": [{"id": "m"}]}),
        "/openapi.json": say({"openapi": "3.1.0"}),
        "/get_load": say([{"num_tokens": tokens}]),
        "/v1/loads": say({"loads": [{"dp_rank": 0}], "aggregate": {"total_tokens": tokens}}),
        "/metrics": say(f"# TYPE steps_total counter\nsteps_total {tokens}\n"),
    } | {f"/{path}": handler for path, handler in changes.items()}


async def lose(rig, url):
    await rig.workers[url].close()
    await until(lambda: rig.registry.workers[url].status != "ok")


@synchronous
async def test_reports_have_the_shapes_of_both_balancers_and_outlive_a_worker():
    async def get(*paths):
        answers = [await rig.call("GET", path) for path in paths]
        assert all(answer == (200, answers[0][1]) for answer in answers)
        return answers[0][1]

    async with balancer([worker(1)], [worker(2), worker(4)], strict_roles=True) as rig:
        prefill, decode, lost = rig.workers
        await lose(rig, lost)
        info = await get("/server_info", "/get_server_info")
        assert (info["prefill"][0]["tokenizer_path"], len(info["decode"])) == ("t", 1)
        assert info["internal_states"] == [{"last_gen_throughput": 2}]
        assert (info["router_manager"], info["workers_count"], lost in info["errors"][0]) == (True, 3, True)
        assert await get("/model_info", "/get_model_info") == {"model_path": "m1"}
        assert await get("/openapi.json") == {"openapi": "3.1.0"}
        assert await get("/v1/models/a/b") == {"id": "m"}
        assert [entry.get("num_tokens") for entry in await get("/get_load")] == [1, 2, None]
        loads = await get("/get_loads", "/v1/loads?include=core")
        assert {entry["worker"]: entry["load"] for entry in loads["workers"]} == {prefill: 1, decode: 2, lost: -1}
        assert (loads["aggregate"], loads["failed"], len(loads["loads"])) == ({"total_tokens": 3}, 1, 2)
        (family,) = text_string_to_metric_families(await get("/engine_metrics"))
        assert {sample.labels["worker_addr"]: sample.value for sample in family.samples} == {prefill: 1, decode: 2}
        assert (await get("/health", "/liveness")).items() <= (await get("/readiness")).items()
        assert lost in (await get("/health_generate"))["errors"][0]

        await lose(rig, decode)
        assert (await get("/server_info"))["internal_states"][0]["avg_spec_accept_length"] is None
        assert [(await rig.call("GET", path))[0] for path in ("/liveness", "/readiness", "/health_generate")] == [
            200,
            503,
            503,
        ]


@synchronous
async def test_a_role_that_cannot_generate_is_unhealthy():
    async with balancer([worker(1)], [worker(2, health_generate=say({"message": "no token came"}, 503))]) as rig:
        status, content = await rig.call("GET", "/health_generate")
    assert (status, "no token came" in content["message"]) == (503, True)


@pytest.mark.parametrize("junk", [say("<html> é"), say([1]), say({"data": [], "internal_states": 1}), say({}, 500)])
@synchronous
async def test_a_worker_that_talks_nonsense_is_no_500(junk):
    async with balancer([worker(1)], [dict.fromkeys(worker(2), junk)]) as rig:
        for path in ("/server_info", "/get_load", "/get_loads", "/engine_metrics", "/workers", "/v1/models/m"):
            assert (await rig.call("GET", path))[0] in (200, 502), path


@synchronous
async def test_a_flush_reaches_every_worker_and_names_those_that_are_busy_or_lost():
    async def busy(request):
        return web.Response(text="requests are running", status=200 if "timeout" in request.query else 400)

    async with balancer([worker(1)], [worker(2), worker(3, flush_cache=busy)]) as rig:
        *_, idle, working = rig.workers
        assert (await rig.call("POST", "/flush_cache?timeout=2.5"))[1]["workers_flushed"] == 3
        assert {(leg.worker, leg.path) for leg in rig.seen} == {
            (url, "/flush_cache?timeout=2.5") for url in rig.workers
        }
        status, content = await rig.call("GET", "/flush_cache")
        assert (status, content["message"]) == (400, f"the decode worker {working} answered 400: requests are running")
        await lose(rig, idle)
        status, content = await rig.call("POST", "/flush_cache?timeout=0")
        assert (status, idle in content["message"]) == (502, True)


@synchronous
async def test_a_flush_does_not_wait_for_a_worker_that_falls_silent():
    async def health(request):
        return await (hang if silent.is_set() else succeed)(request)

    silent = asyncio.Event()
    async with balancer([worker(1)], [worker(2, flush_cache=hang, health=health)], heartbeat_timeout=0.5) as rig:
        silent.set()
        status, content = await rig.call("POST", "/flush_cache?timeout=1000")
    assert (status, "lost the decode worker" in content["message"]) == (503, True)


@synchronous
async def test_a_removed_worker_finishes_its_requests_hears_of_aborts_and_gets_no_more():
    async def slow(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await finish.wait()
        await response.write(DONE)
        return response

    finish = asyncio.Event()
    async with balancer([worker(1)], [worker(2, generate=slow), worker(3)]) as rig:
        _, leaving, _ = rig.workers
        async with rig.open("POST", "/generate", json={}) as stream:
            assert (await rig.call("GET", f"/workers/{quote(leaving, safe='')}"))[1]["load"] == 1
            assert (await rig.call("DELETE", f"/workers/{rig.registry.workers[leaving].id}"))[0] == 202
            assert [await rig.post() for _ in range(3)] == [(200, b'{"text": "ok"}')] * 3
            assert (await rig.call("POST", "/abort_request", json={"rid": "r"}))[0] == 200
            assert {leg.worker for leg in rig.seen if leg.body == b'{"rid":"r"}'} == set(rig.workers)
            finish.set()
            assert await stream.read() == b"data: 1\n\n" + DONE
        await until(lambda: len(rig.registry.monitored()) == 2)


@synchronous
async def test_a_worker_is_added_read_and_changed_and_its_key_goes_to_it_alone():
    async def keys():
        rig.seen.clear()
        await rig.call("POST", "/flush_cache")
        return [leg.headers["authorization"] for leg in sorted(rig.seen, key=lambda leg: leg.worker != url)]

    async with balancer([], [worker(2)], api_key="ours") as rig:
        rig.client.headers["authorization"] = "Bearer ours"
        url = await rig.worker(worker(1))
        new = {"url": url, "worker_type": "prefill", "bootstrap_port": 7, "labels": {"a": "b"}, "api_key": "secret"}
        for wrong in (
            *({"worker_type": "regular"}, {"worker_type": "decode"}, {"api_key": "secret\n"}, {"api_key": ""}),
            *({"url": "x"}, {"url": "http://a..b"}, {"url": "http://a b"}, {"url": url.replace("//", "//:p@")}),
        ):
            status, content = await rig.call("POST", "/workers", json=new | wrong)
            assert (status, "secret" in str(content)) == (400, False), wrong
        status, accepted = await rig.call("POST", "/workers", json=new | {"priority": 1, "model_id": None})
        assert (status, accepted["status"]) == (202, "accepted")
        await rig.ready()
        _, listing = await rig.call("GET", "/workers")
        assert (listing["total"], listing["stats"]["prefill_count"], "secret" in str(listing)) == (2, 1, False)
        assert await rig.call("GET", accepted["location"]) == (200, listing["workers"][1])
        shown = {"id": accepted["worker_id"], "model_id": "m", "is_healthy": True, "bootstrap_port": 7}
        assert shown.items() <= listing["workers"][1].items()

        await rig.call("POST", "/register", json={"mode": "prefill", "registry_url": url})
        assert await keys() == ["Bearer secret", "Bearer ours"]
        assert (await rig.call("PUT", accepted["location"], json={"api_key": "other"}))[0] == 202
        assert await keys() == ["Bearer other", "Bearer ours"]
        assert (await rig.call("GET", accepted["location"]))[1]["metadata"] == {"a": "b"}
        assert [(await rig.call("DELETE", accepted["location"]))[0] for _ in range(2)] == [202, 404]
