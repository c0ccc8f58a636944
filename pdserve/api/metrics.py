"""Prometheus metrics, read from the engine's latest report."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pdserve.api.engine import EngineClient

COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here for the first time",
    "recomputed_tokens": "Tokens computed again, after preemption or for a further choice",
    "cached_tokens": "Prompt tokens found in this worker's prefix cache",
    "generated_tokens": "Tokens added to answers here",
    "preemptions": "Sequences that gave up their pages to older ones",
    "transfer_bytes": "Bytes of state that landed on a peer, or arrived here and were verified",
    "transfer_corruptions": "Transfers and messages that arrived with a wrong checksum",
}


class EngineCollector(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        load, ready = self._engine.load, self._engine.ready
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"pdserve_{name}_total", text, load.counts.get(name, 0))
        for name, text, value in (
            ("requests", "Requests in the worker", load.requests),
            ("waiting_requests", "Requests that are not yet in the batch", load.waiting),
            ("pool_tokens", "Size of the pool", ready.pool_tokens if ready else 0),
            ("pool_held_tokens", "Pool space held by requests, transfers and quarantine", load.held_tokens),
            ("pool_evictable_tokens", "Pool space that only the prefix cache uses", load.cached_tokens),
            ("pool_quarantined_tokens", "Pool space that a peer may still write to", load.quarantined_tokens),
            ("staging_bytes", "Staging memory held by writes in flight and by links", load.staging_bytes),
        ):
            yield GaugeMetricFamily(f"pdserve_{name}", text, value)
