"""The balancer's own metrics, and its workers' as one page."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Metric,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.proxy.failure import ALL_CAUSES
from router.workers.registry import ROLES, Worker, WorkerRegistry

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)


class LockFreeHistogram(Collector):
    """A histogram without a lock."""

    def __init__(self, name: str, text: str, registry: CollectorRegistry) -> None:
        self._name, self._text, self._counts, self._sum = name, text, [0] * (len(SECONDS) + 1), 0.0
        registry.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterable[Metric]:
        buckets = list(zip(map(floatToGoString, [*SECONDS, math.inf]), accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._text, buckets, self._sum)]


class LockFreeCounters(Collector):
    """Counters that are read at a scrape. A Counter takes a lock, which is too dear for each event."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.outcomes: defaultdict[int, int] = defaultdict(int, dict.fromkeys((200, 429, 500, 502, 503, 504), 0))
        self.tokens: Callable[[], int] = int
        registry.register(self)

    def collect(self) -> Iterable[Metric]:
        requests = CounterMetricFamily("pdserve_lb_requests", "Requests by outcome", labels=["status"])
        for status, count in self.outcomes.items():
            requests.add_metric([str(status)], count)
        return [requests, CounterMetricFamily("pdserve_lb_streamed_tokens", "Tokens relayed in streams", self.tokens())]


class RouterMetrics:
    def __init__(self, fleet: WorkerRegistry) -> None:
        disable_created_metrics()
        self._fleet = fleet
        registry = self._registry = CollectorRegistry()
        self._healthy = Gauge("pdserve_lb_healthy_workers", "Workers that take requests", ["role"], registry=registry)
        self.in_flight = Gauge("pdserve_lb_running_requests", "Requests that are past the queue", registry=registry)
        self.queued = Gauge("pdserve_lb_queued_requests", "Requests that wait for a place", registry=registry)
        self.retries = Counter("pdserve_lb_retries", "Requests sent again from their start", registry=registry)
        self.failovers = Counter("pdserve_lb_failovers", "Answers continued from their notes", registry=registry)
        self.moves = Counter("pdserve_lb_moves", "Requests moved with their state", registry=registry)
        self.requeues = Counter(
            "pdserve_lb_requeues",
            "Requests taken from a worker's queue, or from a worker that is too small",
            registry=registry,
        )
        text = "Attempts that one worker did alone, by its role"
        self.fallbacks = Counter("pdserve_lb_fallbacks", text, ["role"], registry=registry)
        self.totals = LockFreeCounters(registry)
        text = "Attempts that failed, whether or not their request did, by cause"
        self.failed_attempts = Counter("pdserve_lb_failed_attempts", text, ["cause"], registry=registry)
        for cause in ALL_CAUSES:
            self.failed_attempts.labels(cause)  # or a rate would miss the first
        for role in ROLES:
            self.fallbacks.labels(role)
        self.admission = LockFreeHistogram(
            "pdserve_lb_admission_seconds", "From a request's arrival to its first attempt", registry
        )
        self.first_token = LockFreeHistogram(
            "pdserve_lb_time_to_first_token_seconds", "To a stream's first event", registry
        )
        self.duration = LockFreeHistogram("pdserve_lb_request_seconds", "To the end of a whole answer", registry)

    async def show(self, _: web.BaseRequest) -> web.Response:
        for role in ROLES:
            self._healthy.labels(role).set(len(self._fleet.healthy(role)))
        return metrics_response(self._registry)


@dataclass
class MergedWorkerMetrics(Collector):
    families: Mapping[Worker, list[Metric]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, families in self.families.items():
            labels = {"worker_addr": worker.url, "role": worker.role}
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return merged.values()


def metrics_response(collector: Collector) -> web.Response:
    return web.Response(body=generate_latest(collector), headers={"content-type": CONTENT_TYPE_LATEST})
