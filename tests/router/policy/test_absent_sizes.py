"""Requests that only a worker which is away could hold."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from router.policy import placement
from router.workers import models
from tests.router.scripted import STATE, balancer, counted, counting, die, resume_log_of, synchronous, until

STAGES = {"first_token": 0, "prefill": 0, "transfer": 0, "transfer_bytes": 0, "transfer_backend": None}
STAGES |= {"cached_tokens": 0, "choices": 1}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(placement, "GRACE_SECONDS", 0)


def sized(role, size, stream=None):
    """Takes a character for a token, and refuses as a real worker does. An answer without a limit fills it."""

    async def health(request):
        status = request.app[STATE].status
        facts = {"max_request_tokens": size} if status == "ok" else {}
        return web.json_response({"status": status} | facts, status=200 if status == "ok" else 503)

    async def generate(request):
        log_lines, body = resume_log_of(request.headers, await request.read())
        prompt, wanted = len(body["text"]), body.get("max_tokens", 1)
        only_prefills = request.headers.get("x-pdserve-leg") == "prefill"
        if "top_p" in body:
            return refusal(400, "top_p is out of range")
        if prompt + (1 if only_prefills else wanted) > size:
            limit = f"the {role} worker's pool of {size}"
            return refusal(400, f"a prompt of {prompt} and an answer of {wanted} tokens can never fit {limit}")
        if prompt + len(log_lines) >= size:
            return refusal(409, f"the answer so far does not fit this {role} worker")
        if body.get("stream") and not only_prefills:
            return await (stream or counting())(request)
        tokens = body.get("max_tokens", size - prompt)
        stages = json.dumps(STAGES | {"prompt_tokens": prompt, "tokens": tokens})
        answer = {"by": f"{role} {size}", "finish_reason": "length"}
        return web.json_response(answer, headers={"x-pdserve-stages": stages})

    return {"/health": health, "/generate": generate}


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@contextlib.asynccontextmanager
async def cluster(prefills, decodes, **settings):
    async with balancer(
        [sized("prefill", n) for n in prefills], [sized("decode", n) for n in decodes], **settings
    ) as rig:
        yield rig
        await rig.idle()


def find(rig, role, size):
    return next(w for w in rig.registry.workers.values() if (w.role, w.max_request_tokens) == (role, size))


async def set_status(rig, worker, status):
    rig.workers[worker.url].app[STATE].status = status
    rig.registry.probe_soon(worker)
    await until(lambda: worker.status == status)


async def ask(rig, prompt, **fields):
    """Who answered, or the status."""
    status, content = await rig.post({"text": "a" * prompt} | fields)
    return json.loads(content)["by"] if status == 200 else status


@pytest.mark.parametrize("status", ["stuck", "draining", "starting"])
@synchronous
async def test_a_prefill_worker_stands_in_for_just_what_the_absent_decode_worker_could_hold(status):
    async with cluster([8000], [2000, 4000]) as rig:
        await set_status(rig, large := find(rig, "decode", 4000), status)
        assert await ask(rig, 100, max_tokens=8) == "decode 2000"
        assert await ask(rig, 2100, max_tokens=8) == "prefill 8000"
        assert await ask(rig, 100, max_tokens=3900) == "prefill 8000"
        assert await ask(rig, 100) == "prefill 8000"  # the small one cuts it short
        assert await ask(rig, 100, max_tokens=3901) == await ask(rig, 4100) == 400
        await set_status(rig, large, "ok")
        assert await ask(rig, 2100, max_tokens=8) == await ask(rig, 100) == "decode 4000"
        assert await ask(rig, 4100) == 400


@pytest.mark.parametrize(
    ("prefills", "decodes", "away", "strict"),
    [
        ([8000], [2000, 8000], "decode", True),
        pytest.param([2000], [2000, 8000], "decode", False, marks=pytest.mark.matrix),
        ([2000, 8000], [8000], "prefill", True),
    ],
)
@synchronous
async def test_with_nobody_to_stand_in_a_request_waits_for_a_worker_that_loads_or_gets_a_503(
    prefills, decodes, away, strict
):
    async with cluster(prefills, decodes, strict_roles=strict) as rig:
        await set_status(rig, large := find(rig, away, 8000), "stuck")
        status, content = await rig.post({"text": "a" * 2100, "max_tokens": 8})
        assert (status, f"{large.url}: stuck" in content.decode()) == (503, True)
        assert await ask(rig, 9000) == await ask(rig, 10, top_p=9) == 400
        await set_status(rig, large, "starting")
        waiting = asyncio.create_task(ask(rig, 2100, max_tokens=8))
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        await set_status(rig, large, "ok")
        assert await waiting == "decode 8000"


@synchronous
async def test_a_decode_worker_stands_in_for_the_absent_prefill_worker():
    async with cluster([2000, 8000], [8000]) as rig:
        await set_status(rig, find(rig, "prefill", 8000), "stuck")
        assert await ask(rig, 2100, max_tokens=8) == "decode 8000"


@synchronous
async def test_a_removed_worker_is_remembered_for_a_while_and_as_long_as_a_successor_loads(monkeypatch):
    async with cluster([8000], [2000, 4000]) as rig:
        rig.registry.remove(find(rig, "decode", 4000))
        rig.registry.model_index.tick()
        assert await ask(rig, 2100) == "prefill 8000"
        successor = rig.registry.add("decode", await rig.worker(sized("decode", 2000)))
        await set_status(rig, successor, "starting")
        monkeypatch.setattr(models, "REMEMBER_SECONDS", 0)
        rig.registry.model_index.tick()
        assert await ask(rig, 2100) == "prefill 8000"
        await set_status(rig, successor, "ok")
        rig.registry.model_index.tick()
        assert await ask(rig, 2100) == 400


@pytest.mark.parametrize("prompt", [2100, 1997], ids=["its prompt is too long", "its answer so far is"])
@pytest.mark.parametrize("strict", [False, True])
@synchronous
async def test_a_stream_that_loses_the_only_large_decode_worker_goes_on_or_ends_with_a_503(prompt, strict):
    decodes = [sized("decode", 2000), sized("decode", 8000, counting(5, die))]
    async with balancer([sized("prefill", 8000)], decodes, strict_roles=strict) as rig:
        # By the balancer's estimate, these characters are too many for the small worker.
        status, content = await rig.post({"text": "\N{GRINNING FACE}" * prompt, "stream": True})
        assert status == 200
        if strict:
            assert json.loads(content.split(b"\n\n")[5].removeprefix(b"data: "))["code"] == 503
        else:
            assert content == counted()
