"""`pdserve up` starts crashed workers again, and keeps its balancer while any worker can serve."""

import asyncio
import contextlib
import logging
import re
import sys

import pytest

from pdserve.cli import supervisor
from pdserve.cli.children import ChildWorker
from pdserve.cli.supervisor import Supervisor
from pdserve.errors import StartupError
from tests.router.scripted import balancer, succeed, synchronous, until
from tests.support.cluster import answer, body, wait_for


@pytest.fixture
def said(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "log", logging.getLogger("test"))
    monkeypatch.setattr(supervisor, "FIRST_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "MAX_DELAY_SECONDS", 0.08)
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(supervisor, "ABSENCE_SECONDS", 0.1)
    return caplog


@contextlib.asynccontextmanager
async def supervised(rig, good_starts):
    """One child, which is a process that stands for a scripted worker. After so many starts it fails at once."""

    async def spawn():
        starts.append(good := len(starts) < good_starts)
        program = "import time; time.sleep(60)" if good else "raise SystemExit('error: no model')"
        process = await asyncio.create_subprocess_exec(sys.executable, "-Sc", program, stderr=asyncio.subprocess.PIPE)
        if good:
            rig.registry.add("decode", await rig.worker(succeed)).pid = process.pid
        return ChildWorker("decode", process)

    starts, watcher = [], Supervisor(rig.state, [spawn])
    running = asyncio.create_task(watcher.run(asyncio.get_running_loop().create_future(), "here"))
    try:
        await until(lambda: running.done() or (starts and not rig.registry.model_index.starting))
        yield watcher, running, starts
    finally:
        running.cancel()
        await watcher.stop_children()


@synchronous
async def test_a_worker_that_fails_its_first_start_ends_the_command(said):
    async with balancer([], []) as rig, supervised(rig, good_starts=0) as (_, running, starts):
        with pytest.raises(StartupError, match=r"^no model$"):
            await running
        assert len(starts) == 1


@synchronous
async def test_a_worker_that_crashes_while_another_is_still_loading_is_restarted(said):
    async def spawn(serves):
        words = sys.executable, "-Sc", "import time; time.sleep(60)"
        process = await asyncio.create_subprocess_exec(*words, stderr=asyncio.subprocess.PIPE)
        if serves:
            rig.registry.add("decode", await rig.worker(succeed)).pid = process.pid
        return ChildWorker("decode", process)

    async with balancer([], []) as rig:
        watcher = Supervisor(rig.state, [lambda: spawn(True), lambda: spawn(False)])
        running = asyncio.create_task(watcher.run(asyncio.get_running_loop().create_future(), "here"))
        try:
            await until(lambda: watcher._supervised[0].has_served)
            watcher.children[0].process.kill()
            await until(lambda: running.done() or "started again" in said.text)
            assert not running.done()
        finally:
            running.cancel()
            await watcher.stop_children()


@pytest.mark.parametrize("others", [0, 1])
@synchronous
async def test_restarts_back_off_and_are_given_up_only_when_no_worker_is_left(said, others):
    async with balancer([succeed] * others, []) as rig, supervised(rig, good_starts=1) as (watcher, running, starts):
        watcher.children[0].process.kill()
        await until(lambda: running.done() or len(starts) > 7)
        delays = re.findall(r"started again in ([\d.]+) s", said.text)
        assert delays[:5] == ["0.01", "0.02", "0.04", "0.08", "0.08"]
        if others:
            assert not running.done()
        else:
            assert str(running.exception()) == "no worker is left: no model"


@synchronous
async def test_the_balancer_outlives_its_own_workers_for_as_long_as_another_answers(said):
    async with balancer([succeed], []) as rig, supervised(rig, good_starts=9) as (watcher, running, starts):
        watcher.children[0].process.terminate()
        await until(lambda: len(rig.registry.workers) == 1)
        await asyncio.sleep(2 * supervisor.ABSENCE_SECONDS)
        assert ((await rig.post())[0], len(starts), running.done()) == (200, 1, False)
        await rig.workers[next(iter(rig.registry.workers))].close()
        with pytest.raises(StartupError, match="no worker is left"):
            await asyncio.wait_for(running, 20)


@pytest.mark.matrix
def test_a_request_waits_for_the_workers_of_up_when_all_have_crashed(servers, tiny, colocated):
    up = servers.start("up", model=tiny, strict_roles=True).wait()
    first, second = up.processes()[0].children()
    first.kill()
    second.children()[0].kill()  # its engine
    wait_for(lambda: up.log.count("It is started again in 1 s") == 2)
    assert answer(up.generate(body("a"))) == answer(colocated.generate(body("a")))
    assert [worker["status"] for worker in up.get("/workers").json()["workers"]] == ["ok", "ok"]


@pytest.mark.matrix
def test_the_workers_of_up_can_be_replaced_by_others_without_a_failure(servers, tiny):
    up = servers.start("up", model=tiny).wait()
    for role in ("prefill", "decode"):
        servers.start(role, model=tiny, threads=1, lb_url=up.url)
    wait_for(lambda: up.log.count("is up") == 4, 180)
    for child in up.processes()[0].children():
        child.terminate()
    wait_for(lambda: up.generate(body("a")) and len(up.processes()) == 1)
    assert all(up.generate(body("a")) for _ in range(20))
    assert "started again" not in up.log
