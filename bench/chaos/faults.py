"""What can befall a worker, and the scenes that combine it. A fault lasts until its scene is over."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

import aiohttp
import psutil

from bench.chaos.cluster import RunAbortedError, WorkerProcess

HEARTBEAT_SECONDS = 4.0
SHORT, LONG = 0.25 * HEARTBEAT_SECONDS, 1.25 * HEARTBEAT_SECONDS

Fault = Callable[[WorkerProcess], AbstractAsyncContextManager[None]]


@asynccontextmanager
async def kill(worker: WorkerProcess) -> AsyncIterator[None]:
    worker.processes()
    worker.unplug()
    worker.process.kill()
    yield
    await worker.wait_exited()


@asynccontextmanager
async def kill_engine(worker: WorkerProcess) -> AsyncIterator[None]:
    for member in _engine(worker):
        member.kill()
    async with _exiting(worker, cleanly=False):
        yield


@asynccontextmanager
async def sigterm(worker: WorkerProcess) -> AsyncIterator[None]:
    worker.processes()
    worker.process.terminate()
    async with _exiting(worker, cleanly=True):
        yield


@asynccontextmanager
async def post_drain(worker: WorkerProcess) -> AsyncIterator[None]:
    worker.processes()
    async with worker.client.post(f"{worker.url}/drain") as response:
        if response.status != 202:
            raise RunAbortedError(f"POST /drain gave {response.status} on {worker.name}")
    async with _exiting(worker, cleanly=True):
        yield


@asynccontextmanager
async def kill_in_drain(worker: WorkerProcess) -> AsyncIterator[None]:
    """Once its first request has moved."""
    worker.processes()
    worker.process.terminate()
    while worker.process.poll() is None:
        with contextlib.suppress(aiohttp.ClientError):
            if (await worker.metrics())["moved_out"]:
                break
        await asyncio.sleep(0.005)
    async with kill(worker):
        yield


@asynccontextmanager
async def freeze(worker: WorkerProcess) -> AsyncIterator[None]:
    async with _stopped(worker.processes(), LONG):
        yield


@asynccontextmanager
async def freeze_engine(worker: WorkerProcess) -> AsyncIterator[None]:
    async with _stopped(_engine(worker), LONG):
        yield


@asynccontextmanager
async def freeze_briefly(worker: WorkerProcess) -> AsyncIterator[None]:
    async with _stopped(worker.processes(), SHORT):
        pass
    yield


@asynccontextmanager
async def cut_http(worker: WorkerProcess) -> AsyncIterator[None]:
    worker.http.cut()
    yield


@asynccontextmanager
async def cut_control(worker: WorkerProcess) -> AsyncIterator[None]:
    """Receivers call senders, so these are a prefill worker's sessions."""
    worker.control.cut_at = 100  # more than a heartbeat
    yield
    worker.control.cut_at = None


@asynccontextmanager
async def cut_data(worker: WorkerProcess) -> AsyncIterator[None]:
    """In the middle of a write to this worker."""
    worker.data.cut_at = 1000
    yield
    worker.data.cut_at = None


def _silence(name: str, *links: str) -> Fault:
    """Nothing passes and nothing says so. What was held up arrives afterwards, as it does over TCP."""

    async def silence(worker: WorkerProcess) -> AsyncIterator[None]:
        relays = [{"http": worker.http, "control": worker.control, "data": worker.data}[link] for link in links]
        for relay in relays:
            relay.flowing.clear()
        if worker.http in relays:
            async with _at_least(LONG):
                yield
        else:  # the balancer goes on using it, so each of its requests would wait out the timeout
            await asyncio.sleep(LONG)
        for relay in relays:
            relay.flowing.set()
        if worker.http not in relays:
            yield

    silence.__name__ = name
    return asynccontextmanager(silence)


isolate = _silence("isolate", "http", "control", "data")
silence_http = _silence("silence_http", "http")
silence_control = _silence("silence_control", "control")
silence_data = _silence("silence_data", "data")

NON_FATAL_SUBSTITUTES: dict[Fault, Fault] = {
    kill: freeze,
    kill_in_drain: freeze,
    kill_engine: freeze_engine,
    sigterm: isolate,
    post_drain: silence_http,
}
"""What a worker that must live on gets instead."""


class Injection(NamedTuple):
    fault: Fault
    role: str


Scenario = list[list[Injection]]
"""Each act has its own wave of requests, and blows that fall together. No worker is hit twice in a scene."""


def _scene(*acts: tuple[Fault, str] | list[tuple[Fault, str]]) -> Scenario:
    return [[Injection(*blow) for blow in (act if isinstance(act, list) else [act])] for act in acts]


P, D = "prefill", "decode"
SHORT_SCENARIOS = [_scene((cut_data, D), (freeze, D)), _scene((sigterm, D), (kill, D))]
SCENARIOS = [
    _scene((kill, D), (kill, P)),
    _scene((post_drain, D), (sigterm, P)),
    _scene((kill_engine, P), (kill_engine, D)),
    _scene((sigterm, D), (kill, D)),  # no decode worker is left
    _scene((kill, P), (post_drain, P)),  # no prefill worker
    _scene((kill, D), (post_drain, D), (kill, P)),  # one prefill worker alone
    _scene((sigterm, P), (kill, P), (sigterm, D)),  # one decode worker alone
    _scene([(sigterm, D), (kill, D)]),  # the successor dies
    _scene([(post_drain, D), (sigterm, D)]),
    _scene([(sigterm, D), (freeze, D)]),
    _scene([(post_drain, D), (cut_data, D)]),
    _scene((kill_in_drain, D)),
    _scene([(kill, P), (kill, D)]),
    _scene((freeze, D), (freeze, P)),
    _scene((freeze_engine, D), (freeze_engine, P)),
    _scene((freeze_briefly, D), (freeze_briefly, P), (cut_http, D), (cut_http, P)),
    _scene((cut_data, D), (cut_control, P), (silence_data, D), (silence_control, P)),
    _scene((isolate, D), (silence_http, P)),
    _scene((isolate, P), (silence_http, D)),
]


def _engine(worker: WorkerProcess) -> list[psutil.Process]:
    if not (found := [member for member in worker.processes()[1:] if "pdserve.engine" in member.cmdline()]):
        raise RunAbortedError(f"{worker.name} has no engine process")
    return found


@asynccontextmanager
async def _exiting(worker: WorkerProcess, *, cleanly: bool) -> AsyncIterator[None]:
    ended = asyncio.create_task(worker.wait_exited())
    try:
        yield
        if ((code := await ended) == 0) != cleanly:
            raise RunAbortedError(
                f"{worker.name} exited with {code} after {'a drain' if cleanly else 'its engine died'}"
            )
    finally:
        ended.cancel()


@asynccontextmanager
async def _stopped(members: list[psutil.Process], seconds: float) -> AsyncIterator[None]:
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.suspend()
    async with _at_least(seconds):
        yield
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.resume()


@asynccontextmanager
async def _at_least(seconds: float) -> AsyncIterator[None]:
    end = time.monotonic() + seconds
    yield
    await asyncio.sleep(end - time.monotonic())
