"""The list of workers, and the health checks that keep what is known of each up to date."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import aiohttp

from router.errors import RouteError, describe_client_error, error_message
from router.guards.access import CLUSTER_ROUTES
from router.protocol.headers import CLUSTER_KEY_HEADER, SERVER_KIND_HEADER
from router.protocol.health import DRAINING, OK, ROLES, STUCK, HealthReport, Role, parse_health
from router.settings import RouterSettings
from router.workers.models import ModelIndex
from router.workers.worker import Worker

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5  # between two health checks
SLICE_SECONDS = 0.25  # of the wait for one
FORGET_SECONDS = 60.0  # of silence, after which a worker that used to register itself is removed
MAX_RECENT_SWITCHES = 50


class RoleSwitchEntry(NamedTuple):
    """A worker's switch of roles, for the live page."""

    at: float
    url: str
    role: Role
    reason: str


class _HealthMonitor(NamedTuple):
    task: asyncio.Task[None]
    probe_wanted: asyncio.Event


class WorkerRegistry:
    """The workers by URL. Each has a task that probes its /health, from its addition until its last request is over."""

    def __init__(self, client: aiohttp.ClientSession, settings: RouterSettings) -> None:
        self.workers: dict[str, Worker] = {}
        self.model_index = ModelIndex(self.workers, settings.strict_roles)
        self.switches: deque[RoleSwitchEntry] = deque(maxlen=MAX_RECENT_SWITCHES)  # whoever asked for them
        # Called when what a worker was sent no longer says what it has cached.
        self.on_cache_lost: Callable[[Worker], None] = lambda _: None
        self._client = client
        self._settings = settings
        self._monitors: dict[Worker, _HealthMonitor] = {}

    def add(self, role: Role, url: str, bootstrap_port: int | None = None, *, vouched_for: bool = True) -> Worker:
        """Adds a worker, or updates the one at that URL. It takes requests once it has passed a health check."""
        worker = self.workers.get(url)
        if worker is None:
            worker = self.workers[url] = Worker(role, url, bootstrap_port, self.model_index.invalidate)
            probe_wanted = asyncio.Event()
            task = asyncio.create_task(self._monitor(worker, probe_wanted))
            self._monitors[worker] = _HealthMonitor(task, probe_wanted)
            worker.on_change()
        elif worker.given_role != role:
            self.set_role(worker, role)
        worker.given_role = role
        worker.given_port = bootstrap_port
        worker.vouched_for |= vouched_for
        return worker

    def remove(self, worker: Worker) -> None:
        """The worker gets no new request, and is monitored until those that it has are over."""
        del self.workers[worker.url]
        self.model_index.remember_size(worker)
        self.on_cache_lost(worker)
        worker.on_change()
        log.info("%s is removed", worker)

    def set_role(self, worker: Worker, role: Role) -> None:
        """Takes note that the worker has this role from now."""
        if worker.role != role:
            worker.role = role
            self.on_cache_lost(worker)
            worker.on_change()

    def healthy(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role and worker.healthy]

    def monitored(self) -> list[Worker]:
        """All the workers, with those that were removed and still have requests."""
        return list(self._monitors)

    def probe_soon(self, worker: Worker) -> None:
        """Brings the worker's next health check forward."""
        if worker in self._monitors:
            self._monitors[worker].probe_wanted.set()

    async def wait_until_probed(self, workers: Collection[Worker]) -> None:
        """Returns when each is down, or has answered a probe that began after this call."""
        asked_at = time.monotonic()
        for worker in workers:
            self.probe_soon(worker)
        while any(worker.healthy and worker.probed_at < asked_at and worker in self._monitors for worker in workers):
            await asyncio.sleep(0.01)

    def send(
        self, worker: Worker, client_headers: Mapping[str, str], method: str, path: str, body: bytes | None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Calls one of a worker's admin routes, with the credentials that this client and this route call for."""
        headers = {"content-type": "application/json"}
        authorization = worker.authorization(client_headers, self._settings)
        if authorization:
            headers["authorization"] = authorization
        if self._settings.cluster_proof and path.partition("?")[0] in CLUSTER_ROUTES:
            headers[CLUSTER_KEY_HEADER] = self._settings.cluster_proof
        return self._client.request(method, worker.url + path, data=body, headers=headers, allow_redirects=False)

    def close(self) -> None:
        """Stops the health checks, and fails the calls that are open."""
        for worker, monitor in self._monitors.items():
            monitor.task.cancel()
            worker.status = "the load balancer is stopping"
            worker.on_change()
            worker.fail_calls(RouteError(503, worker.status))

    # Health checks.

    def _is_listed(self, worker: Worker) -> bool:
        return self.workers.get(worker.url) is worker

    async def _monitor(self, worker: Worker, probe_wanted: asyncio.Event) -> None:
        """Probes one worker in a loop. If it is silent for --heartbeat-timeout, or stuck, its calls fail."""
        timeout = self._settings.heartbeat_timeout
        last_answer_at = last_probe_at = time.monotonic()
        silent_seconds = 0.0  # less the time for which our own process stalled
        while self._is_listed(worker) or worker.calls or worker.requests:
            probe_wanted.clear()
            began = time.monotonic()
            try:
                await self._probe_with_timeout(worker)
                last_answer_at = time.monotonic()
                silent_seconds = 0
            except TimeoutError:
                worker.set_status(f"no answer for {timeout:g} s")
                silent_seconds = timeout
            except aiohttp.ClientError as error:
                # During a start, whoever starts a worker reports why it ended.
                worker.set_status(describe_client_error(error), quietly=self.model_index.starting)
                # With its network route gone, probes fail at once but calls hang. So this counts as silence too.
                silent_seconds += min(time.monotonic() - last_probe_at, 2 * PROBE_SECONDS)
            worker.probed_at = began
            last_probe_at = time.monotonic()

            if silent_seconds >= timeout or worker.status == STUCK:
                worker.fail_calls(RouteError(503, f"lost {worker}: {worker.status}"))
            # A worker that has kept registering will do so again if it comes back.
            is_gone = silent_seconds and last_probe_at - max(last_answer_at, worker.registered_at) > FORGET_SECONDS
            if is_gone and worker.registrations > 1 and self._is_listed(worker):
                self.remove(worker)
            self.model_index.tick()

            await asyncio.sleep(PROBE_SECONDS / 10)  # however many requests ask for a check
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(probe_wanted.wait(), PROBE_SECONDS * 0.9)
        del self._monitors[worker]

    async def _probe_with_timeout(self, worker: Worker) -> None:
        """Waits in slices. If our own process stalls, that uses up one of them, and not the worker's whole time."""
        timeout = self._settings.heartbeat_timeout
        num_slices = max(4, round(timeout / SLICE_SECONDS))
        probe = asyncio.create_task(self._probe(worker))
        try:
            for _ in range(num_slices):
                await asyncio.wait([probe], timeout=timeout / num_slices)
                if probe.done():
                    return probe.result()
            raise TimeoutError
        finally:
            probe.cancel()

    async def _probe(self, worker: Worker) -> None:
        """Reads a worker's /health once, and sets its status."""
        requests_before = worker.requests
        status_before = worker.status
        role_before = worker.role
        async with self._client.get(f"{worker.url}/health", allow_redirects=False) as response:
            body = await response.read()
        report = parse_health(body)

        server_kind = response.headers.get(SERVER_KIND_HEADER)
        if server_kind is not None:
            worker.set_status(f"it is a {server_kind}, not a worker")
            return
        if worker.role != role_before:  # a control event has told of a switch since this report was written
            return
        has_switched = report.switches and report.role in ROLES
        if not has_switched and report.role not in (None, worker.role, worker.given_role):
            worker.set_status(f"it is a {report.role} worker")
            return
        if response.status != 200 and report.status == OK:
            worker.set_status(f"/health gave {response.status} {error_message(body)}".strip())
            return
        if worker.status == DRAINING and status_before != DRAINING:  # likewise, of a drain
            return

        self._apply_report(worker, report)
        own_requests = max(requests_before, worker.requests)
        worker.update_other_load(report.requests, report.held_tokens, report.waiting_tokens, own_requests)
        worker.set_status(report.status)

    def _apply_report(self, worker: Worker, report: HealthReport) -> None:
        worker.health = report
        worker.reported_port = report.bootstrap_port
        worker.prefill_rate = report.prefill_rate

        cache_epoch = (report.incarnation, report.flushes)
        if worker.cache_epoch != cache_epoch:
            worker.cache_epoch = cache_epoch
            self.on_cache_lost(worker)

        if report.role in ROLES:
            self.set_role(worker, report.role)
        if report.switch is not None and report.switches != worker.switches:
            switched_at = time.monotonic() - report.switch.age
            self.switches.append(RoleSwitchEntry(switched_at, worker.url, worker.role, report.switch.reason))
            log.info("%s is now a %s worker: %r", worker.url, worker.role, report.switch.reason)
        if report.switches is not None:
            worker.switches = report.switches

        # While a worker loads again, it is taken to be as large as it was, and to serve the same model.
        size = (report.pool_tokens, report.max_request_tokens)
        if (report.status == OK or any(size)) and size != (worker.pool_tokens, worker.max_request_tokens):
            worker.pool_tokens, worker.max_request_tokens = size
            worker.on_change()
        identity = (report.model or worker.reported_model, report.fingerprint or {}, report.max_running)
        if identity != (worker.reported_model, worker.fingerprint, worker.max_running):
            worker.reported_model, worker.fingerprint, worker.max_running = identity
            worker.on_change()
