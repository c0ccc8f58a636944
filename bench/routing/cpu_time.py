"""The CPU time of our balancer, with failover on, against SGLang's two routers on the same mock workers."""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

import aiohttp
import uvloop

from bench.harness.figures import Figure
from bench.harness.serving import free_port
from bench.routing.mock_workers import EVENT, PATH, WHOLE, MockWorkers, mock_workers
from pdserve.system.processes import raise_descriptor_limit
from router.protocol.stream import DONE

OURS, RUST, MINI = "pdserve", "Rust router", "mini_lb"
TARGETS = {RUST: 1.2, MINI: 1.0}
STEP_SECONDS = 0.01  # at least. A step also waits until the last one's events have arrived, so none are merged.
PATIENCE_SECONDS = 60
SYSTEM = "You are a helpful assistant. Answer in plain words. " * 20


class RouterUnderTest:
    def __init__(self, session: aiohttp.ClientSession, pid: int, workers: MockWorkers) -> None:
        self._session = session
        self._pid = pid
        self._workers = workers
        self._random = random.Random(0)
        self._bytes = 0  # that clients have received in this step

    def cpu(self) -> float:
        """Microseconds of all its threads, in user space and in the kernel. The id is clock_getcpuclockid's."""
        return time.clock_gettime(~self._pid << 3 | 2) * 1e6

    async def per_request(self, clients: int, count: int, *, stream: bool) -> float:
        """In waves. A streamed answer has one token."""
        waves, before = max(1, count // clients), self.cpu()
        for _ in range(waves):
            async with self._running(clients, stream, 1):
                pass
        return (self.cpu() - before) / (waves * clients)

    async def per_event(self, clients: int, count: int) -> float:
        steps = max(2, count // clients)
        async with self._running(clients, True, steps + 2):
            await self._step(clients)
            before = self.cpu()
            for _ in range(steps):
                await self._step(clients)
            return (self.cpu() - before) / (steps * clients)

    @contextlib.asynccontextmanager
    async def _running(self, clients: int, stream: bool, tokens: int) -> AsyncIterator[None]:
        """Takes the last step when the block ends."""
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(self._ask(stream, tokens))
            await until(lambda: len(self._workers.running) == clients)
            yield
            await self._workers.step(last=True)

    async def _step(self, clients: int) -> None:
        due, self._bytes = time.monotonic() + STEP_SECONDS, 0
        await self._workers.step(last=False)
        await until(lambda: self._bytes == clients * len(EVENT) and time.monotonic() >= due)

    async def _ask(self, stream: bool, tokens: int) -> None:
        question = self._random.randbytes(400).hex(" ", 2)
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        body = {"model": "mock", "messages": messages, "max_tokens": tokens, "stream": stream}
        async with self._session.post(PATH, json=body) as response:
            answer = bytearray()
            async for part in response.content.iter_any():
                answer += part
                self._bytes += len(part)
        if not (answer == EVENT * tokens + DONE if stream else json.loads(answer) == json.loads(WHOLE)):
            raise RuntimeError(f"a wrong answer, with the status {response.status}: {answer[-300:]!r}")


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.002)


def command(name: str, workers: MockWorkers) -> list[str]:
    words = [word for url in workers.urls["prefill"] for word in ("--prefill", url, "8998")]
    words += [word for url in workers.urls["decode"] for word in ("--decode", url)]
    if name == OURS:
        return ["pdserve", "lb", *words]
    # Never add --dp-aware: the router then posts to addresses outside loopback.
    words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--log-level", "warn"]
    own = ["--mini-lb"] if name == MINI else ["--worker-startup-check-interval", "1"]
    return ["sglang_router.launch_router", "--pd-disaggregation", *words, *own]


@contextlib.asynccontextmanager
async def started(name: str, workers: MockWorkers) -> AsyncIterator[RouterUnderTest]:
    port, ready = str(free_port()), "/health" if name == MINI else "/readiness"
    words = [sys.executable, "-m", *command(name, workers), "--host", "127.0.0.1", "--port", port]
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3 if name == MINI else 300)  # uvicorn keeps for 5 s
    timeout = aiohttp.ClientTimeout(sock_read=PATIENCE_SECONDS)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=connector, timeout=timeout
            ) as client:
                give_up = time.monotonic() + PATIENCE_SECONDS
                while not await answers(client, ready):
                    if process.poll() is not None or time.monotonic() > give_up:
                        log.seek(0)
                        raise RuntimeError(f"{name} did not start:\n{log.read().decode(errors='replace')}")
                    await asyncio.sleep(0.1)
                yield RouterUnderTest(client, process.pid, workers)
        finally:
            process.kill()
            process.wait()


async def answers(session: aiohttp.ClientSession, path: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get(path) as response:
            return response.status == 200
    return False


async def measure(arguments: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    """Microseconds in each round, by figure and router."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with mock_workers(2) as workers, contextlib.AsyncExitStack() as stack:
        routers = [(name, await stack.enter_async_context(started(name, workers))) for name in (OURS, RUST, MINI)]
        for clients, turn in itertools.product(arguments.streams, range(arguments.rounds)):
            for name, router in routers[turn % 3 :] + routers[: turn % 3]:
                await router.per_request(clients, clients, stream=False)  # opens the connections
                own = {
                    "A request": await router.per_request(clients, arguments.requests, stream=False),
                    "A streamed request": await router.per_request(clients, arguments.requests, stream=True),
                    "An event": await router.per_event(clients, arguments.events),
                }
                for figure, microseconds in own.items():
                    found[f"{figure}, {clients:,} at once"][name].append(microseconds)
    return found


def figures(found: dict[str, dict[str, list[float]]]) -> list[Figure]:
    rows = []
    for (name, times), (peer, most) in itertools.product(found.items(), TARGETS.items()):
        ratios = [ours / theirs for ours, theirs in zip(times[OURS], times[peer], strict=True)]
        ours, theirs = statistics.median(times[OURS]), statistics.median(times[peer])
        detail = f"{min(ratios):.2f} to {max(ratios):.2f}; {ours:,.1f} µs against {theirs:,.1f}"
        rows.append(Figure(f"{name}, against the {peer}", statistics.median(ratios), at_most=most, detail=detail))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 1024], help="requests at once")
    parser.add_argument("--rounds", type=int, default=5, help="in each of which every router has a turn")
    parser.add_argument("--requests", type=int, default=1024, help="of each kind in a turn")
    parser.add_argument("--events", type=int, default=10240, help="in a turn")
    parser.add_argument("--quick", action="store_true", help="one short round")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.rounds, arguments.requests, arguments.events = 1, 256, 4096
    raise_descriptor_limit()
    logging.getLogger("aiohttp.server").disabled = True  # the Rust router tries gRPC on each worker
    rows = figures(uvloop.run(measure(arguments)))
    print("| CPU time | Ratio | Target | Spread; medians |\n|---|---|---|---|", *rows, sep="\n")
    sys.exit(not all(row.met for row in rows))


if __name__ == "__main__":
    main()
