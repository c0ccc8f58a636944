"""The balancer's Prometheus metrics, and those of its workers as one page."""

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

from router.protocol.health import ROLES
from router.protocol.metrics import FAILURE_CAUSES, LATENCY_BUCKETS
from router.workers.registry import WorkerRegistry
from router.workers.worker import Worker


class LockFreeHistogram(Collector):
    """A histogram of seconds for one thread. The library's own takes locks, which are too dear for each request."""

    def __init__(self, name: str, description: str, registry: CollectorRegistry) -> None:
        self._name = name
        self._description = description
        self._counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self._sum = 0.0
        registry.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(LATENCY_BUCKETS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterable[Metric]:
        bounds = map(floatToGoString, [*LATENCY_BUCKETS, math.inf])
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._description, buckets, self._sum)]


class LockFreeCounters(Collector):
    """The counts of requests and tokens, as plain numbers that are read at a scrape."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.requests_by_status = defaultdict(int, dict.fromkeys((200, 429, 500, 502, 503, 504), 0))
        self.count_streamed_tokens: Callable[[], int] = lambda: 0
        registry.register(self)

    def collect(self) -> Iterable[Metric]:
        requests = CounterMetricFamily("pdserve_lb_requests", "Requests by outcome", labels=["status"])
        for status, count in self.requests_by_status.items():
            requests.add_metric([str(status)], count)
        num_tokens = self.count_streamed_tokens()
        return [requests, CounterMetricFamily("pdserve_lb_streamed_tokens", "Tokens relayed in streams", num_tokens)]


class RouterMetrics:
    """The metrics at /metrics."""

    def __init__(self, workers: WorkerRegistry) -> None:
        disable_created_metrics()
        self._workers = workers
        registry = self._registry = CollectorRegistry()
        self._healthy = Gauge("pdserve_lb_healthy_workers", "Workers that take requests", ["role"], registry=registry)
        self.in_flight = Gauge("pdserve_lb_running_requests", "Requests that are past the queue", registry=registry)
        self.queued = Gauge("pdserve_lb_queued_requests", "Requests that wait for a place", registry=registry)
        self.retries = Counter("pdserve_lb_retries", "Requests sent again from their start", registry=registry)
        self.failovers = Counter("pdserve_lb_failovers", "Answers continued from their resume log", registry=registry)
        self.migrations = Counter("pdserve_lb_moves", "Requests migrated with their KV cache", registry=registry)
        self.requeues = Counter(
            "pdserve_lb_requeues",
            "Requests taken from a worker's queue, or from a worker that is too small",
            registry=registry,
        )
        self.fallbacks = Counter(
            "pdserve_lb_fallbacks", "Attempts that one worker did alone, by its role", ["role"], registry=registry
        )
        self.totals = LockFreeCounters(registry)
        self.failed_attempts = Counter(
            "pdserve_lb_failed_attempts",
            "Attempts that failed, whether or not their request did, by cause",
            ["cause"],
            registry=registry,
        )
        self.admission = LockFreeHistogram(
            "pdserve_lb_admission_seconds", "From a request's arrival to its first attempt", registry
        )
        self.first_token = LockFreeHistogram(
            "pdserve_lb_time_to_first_token_seconds", "To a stream's first event", registry
        )
        self.duration = LockFreeHistogram("pdserve_lb_request_seconds", "To the end of a whole answer", registry)

        # Each series starts at 0, or a rate would miss its first count.
        for cause in ("lost", "unreachable", *FAILURE_CAUSES):
            self.failed_attempts.labels(cause)
        for role in ROLES:
            self.fallbacks.labels(role)

    async def handle(self, _: web.BaseRequest) -> web.Response:
        for role in ROLES:
            self._healthy.labels(role).set(len(self._workers.healthy(role)))
        return metrics_response(self._registry)


@dataclass
class MergedWorkerMetrics(Collector):
    """The metrics at /engine_metrics: those of every worker, labelled with its address and role."""

    families_by_worker: Mapping[Worker, list[Metric]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, families in self.families_by_worker.items():
            labels = {"worker_addr": worker.url, "role": worker.role}
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return merged.values()


def metrics_response(collector: Collector) -> web.Response:
    return web.Response(body=generate_latest(collector), headers={"content-type": CONTENT_TYPE_LATEST})
