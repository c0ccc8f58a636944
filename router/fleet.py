"""The workers that the balancer knows, and their health."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import aiohttp
import msgspec
from yarl import URL

from router.errors import RouteError, describe
from router.interrupt import Interrupt
from router.policy import Candidate, least_loaded

log = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]

IDENTITY_HEADER = "x-pdserve-server"  # set by our other servers that answer /health, whose URLs get mixed up
PROBE_SECONDS = 0.5
GRACE_SECONDS = 2.0
"""How long a request waits for a role that has no worker. For one that is loading it waits to its deadline."""


class Health(msgspec.Struct):
    status: str = "ok"
    role: str | None = None
    bootstrap_port: int | None = None


@dataclass(eq=False)
class Worker:
    role: Role
    url: str
    given_port: int | None
    reported_port: int | None = None
    status: str = "not checked yet"  # "ok", "starting", or what is wrong
    last_turn: int = 0
    legs: set[Interrupt] = field(default_factory=set)

    def __str__(self) -> str:
        return f"the {self.role} worker {self.url}"

    @property
    def bootstrap(self) -> dict[str, str | int | None]:
        host = URL(self.url).raw_host or ""
        port = self.given_port or self.reported_port
        return {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}

    def set_status(self, status: str, *, quietly: bool = False) -> None:
        if status != self.status and status != "starting" and not quietly:
            log.info("%s is %s", self, "up" if status == "ok" else f"down: {status}")
        self.status = status

    def fail_legs(self, cause: RouteError) -> None:
        for leg in self.legs:
            leg.fire(cause)

    @contextlib.contextmanager
    def leg(self, interrupt: Interrupt) -> Iterator[None]:
        """Count a request against this worker, and end it if the worker falls silent or its connection breaks."""
        self.legs.add(interrupt)
        try:
            yield
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self.set_status(describe(error))
            raise RouteError(502, f"lost {self}: {describe(error)}") from error
        finally:
            self.legs.discard(interrupt)


def worker_url(text: str) -> str:
    """The one spelling of a worker's address. Raises ValueError."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.port and not (url.user or url.query or url.fragment):
            return str(url).rstrip("/")
    raise ValueError(f"{text!r} is not a worker's URL, such as http://127.0.0.1:30000")


class Fleet:
    def __init__(self, client: aiohttp.ClientSession, heartbeat_timeout: float) -> None:
        self.workers: dict[str, Worker] = {}
        self.starting = False  # more workers are known to be coming
        self._client, self._patience = client, heartbeat_timeout
        self._turns = itertools.count(1)
        self._monitors: list[asyncio.Task[None]] = []

    def add(self, role: Role, url: str, bootstrap_port: int | None = None) -> None:
        """Adding a known address again updates it."""
        if url not in self.workers:
            self.workers[url] = Worker(role, url, bootstrap_port)
            self._monitors.append(asyncio.create_task(self._monitor(self.workers[url])))
        self.workers[url].role, self.workers[url].given_port = role, bootstrap_port

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.cancel()
        for worker in self.workers.values():
            worker.fail_legs(RouteError(503, "the load balancer is stopping"))
            worker.status = "the load balancer is stopping"

    def healthy(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role and worker.status == "ok"]

    def shortage(self) -> str | None:
        """Why no request can be served now."""
        for role in ("prefill", "decode"):
            if not self.healthy(role):
                states = [f"{w.url}: {w.status}" for w in self.workers.values() if w.role == role]
                return f"no {role} worker is available ({'; '.join(states[:4]) or 'none is registered'})"
        return None

    async def wait_for_pair(self) -> None:
        give_up = time.monotonic() + GRACE_SECONDS
        while (shortage := self.shortage()) is not None:
            coming = {worker.role for worker in self.workers.values() if worker.status in ("ok", "starting")}
            if time.monotonic() > give_up and len(coming) < 2 and not self.starting:
                raise RouteError(503, shortage)
            await asyncio.sleep(0.05)

    def pick(self, role: Role, failed: Sequence[Worker]) -> Worker:
        workers = self.healthy(role)
        worker = workers[least_loaded([Candidate(failed.count(w), len(w.legs), w.last_turn) for w in workers])]
        worker.last_turn = next(self._turns)
        return worker

    async def _monitor(self, worker: Worker) -> None:
        heard = time.monotonic()
        while True:
            try:
                worker.set_status(await self._probe(worker))
                heard = time.monotonic()
            except TimeoutError:
                worker.set_status(f"no answer for {self._patience:g} s")
            except aiohttp.ClientError as error:
                worker.set_status(describe(error), quietly=self.starting)  # whoever starts it reports why it ended
            if time.monotonic() - heard >= self._patience:  # with its route gone, probes fail at once but legs hang
                worker.fail_legs(RouteError(503, f"lost {worker}: {worker.status}"))
            await asyncio.sleep(PROBE_SECONDS)

    async def _probe(self, worker: Worker) -> str:
        async with asyncio.timeout(self._patience), self._client.get(f"{worker.url}/health") as response:
            body = await response.read()
        try:
            health = msgspec.json.decode(body, type=Health)
        except (ValueError, msgspec.DecodeError):
            health = Health()  # a plain 200 says all that is needed
        worker.reported_port = health.bootstrap_port
        if (other := response.headers.get(IDENTITY_HEADER)) is not None:
            return f"it is a {other}, not a worker"
        if health.role not in (None, worker.role):
            return f"it is a {health.role} worker"
        return f"/health gave {response.status}" if response.status != 200 and health.status == "ok" else health.status
