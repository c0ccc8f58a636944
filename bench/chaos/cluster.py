"""A balancer and its workers as real processes, with proxies in front of each worker's ports."""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.chaos.tcp_proxy import PROXY_HOST, SERVER_HOST, FaultyProxy
from pdserve.system.processes import die_with_parent

TIMEOUT_SECONDS = 180.0

_ports = itertools.count(10000 + os.getpid() % 400 * 25)  # below those that the kernel hands out by itself


class RunAbortedError(Exception):
    """The run cannot go on."""


async def wait_until(condition: Callable[[], Awaitable[object]], what: str, seconds: float = TIMEOUT_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            if await condition():
                return
        await asyncio.sleep(0.1)
    raise RunAbortedError(f"waited {seconds:g} s for {what}")


def launch(command: list[str], log: IO[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for us alone
        preexec_fn=partial(die_with_parent, os.getpid()),
    )


class ServerProcess:
    """A pdserve command that can be started again at the same address."""

    def __init__(self, client: aiohttp.ClientSession, log: Path, *words: str) -> None:
        self.name, self.log, self.client, self.port = log.stem, log, client, _free_port()
        self.url = f"http://{SERVER_HOST}:{self.port}"
        self._words, self._known_processes = [*words, f"--port={self.port}"], set[psutil.Process]()
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = launch([sys.executable, "-m", "pdserve", *self._words], log)

    def processes(self) -> list[psutil.Process]:
        """Its own process first. They are remembered, so that one which outlives it is found."""
        if self.process.poll() is not None:
            return []
        members = [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]
        self._known_processes.update(members)
        return members

    async def wait_ready(self) -> None:
        await wait_until(lambda: self._answers("/readiness", 200), f"{self.name} to be ready")
        self.processes()

    async def wait_exited(self) -> int:
        async def gone() -> bool:
            return self.process.poll() is not None and not any(map(_alive, self._known_processes))

        await wait_until(gone, f"{self.name} and its children to exit")
        self._known_processes.clear()
        return self.process.returncode

    def destroy(self) -> None:
        self.processes()
        for member in self._known_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()

    async def get(self, path: str) -> Any:
        async with self.client.get(self.url + path) as response:
            return await response.json()

    async def metrics(self) -> Counter[str]:
        """Summed over labels, and named without `pdserve_` and `_total`."""
        async with self.client.get(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return Counter({f.name.removeprefix("pdserve_"): int(sum(s.value for s in f.samples)) for f in families})

    async def _answers(self, path: str, *statuses: int) -> bool:
        if self.process.poll() is not None:
            raise RunAbortedError(f"{self.name} exited with {self.process.returncode}: {self.log.read_text()[-1000:]}")
        async with self.client.get(self.url + path) as response:
            return response.status in statuses


class WorkerProcess(ServerProcess):
    """If it is `relayed`, others reach its HTTP, bootstrap and transfer ports only through proxies."""

    def __init__(self, client: aiohttp.ClientSession, log: Path, role: str, *words: str, relayed: bool) -> None:
        self.role, self.control, self.data = role, FaultyProxy(_free_port()), FaultyProxy(_free_port())
        ports = (f"--bootstrap-port={self.control.port}", f"--transfer-port={self.data.port}")
        host = PROXY_HOST if relayed else SERVER_HOST
        super().__init__(client, log, role, *words, *ports, f"--advertise-host={host}")
        self.http = FaultyProxy(self.port)
        self.proxies = (self.http, self.control, self.data) if relayed else ()
        self.address = f"http://{host}:{self.port}"

    async def wait_ready(self) -> None:
        await wait_until(lambda: self._answers("/health", 200, 503), f"{self.name} to listen")
        for proxy in self.proxies:
            await proxy.open()
        await super().wait_ready()

    def unplug(self) -> None:
        for proxy in self.proxies:
            proxy.close()

    async def wait_exited(self) -> int:
        code = await super().wait_exited()
        self.unplug()
        return code


class LocalCluster(contextlib.ExitStack):
    """Whatever it starts is killed at the end."""

    def __init__(self, client: aiohttp.ClientSession, folder: Path) -> None:
        super().__init__()
        self._client, self._folder = client, folder
        self.workers: list[WorkerProcess] = []

    def server(self, name: str, *words: str) -> ServerProcess:
        server = ServerProcess(self._client, self._folder / f"{name}.log", *words)
        self.callback(server.destroy)
        return server

    def start(
        self, roles: Sequence[str], worker_flags: Sequence[str], lb_flags: Sequence[str], *, relayed: bool = True
    ) -> None:
        for number, role in enumerate(roles):
            log = self._folder / f"{role}-{roles[:number].count(role)}.log"
            self.workers.append(worker := WorkerProcess(self._client, log, role, *worker_flags, relayed=relayed))
            self.callback(worker.destroy)
            self.callback(worker.unplug)
        self.lb = self.server("lb", "lb", *(f"--{w.role}={w.address}" for w in self.workers), *lb_flags)

    async def recover(self) -> None:
        """Restarts the workers that have ended, and waits until the balancer uses them all."""

        async def used() -> bool:
            return sum(entry["is_healthy"] for entry in (await self.lb.get("/workers"))["workers"]) == len(self.workers)

        for worker in self.workers:
            if worker.process.returncode is not None:
                worker.start()
        await asyncio.gather(*(worker.wait_ready() for worker in self.workers))
        await wait_until(used, "the balancer to use every worker")

    def tracebacks(self) -> Iterator[str]:
        for log in sorted(self._folder.glob("*.log")):
            _, found, rest = log.read_text(errors="replace").partition("Traceback")
            if found:
                yield f"{log.name} has a {found}{rest[:2000]}"


def _free_port() -> int:
    while True:
        port = next(_ports)
        with (
            contextlib.suppress(OSError),
            socket.create_server((SERVER_HOST, port)),
            socket.create_server((PROXY_HOST, port)),
        ):
            return port


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
