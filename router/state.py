"""What all the routes of one balancer share."""

import asyncio
import logging
import time

import aiohttp

from router.guards.uploads import BodyBudget
from router.policy.placement import Placer
from router.protocol.response_store import ResponseStore
from router.settings import RouterSettings
from router.telemetry.metrics import RouterMetrics
from router.telemetry.request_log import RequestLog
from router.workers.registry import WorkerRegistry

log = logging.getLogger(__name__)


class RouterState:
    """A running balancer: its workers, the placer that chooses among them, and its open requests."""

    def __init__(self, client: aiohttp.ClientSession, settings: RouterSettings) -> None:
        self.settings = settings
        self.registry = WorkerRegistry(client, settings)
        self.placer = Placer(self.registry.model_index, settings)
        self.registry.on_cache_lost = self.placer.forget
        self.body_budget = BodyBudget(settings.max_body_memory << 20, settings.request_timeout)
        self.response_store = ResponseStore(settings.response_store_memory << 20, settings.response_store_timeout)
        self.metrics = RouterMetrics(self.registry)
        self.request_log = RequestLog(settings, self.metrics)
        self.balance_reasons: dict[str | None, str] = {}  # why --auto-balance last switched or did not, by model
        self.draining = False

    @property
    def num_open_requests(self) -> int:
        return len(self.request_log.open)

    async def drain(self) -> None:
        """Refuses new requests. Returns when none is open, or after --drain-timeout."""
        self.draining = True
        log.info("draining: %d requests are open", self.num_open_requests)
        deadline = time.monotonic() + self.settings.drain_timeout
        while self.num_open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
