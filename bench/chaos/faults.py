"""The faults that a worker can suffer, and scenarios that combine them. A fault lasts until its scenario ends."""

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
    """Kills a draining worker as soon as its first request has migrated."""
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
    """Resets the sessions at this worker's bootstrap port. Receivers call senders, so it is for a prefill worker."""
    worker.control.cut_at = 100  # more than a heartbeat
    yield
    worker.control.cut_at = None


@asynccontextmanager
async def cut_data(worker: WorkerProcess) -> AsyncIterator[None]:
    """Resets the data connections in the middle of a write to this worker."""
    worker.data.cut_at = 1000
    yield
    worker.data.cut_at = None


def _silence(name: str, *links: str) -> Fault:
    """A fault in which these links stall with no error. What was held up arrives afterwards, as it does over TCP."""

    async def silence(worker: WorkerProcess) -> AsyncIterator[None]:
        proxies = [{"http": worker.http, "control": worker.control, "data": worker.data}[link] for link in links]
        for proxy in proxies:
            proxy.flowing.clear()
        if worker.http in proxies:
            async with _at_least(LONG):
                yield
        else:  # the balancer goes on using it, so each of its requests would wait out the timeout
            await asyncio.sleep(LONG)
        for proxy in proxies:
            proxy.flowing.set()
        if worker.http not in proxies:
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
"""A list of stages. Each has its own wave of requests, and faults that strike together. No worker is hit twice."""


def _scenario(*stages: tuple[Fault, str] | list[tuple[Fault, str]]) -> Scenario:
    return [
        [Injection(*injection) for injection in (stage if isinstance(stage, list) else [stage])] for stage in stages
    ]


P, D = "prefill", "decode"
SHORT_SCENARIOS = [_scenario((cut_data, D), (freeze, D)), _scenario((sigterm, D), (kill, D))]
SCENARIOS = [
    _scenario((kill, D), (kill, P)),
    _scenario((post_drain, D), (sigterm, P)),
    _scenario((kill_engine, P), (kill_engine, D)),
    _scenario((sigterm, D), (kill, D)),  # no decode worker is left
    _scenario((kill, P), (post_drain, P)),  # no prefill worker
    _scenario((kill, D), (post_drain, D), (kill, P)),  # one prefill worker alone
    _scenario((sigterm, P), (kill, P), (sigterm, D)),  # one decode worker alone
    _scenario([(sigterm, D), (kill, D)]),  # the successor dies
    _scenario([(post_drain, D), (sigterm, D)]),
    _scenario([(sigterm, D), (freeze, D)]),
    _scenario([(post_drain, D), (cut_data, D)]),
    _scenario((kill_in_drain, D)),
    _scenario([(kill, P), (kill, D)]),
    _scenario((freeze, D), (freeze, P)),
    _scenario((freeze_engine, D), (freeze_engine, P)),
    _scenario((freeze_briefly, D), (freeze_briefly, P), (cut_http, D), (cut_http, P)),
    _scenario((cut_data, D), (cut_control, P), (silence_data, D), (silence_control, P)),
    _scenario((isolate, D), (silence_http, P)),
    _scenario((isolate, P), (silence_http, D)),
]


def _engine(worker: WorkerProcess) -> list[psutil.Process]:
    """The engine process, which is the first child of a worker, and the ranks that it has forked."""
    processes = worker.processes()
    if len(processes) < 2:
        raise RunAbortedError(f"{worker.name} has no engine process")
    engine = min(processes[0].children(), key=psutil.Process.create_time)
    return [engine, *engine.children()]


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
