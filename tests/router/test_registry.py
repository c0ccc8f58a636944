"""What the balancer learns from /health, and whom it lets change the list of workers."""

import asyncio
import gc
import time
import weakref

import pytest
from aiohttp import web

from router.admin import membership
from router.workers import registry
from tests.router.scripted import balancer, hang, say, succeed, synchronous, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(registry, "PROBE_SECONDS", 0.02)


def reporting(health, name="", **routes):
    """`health` may be changed later."""

    async def report(request):
        return web.json_response(health, status=200 if health.get("status", "ok") == "ok" else 503)

    script = {"/health": report, "/generate": say({"text": name}), "/model_info": say({"model_path": name})}
    script |= {"/v1/models": say({"data": [{"id": health.get("model"), "max_model_len": 7}]})}
    return script | {f"/{path}": handler for path, handler in routes.items()}


async def served_by(rig, **body):
    status, content = await rig.call("POST", "/generate", json=body)
    return content["text"] if status == 200 else status


@synchronous
async def test_several_models_are_listed_asked_and_served_apart():
    a, b = {"model": "a"}, {"model": "org/b"}
    async with balancer(*([reporting(a, "A"), reporting(b, "B")],) * 2) as rig:
        assert [await served_by(rig, model=name) for name in ("a", "org/b", "c", None)] == ["A", "B", 404, 400]
        assert (await rig.call("GET", "/model_info?model=org/b"))[1] == {"model_path": "B"}
        assert (await rig.call("GET", "/v1/models/org/b"))[1]["id"] == "org/b"
        assert [(await rig.call("GET", path))[0] for path in ("/model_info", "/v1/models/c")] == [400, 404]
        b["status"] = "stuck"
        await until(lambda: len(rig.registry.healthy("prefill") + rig.registry.healthy("decode")) == 2)
        cards = (await rig.call("GET", "/v1/models"))[1]["data"]
        assert [(card["id"], card.get("max_model_len")) for card in cards] == [("a", 7), ("org/b", None)]
        assert "'org/b'" in (await rig.call("GET", "/readiness"))[1]["unavailable"][0]
        assert [(await rig.call("GET", f"/readiness?model={name}"))[0] for name in ("a", "org/b")] == [200, 503]


@synchronous
async def test_a_fallback_is_shown_until_the_other_role_is_back():
    async def shown():
        workers = (await rig.call("GET", "/workers"))[1]["workers"]
        return (await rig.call("GET", "/readiness"))[1]["fallbacks"], [w["serves_both_roles"] for w in workers]

    health = {}
    async with balancer([reporting({}, "P", health_generate=succeed)], [reporting(health, "D")]) as rig:
        assert await served_by(rig) == "D"
        health["status"] = "draining"
        await until(lambda: not rig.registry.healthy("decode"))
        (reason,), marks = await shown()
        assert (reason.startswith("prefill workers serve both roles"), marks) == (True, [True, False])
        assert (await served_by(rig), (await rig.call("GET", "/health_generate"))[0]) == ("P", 200)
        health["status"] = "ok"
        await rig.ready()
        assert (await served_by(rig), await shown()) == ("D", ([], [False, False]))


@pytest.mark.parametrize("change", [{"incarnation": "new"}, {"flushes": 1}])
@synchronous
async def test_a_prompt_returns_to_its_worker_until_that_restarts_or_flushes(change):
    health = {"incarnation": "old"}
    async with balancer([succeed], [reporting(health, "A"), reporting({}, "B")]) as rig:
        assert [await served_by(rig, text="x" * 2000) for _ in range(3)] == ["A"] * 3
        health |= change | {"pool_tokens": 10**6}
        await until(lambda: rig.registry.healthy("decode")[0].pool_tokens)
        assert await served_by(rig, text="x" * 2000) == "B"


@synchronous
async def test_a_worker_that_another_balancer_keeps_busy_is_avoided():
    busy = {"requests": 5, "waiting_tokens": 900, "held_tokens": 4000}
    async with balancer([succeed], [reporting(busy, "A"), reporting({}, "B")]) as rig:
        assert [await served_by(rig, text=text) for text in "xyz"] == ["B"] * 3


@synchronous
async def test_a_report_with_a_fingerprint_that_cannot_be_read_is_not_healthy():
    async with balancer([succeed], []) as rig:
        worker = rig.registry.add("decode", await rig.worker(reporting({"fingerprint": {}, "pool_tokens": "many"})))
        await until(lambda: "malformed" in worker.status and "pool_tokens" in worker.status)


@pytest.mark.parametrize(("status", "finisher"), [("draining", "A"), ("stuck", "B")])
@synchronous
async def test_calls_go_on_while_a_worker_drains_and_fail_over_when_it_is_stuck(status, finisher):
    async def slow(request):
        health["status"] = status
        await finish.wait()
        return web.json_response({"text": "A"})

    health, finish = {}, asyncio.Event()
    async with balancer([succeed], [reporting(health, generate=slow), reporting({}, "B")]) as rig:
        first = asyncio.create_task(served_by(rig))
        await until(lambda: len(rig.registry.healthy("decode")) == 1)
        assert [await served_by(rig) for _ in range(2)] == ["B", "B"]
        finish.set()
        assert await first == finisher


@synchronous
async def test_a_stall_of_the_balancer_loses_no_worker():
    async def health(request):
        if len(statuses) == 2:
            time.sleep(0.8)
            await asyncio.sleep(0.01)  # so that every timer fires before the answer is read
        statuses.append(worker.status)
        return web.Response()

    statuses = []
    async with balancer([], [], heartbeat_timeout=0.6) as rig:
        worker = rig.registry.add("decode", await rig.worker({"/health": health}))
        await until(lambda: len(statuses) > 4)
    assert set(statuses[1:]) == {"ok"}


@synchronous
async def test_only_a_worker_that_kept_registering_is_forgotten_and_nothing_of_it_stays(monkeypatch):
    monkeypatch.setattr(registry, "FORGET_SECONDS", 0.1)
    async with balancer([succeed], []) as rig:
        own, once = await rig.worker(succeed), await rig.worker(succeed)
        for url in (own, own, once):
            await rig.call("POST", "/register", json={"mode": "decode", "registry_url": url})
        await rig.ready()
        assert [await served_by(rig, text=letter * 999) for letter in "ab"] == ["ok", "ok"]
        gone = weakref.ref(rig.registry.workers[own])
        for url in (once, own):
            await rig.workers[url].close()
        await until(lambda: len(rig.registry.monitored()) == 2)
        await until(lambda: gc.collect() is not None and gone() is None)
        assert once in rig.registry.workers

        monkeypatch.setattr(membership, "MAX_WORKERS", 2)
        new = {"mode": "decode", "registry_url": await rig.worker(succeed)}
        assert ((await rig.call("POST", "/register", json=new))[0], once in rig.registry.workers) == (200, False)


@pytest.mark.parametrize("api_key", [None, "api"])
@synchronous
async def test_the_cluster_key_alone_admits_to_what_changes_the_cluster_and_never_travels(api_key):
    script = reporting({}, flush_cache=succeed, abort_request=succeed)
    async with balancer(
        [script], [script], api_key=api_key, cluster_tokens=("key", "token"), cluster_proof="token"
    ) as rig:
        url = next(iter(rig.workers))
        location = f"/workers/{rig.registry.workers[url].id}"
        body = {"mode": "prefill", "registry_url": url, "url": url, "worker_type": "prefill", "rid": "r"}
        calls = [("GET", "/flush_cache"), *(("POST", p) for p in ("/flush_cache", "/abort_request", "/register"))]
        calls += [("POST", "/workers"), ("PUT", location)]
        wrong = [{}, {"authorization": "Bearer api"}, {"authorization": "Basic key"}, {"x-pdserve-key": "a,,é"}]
        for method, path in [*calls, ("DELETE", location)]:
            for headers in wrong:
                assert (await rig.call(method, path, json=body, headers=headers))[0] == 401, (path, headers)
        for method, path in calls:
            for headers in ({"authorization": "bearer key"}, {"x-pdserve-key": "old, token"}):
                assert (await rig.call(method, path, json=body, headers=headers))[0] in (200, 202), (path, headers)
        for method, path in (("POST", "/generate"), ("GET", "/workers"), ("GET", "/model_info")):
            status, _ = await rig.call(method, path, json={}, headers={"authorization": "Bearer key"})
            assert status == (401 if api_key else 200)
    for seen in rig.seen:
        assert seen.headers.get("authorization") == (api_key and "Bearer api")
        assert seen.headers.get("x-pdserve-key") == (
            "token" if seen.path in ("/flush_cache", "/abort_request") else None
        )


@synchronous
async def test_a_drain_fails_the_health_checks_and_gives_up_in_time():
    async with balancer([succeed], [hang], drain_timeout=0.1) as rig:
        request = asyncio.create_task(served_by(rig))
        await until(lambda: rig.state.num_open_requests)
        await asyncio.wait_for(rig.state.drain(), 10)
        assert [(await rig.call("GET", path))[0] for path in ("/health", "/readiness", "/liveness")] == [503, 503, 200]
        request.cancel()
