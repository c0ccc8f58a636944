"""Prometheus metrics, read from the engine's latest report."""

from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pdserve.api.engine_client import EngineClient
from pdserve.ipc.messages import INTER_TOKEN_BUCKETS, ReplicaLoad

COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here for the first time",
    "recomputed_tokens": "Tokens computed again: after preemption or failover, or for a choice whose prompt is gone",
    "cached_tokens": "Prompt tokens found in this worker's prefix cache",
    "generated_tokens": "Tokens added to answers here",
    "preemptions": "Sequences that gave up their pages to older ones",
    "local_prefills": "Prompts that this decode worker computed itself, since little of them was uncached",
    "moved_in": "Running choices taken over from a draining worker, with their state",
    "moved_out": "Running choices handed to another worker, with their state",
    "transfer_bytes": "Bytes of state that landed on a peer, or arrived here and were verified",
    "transfer_corruptions": "Transfers and messages that arrived with a wrong checksum",
}
SENT = {"bytes": "Bytes of state that landed on a peer", "seconds": "Time for which their writes were in flight"}
POOL = {
    "": ("Size of the pool", attrgetter("pages")),
    "held_": ("Pool space held by requests, transfers and quarantine", attrgetter("held")),
    "evictable_": ("Pool space that only the prefix cache uses", attrgetter("cached")),
    "quarantined_": ("Pool space that a peer may still write to", attrgetter("quarantined")),
}


class EngineCollector(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        update = self._engine.last_update
        loads = update.loads
        backlog = sum(load.num_waiting_tokens - load.num_blocked_tokens for load in loads)
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"pdserve_{name}_total", text, sum(load.counts.get(name, 0) for load in loads))
        for name, text, value in (
            ("requests", "Requests in the worker", sum(load.num_requests for load in loads)),
            ("waiting_requests", "Requests that are not yet in the batch", sum(load.num_waiting for load in loads)),
            ("waiting_tokens", "Their prompt tokens", sum(load.num_waiting_tokens for load in loads)),
            ("backlog_tokens", "Those that do not wait for room on another worker", max(0, backlog)),
            ("pool_use", "The share of the pool that is held, in its fullest arena", pool_use(loads)),
            ("staging_bytes", "Staging memory held by writes in flight and by links", update.staging_bytes),
        ):
            yield GaugeMetricFamily(f"pdserve_{name}", text, value)
        for name, (text, pages) in POOL.items():
            yield GaugeMetricFamily(f"pdserve_pool_{name}tokens", text, sum(load.count_tokens(pages) for load in loads))
            by_arena = GaugeMetricFamily(f"pdserve_pool_{name}pages", f"{text}, by arena", labels=["arena"])
            for arena in loads[0].cache_groups if loads else ():
                by_arena.add_metric([arena], sum(pages(load.cache_groups[arena]) for load in loads))
            yield by_arena
        for column, (name, text) in enumerate(SENT.items()):
            sent = CounterMetricFamily(f"pdserve_transfer_sent_{name}_total", text, labels=["backend"])
            for backend, totals in update.sent_by_backend.items():
                sent.add_metric([backend], totals[column])
            yield sent
        if (busy := update.kernel_seconds) is not None:
            yield CounterMetricFamily("pdserve_kernel_seconds_total", "Time that rank 0 spent in the C++ kernels", busy)
        bounds = [*map(str, INTER_TOKEN_BUCKETS), "+Inf"]
        counts = accumulate(
            sum(load.inter_token_counts[at] for load in loads if load.inter_token_counts) for at in range(len(bounds))
        )
        buckets, seconds = list(zip(bounds, counts, strict=True)), sum(load.inter_token_seconds for load in loads)
        yield HistogramMetricFamily(
            "pdserve_time_per_token_seconds", "Between two tokens of a choice", buckets, seconds
        )


def pool_use(loads: list[ReplicaLoad]) -> float:
    return sum(load.pool_usage for load in loads) / max(1, len(loads))
