"""The balancer's own metrics, and its workers' as one page."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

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
from prometheus_client.registry import Collector

from router.fleet import ROLES, Fleet, Worker


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()
        self._fleet = fleet
        registry = self._registry = CollectorRegistry()
        self._healthy = Gauge("pdserve_lb_healthy_workers", "Workers that take requests", ["role"], registry=registry)
        self.in_flight = Gauge("pdserve_lb_running_requests", "Requests that are past the queue", registry=registry)
        self.queued = Gauge("pdserve_lb_queued_requests", "Requests that wait for a place", registry=registry)
        self.retries = Counter("pdserve_lb_retries", "Requests sent again from their start", registry=registry)
        self.failovers = Counter("pdserve_lb_failovers", "Answers continued from their notes", registry=registry)
        self.moves = Counter("pdserve_lb_moves", "Requests moved with their state", registry=registry)
        self.requeues = Counter("pdserve_lb_requeues", "Requests taken from a draining queue", registry=registry)
        text = "Attempts that one worker did alone, by its role"
        self.fallbacks = Counter("pdserve_lb_fallbacks", text, ["role"], registry=registry)
        self._requests = Counter("pdserve_lb_requests", "Requests by outcome", ["status"], registry=registry)
        self._tokens = Counter("pdserve_lb_streamed_tokens", "Tokens relayed in streams", registry=registry)
        # Since the last scrape. A Counter takes a lock, which is too dear for each event.
        self.outcomes: defaultdict[int, int] = defaultdict(int)
        self.tokens = 0

    async def show(self, _: web.BaseRequest) -> web.Response:
        for role in ROLES:
            self._healthy.labels(role).set(len(self._fleet.healthy(role)))
        while self.outcomes:
            status, count = self.outcomes.popitem()
            self._requests.labels(status).inc(count)
        self._tokens.inc(self.tokens)
        self.tokens = 0
        return page(self._registry)


@dataclass
class Merged(Collector):
    families: Mapping[Worker, list[Metric]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for worker, families in self.families.items():
            labels = {"worker_addr": worker.url, "role": worker.role}
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return merged.values()


def page(collector: Collector) -> web.Response:
    return web.Response(body=generate_latest(collector), headers={"content-type": CONTENT_TYPE_LATEST})
