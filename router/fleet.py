"""The workers that the balancer knows, and their health."""

import asyncio
import contextlib
import io
import itertools
import logging
import random
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from router.access import credentials
from router.errors import RouteError, describe
from router.interrupt import Interrupt
from router.policy import Candidate, Role
from router.settings import Settings

log = logging.getLogger(__name__)

ROLES: tuple[Role, ...] = ("prefill", "decode")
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
    legs: set[Interrupt] = field(default_factory=set)  # of requests, which are its load
    calls: set[Interrupt] = field(default_factory=set)  # all that waits for it
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    model_id: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"the {self.role} worker {self.url}"

    @property
    def about(self) -> dict[str, str]:
        return {"url": self.url, "role": self.role}

    @property
    def answers(self) -> bool:
        return self.status in ("ok", "starting", "draining", "stuck")

    @property
    def bootstrap(self) -> dict[str, str | int | None]:
        host = URL(self.url).raw_host or ""
        port = self.given_port or self.reported_port
        return {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}

    def set_status(self, status: str, *, quietly: bool = False) -> None:
        if status != self.status and status != "starting" and not quietly:
            log.info("%s is %s", self, "up" if status == "ok" else f"down: {status}")
        self.status = status

    def fail_calls(self, cause: RouteError) -> None:
        for call in self.calls:
            call.fire(cause)

    @contextlib.contextmanager
    def call(self, interrupt: Interrupt, *, leg: bool = False) -> Iterator[None]:
        """Ends the block if the worker falls silent or its connection breaks."""
        self.calls.add(interrupt)
        if leg:
            self.legs.add(interrupt)
        try:
            yield
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self.set_status(describe(error))
            raise RouteError(502, f"lost {self}: {describe(error)}") from error
        finally:
            self.calls.discard(interrupt)
            self.legs.discard(interrupt)


def worker_url(text: str) -> str:
    """The one spelling of a worker's address. Raises ValueError."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        plain = url.user is None and url.password is None and not (url.query or url.fragment)
        host = (url.raw_host or "").encode("idna").decode()  # as a lookup would
        if url.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and url.port and plain:
            return str(url).rstrip("/")
    raise ValueError(f"{text!r} is not a worker's URL, such as http://127.0.0.1:30000")


class Fleet:
    def __init__(self, client: aiohttp.ClientSession, settings: Settings) -> None:
        self.workers: dict[str, Worker] = {}
        self.starting = False  # more workers are known to be coming
        self.settings, self._client, self._patience = settings, client, settings.heartbeat_timeout
        self._turns, self._chance = itertools.count(1), random.Random()
        self.seeds = random.Random(settings.random_seed)
        self._monitors: dict[Worker, asyncio.Task[None]] = {}

    def add(self, role: Role, url: str, bootstrap_port: int | None = None) -> Worker:
        """Adding a known address again updates it."""
        if (worker := self.workers.get(url)) is None:
            worker = self.workers[url] = Worker(role, url, bootstrap_port)
            self._monitors[worker] = asyncio.create_task(self._monitor(worker))
        worker.role, worker.given_port = role, bootstrap_port
        return worker

    def remove(self, worker: Worker) -> None:
        """It gets no new request, and is watched until those that it has are over."""
        del self.workers[worker.url]
        log.info("%s is removed", worker)

    def watched(self) -> list[Worker]:
        return list(self._monitors)

    def close(self) -> None:
        for worker, monitor in self._monitors.items():
            monitor.cancel()
            worker.fail_calls(RouteError(503, "the load balancer is stopping"))
            worker.status = "the load balancer is stopping"

    def send(
        self,
        worker: Worker,
        request: web.BaseRequest,
        method: str,
        path: str,
        body: bytes | None,
        headers: dict[str, str] | None = None,
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """On behalf of `request`."""
        key = credentials(worker.api_key or self.settings.api_key, request)
        headers = {"content-type": "application/json"} | key | (headers or {})
        payload = aiohttp.BytesIOPayload(io.BytesIO(body)) if body and len(body) > 1 << 20 else body
        return self._client.request(method, worker.url + path, data=payload, headers=headers, allow_redirects=False)

    def healthy(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role and worker.status == "ok"]

    def shortage(self) -> str | None:
        """Why no request can be served now."""
        for role in ROLES:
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

    def pick(self, role: Role, failed: Sequence[Worker], lead: bytes) -> Worker:
        """The policy's choice among the workers that have failed this request least."""
        healthy = self.healthy(role)
        fewest = min(map(failed.count, healthy))
        workers = {Candidate(len(w.legs), w.last_turn, w.id): w for w in healthy if failed.count(w) == fewest}
        worker = workers[self.settings.policies[role](list(workers), lead, self._chance)]
        worker.last_turn = next(self._turns)
        return worker

    async def _monitor(self, worker: Worker) -> None:
        heard = time.monotonic()
        while self.workers.get(worker.url) is worker or worker.calls or worker.legs:
            try:
                worker.set_status(await self._probe(worker))
                heard = time.monotonic()
            except TimeoutError:
                worker.set_status(f"no answer for {self._patience:g} s")
            except aiohttp.ClientError as error:
                worker.set_status(describe(error), quietly=self.starting)  # whoever starts it reports why it ended
            if time.monotonic() - heard >= self._patience:  # with its route gone, probes fail at once but legs hang
                worker.fail_calls(RouteError(503, f"lost {worker}: {worker.status}"))
            await asyncio.sleep(PROBE_SECONDS)
        del self._monitors[worker]

    async def _probe(self, worker: Worker) -> str:
        url = f"{worker.url}/health"
        async with asyncio.timeout(self._patience), self._client.get(url, allow_redirects=False) as response:
            body = await response.read()
        try:
            health = msgspec.json.decode(body, type=Health)
        except (ValueError, msgspec.DecodeError, RecursionError):
            health = Health()  # a plain 200 says all that is needed
        worker.reported_port = health.bootstrap_port
        if (other := response.headers.get(IDENTITY_HEADER)) is not None:
            return f"it is a {other}, not a worker"
        if health.role not in (None, worker.role):
            return f"it is a {health.role} worker"
        return f"/health gave {response.status}" if response.status != 200 and health.status == "ok" else health.status
