"""The balancer's own metrics, and its workers' as one page."""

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
        self.requests = Counter("pdserve_lb_requests", "Requests by outcome", ["status"], registry=registry)
        self.retries = Counter("pdserve_lb_retries", "Requests sent again to another pair", registry=registry)
        self.tokens = Counter("pdserve_lb_streamed_tokens", "Tokens relayed in streams", registry=registry)

    async def show(self, _: web.BaseRequest) -> web.Response:
        for role in ROLES:
            self._healthy.labels(role).set(len(self._fleet.healthy(role)))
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
