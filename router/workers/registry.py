"""The workers that the balancer knows, and their health."""

import asyncio
import contextlib
import logging
import random
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

import aiohttp

from router.errors import RouteError, describe_client_error, error_message
from router.guards.access import CLUSTER_KEY_HEADER, CLUSTER_ROUTES
from router.guards.uploads import BodyBudget
from router.policy.placement import Placer
from router.policy.policies import Role
from router.protocol.health import HealthReport, parse_health
from router.settings import RouterSettings
from router.workers.credentials import authorization
from router.workers.models import ModelIndex
from router.workers.worker import Worker as Worker

log = logging.getLogger(__name__)

ROLES: tuple[Role, ...] = ("prefill", "decode")
IDENTITY_HEADER = "x-pdserve-server"  # set by our other servers that answer /health, whose URLs get mixed up
PROBE_SECONDS = 0.5
SLICE_SECONDS = 0.25
FORGET_SECONDS = 60.0
KEPT_SWITCHES = 50


class RoleSwitchEntry(NamedTuple):
    at: float
    url: str
    role: Role
    reason: str


class WorkerRegistry:
    def __init__(self, client: aiohttp.ClientSession, settings: RouterSettings) -> None:
        self.workers: dict[str, Worker] = {}
        self.switches: deque[RoleSwitchEntry] = deque(maxlen=KEPT_SWITCHES)  # whoever ordered them
        self.balance_reasons: dict[str | None, str] = {}  # of --auto-balance, by model
        self.draining = False
        self.open_requests = 0
        self.settings, self._client, self._patience = settings, client, settings.heartbeat_timeout
        self.body_budget = BodyBudget(settings.max_body_memory << 20, settings.request_timeout)
        self.seeds = random.Random(settings.random_seed)
        self.model_index = ModelIndex(self.workers, settings.strict_roles)
        self.placer = Placer(self.model_index, settings)
        self.place, self.wait_to_place = self.placer.place, self.placer.wait_to_place
        self.successor, self.capacity = self.placer.place_migration, self.model_index.capacity
        self._monitors: dict[Worker, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def add(self, role: Role, url: str, bootstrap_port: int | None = None, *, vouched_for: bool = True) -> Worker:
        """Adding a known address again updates it."""
        if (worker := self.workers.get(url)) is None:
            worker = self.workers[url] = Worker(role, url, bootstrap_port, self.model_index.invalidate)
            due = asyncio.Event()
            self._monitors[worker] = asyncio.create_task(self._monitor(worker, due)), due
            worker.on_change()
        elif worker.given_role != role:
            self.set_role(worker, role)
        worker.given_role, worker.given_port = role, bootstrap_port
        worker.vouched_for |= vouched_for
        return worker

    def set_role(self, worker: Worker, role: Role) -> None:
        """It has this role from now."""
        if worker.role != role:
            worker.role = role
            self.placer.forget(worker)
            worker.on_change()

    def remove(self, worker: Worker) -> None:
        """It gets no new request, and is watched until those that it has are over."""
        del self.workers[worker.url]
        self.model_index.remember(worker)
        self.placer.forget(worker)
        worker.on_change()
        log.info("%s is removed", worker)

    def probe_soon(self, worker: Worker) -> None:
        """Probe it now."""
        if worker in self._monitors:
            self._monitors[worker][1].set()

    async def wait_until_probed(self, workers: Collection[Worker]) -> None:
        """Returns when each is down, or has answered a probe that began after this call."""
        asked = time.monotonic()
        for worker in workers:
            self.probe_soon(worker)
        while any(w.status == "ok" and w.probed_at < asked and w in self._monitors for w in workers):
            await asyncio.sleep(0.01)

    def monitored(self) -> list[Worker]:
        return list(self._monitors)

    async def drain(self) -> None:
        """Returns when no request is open, or the time for that is up."""
        self.draining = True
        log.info("draining: %d requests are open", self.open_requests)
        give_up = time.monotonic() + self.settings.drain_timeout
        while self.open_requests and time.monotonic() < give_up:
            await asyncio.sleep(0.05)

    def close(self) -> None:
        for worker, (monitor, _) in self._monitors.items():
            monitor.cancel()
            worker.status = "the load balancer is stopping"
            worker.on_change()
            worker.fail_calls(RouteError(503, worker.status))

    def send(
        self, worker: Worker, shown: Mapping[str, str], method: str, path: str, body: bytes | None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """On behalf of a client that has `shown` these headers."""
        headers = {"content-type": "application/json"}
        if credentials := authorization(worker, shown, self.settings):
            headers["authorization"] = credentials
        if self.settings.cluster_proof and path.partition("?")[0] in CLUSTER_ROUTES:
            headers[CLUSTER_KEY_HEADER] = self.settings.cluster_proof
        return self._client.request(method, worker.url + path, data=body, headers=headers, allow_redirects=False)

    def healthy(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role and worker.status == "ok"]

    async def _monitor(self, worker: Worker, due: asyncio.Event) -> None:
        heard = probed = time.monotonic()
        silence = 0.0  # less the time for which our own process stalled
        while self.workers.get(worker.url) is worker or worker.calls or worker.requests:
            due.clear()
            began = time.monotonic()
            try:
                await self._probe_patiently(worker)
                heard, silence = time.monotonic(), 0
            except TimeoutError:
                worker.set_status(f"no answer for {self._patience:g} s")
                silence = self._patience
            except aiohttp.ClientError as error:  # whoever starts a worker reports why it ended
                worker.set_status(describe_client_error(error), quietly=self.model_index.starting)
                silence += min(time.monotonic() - probed, 2 * PROBE_SECONDS)
            worker.probed_at, probed = began, time.monotonic()
            # With its route gone, probes fail at once but calls hang.
            if silence >= self._patience or worker.status == "stuck":
                worker.fail_calls(RouteError(503, f"lost {worker}: {worker.status}"))
            gone = silence and time.monotonic() - max(heard, worker.registered_at) > FORGET_SECONDS
            if gone and worker.registrations > 1 and self.workers.get(worker.url) is worker:
                self.remove(worker)
            self.model_index.tick()
            await asyncio.sleep(PROBE_SECONDS / 10)  # however many requests ask for a check
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), PROBE_SECONDS * 0.9)
        del self._monitors[worker]

    async def _probe_patiently(self, worker: Worker) -> None:
        """Waits in slices. If our own process stalls, that uses up one of them, and not the worker's whole time."""
        probe = asyncio.create_task(self._probe(worker))
        slices = max(4, round(self._patience / SLICE_SECONDS))
        try:
            for _ in range(slices):
                await asyncio.wait([probe], timeout=self._patience / slices)
                if probe.done():
                    return probe.result()
            raise TimeoutError
        finally:
            probe.cancel()

    async def _probe(self, worker: Worker) -> None:
        ours, status, role = worker.requests, worker.status, worker.role
        async with self._client.get(f"{worker.url}/health", allow_redirects=False) as response:
            body = await response.read()
        health = parse_health(body)
        if (other := response.headers.get(IDENTITY_HEADER)) is not None:
            worker.set_status(f"it is a {other}, not a worker")
        elif worker.role != role:
            pass  # this answer is older than that news
        elif health.role not in (None, worker.role, worker.given_role, *(ROLES if health.switches else ())):
            worker.set_status(f"it is a {health.role} worker")
        elif response.status != 200 and health.status == "ok":
            worker.set_status(f"/health gave {response.status} {error_message(body)}".strip())
        elif worker.status != "draining" or status == "draining":  # else this answer is older than that news
            self._learn(worker, health)
            worker.update_other_load(
                health.requests, health.held_tokens, health.waiting_tokens, max(ours, worker.requests)
            )
            worker.set_status(health.status)

    def _learn(self, worker: Worker, health: HealthReport) -> None:
        if worker.cache_epoch != (epoch := (health.incarnation, health.flushes)):
            worker.cache_epoch = epoch
            self.placer.forget(worker)
        self.set_role(worker, next((role for role in ROLES if role == health.role), worker.role))
        if (switch := health.switch) and health.switches != worker.switches:
            self.switches.append(RoleSwitchEntry(time.monotonic() - switch.age, worker.url, worker.role, switch.reason))
            log.info("%s is now a %s worker: %r", worker.url, worker.role, switch.reason)
        worker.switches = worker.switches if health.switches is None else health.switches
        worker.reported_port, worker.health = health.bootstrap_port, health
        worker.prefill_rate = health.prefill_rate
        size = health.pool_tokens, health.max_request_tokens
        says_size = health.status == "ok" or any(size)  # while it loads again, it is taken to be as large as it was
        if says_size and size != (worker.pool_tokens, worker.max_request_tokens):
            worker.pool_tokens, worker.max_request_tokens = size
            worker.on_change()
        # While it loads again, it still belongs to the model that it had.
        identity = health.model or worker.reported_model, health.fingerprint or {}, health.max_running
        if identity != (worker.reported_model, worker.fingerprint, worker.max_running):
            worker.reported_model, worker.fingerprint, worker.max_running = identity
            worker.on_change()
