"""The engine's Prometheus metrics. Those of HTTP requests are in `output/request_stats.py`."""

from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pdserve.api.engine_client import EngineClient
from pdserve.ipc.messages import INTER_TOKEN_BUCKETS, EngineUpdate, ReplicaLoad

COUNTERS = {
    "prefill_tokens": "Prompt tokens computed here for the first time",
    "recomputed_tokens": "Tokens computed again: after preemption or failover, or for a choice whose prompt is gone",
    "cached_tokens": "Prompt tokens found in this worker's prefix cache",
    "generated_tokens": "Tokens added to answers here",
    "spec_verify_steps": "Steps in which a sequence had drafts to verify, counted for each such sequence",
    "spec_draft_tokens": "Draft tokens that were verified",
    "spec_accepted_tokens": "Draft tokens that were accepted",
    "preemptions": "Sequences that gave up their pages to older ones",
    "local_prefills": "Prompts that this decode worker computed itself, since little of them was uncached",
    "moved_in": "Running choices taken over from a draining worker, with their state",
    "moved_out": "Running choices handed to another worker, with their state",
    "transfer_bytes": "Bytes of state that landed on a peer, or arrived here and were verified",
    "transfer_corruptions": "Transfers and messages that arrived with a wrong checksum",
}
TRANSFER_COUNTERS = {
    "bytes": "Bytes of state that landed on a peer",
    "seconds": "Time for which their writes were in flight",
}
POOL_GAUGES = {  # by the part of their name: the help text, and the pages that they count
    "": ("Size of the pool", attrgetter("pages")),
    "held_": ("Pool space held by requests, transfers and quarantine", attrgetter("held")),
    "evictable_": ("Pool space that only the prefix cache uses", attrgetter("cached")),
    "quarantined_": ("Pool space that a peer may still write to", attrgetter("quarantined")),
}


class EngineCollector(Collector):
    """Builds the metrics at each scrape, from the engine's last update."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        update = self._engine.last_update
        for name, text in COUNTERS.items():
            total = sum(load.counts.get(name, 0) for load in update.loads)
            yield CounterMetricFamily(f"pdserve_{name}_total", text, total)
        yield from _load_gauges(update)
        yield from self._acceptance_gauges()
        yield from _pool_gauges(update.loads)
        yield from _transfer_counters(update)
        if update.kernel_seconds is not None:
            text = "Time that rank 0 spent in the C++ kernels"
            yield CounterMetricFamily("pdserve_kernel_seconds_total", text, update.kernel_seconds)
        yield _inter_token_histogram(update.loads)

    def _acceptance_gauges(self) -> Iterator[Metric]:
        """Only a worker that speculates has them. They cover the last second in which it generated tokens."""
        if not (self._engine.is_ready and self._engine.info.max_drafts):
            return
        recent = self._engine.meter.acceptance
        text = "Tokens that a step has lately given a sequence"
        yield GaugeMetricFamily("pdserve_spec_accept_length", text, recent.accept_length or 0)
        text = "The share of the latest drafts that were accepted"
        yield GaugeMetricFamily("pdserve_spec_accept_rate", text, recent.accept_rate)


def pool_use(loads: list[ReplicaLoad]) -> float:
    """The share of the KV cache that is held, on average over the replicas."""
    return sum(load.pool_usage for load in loads) / max(1, len(loads))


def _load_gauges(update: EngineUpdate) -> Iterator[Metric]:
    loads = update.loads
    backlog = sum(load.num_waiting_tokens - load.num_blocked_tokens for load in loads)
    for name, text, value in (
        ("requests", "Requests in the worker", sum(load.num_requests for load in loads)),
        ("waiting_requests", "Requests that are not yet in the batch", sum(load.num_waiting for load in loads)),
        ("waiting_tokens", "Their prompt tokens", sum(load.num_waiting_tokens for load in loads)),
        ("backlog_tokens", "Those that do not wait for room on another worker", max(0, backlog)),
        ("pool_use", "The share of the pool that is held, in its fullest arena", pool_use(loads)),
        ("staging_bytes", "Staging memory held by writes in flight and by links", update.staging_bytes),
    ):
        yield GaugeMetricFamily(f"pdserve_{name}", text, value)


def _pool_gauges(loads: list[ReplicaLoad]) -> Iterator[Metric]:
    """Each use of the KV cache: in tokens, and in pages by cache group, which the label calls an arena."""
    usages = [load.cache_groups | load.draft_cache_groups for load in loads]
    groups = usages[0] if usages else {}
    for name, (text, count_pages) in POOL_GAUGES.items():
        num_tokens = sum(load.count_tokens(count_pages) for load in loads)
        yield GaugeMetricFamily(f"pdserve_pool_{name}tokens", text, num_tokens)
        pages = GaugeMetricFamily(f"pdserve_pool_{name}pages", f"{text}, by arena", labels=["arena"])
        for group in groups:
            pages.add_metric([group], sum(count_pages(usage[group]) for usage in usages))
        yield pages


def _transfer_counters(update: EngineUpdate) -> Iterator[Metric]:
    for column, (name, text) in enumerate(TRANSFER_COUNTERS.items()):
        counter = CounterMetricFamily(f"pdserve_transfer_sent_{name}_total", text, labels=["backend"])
        for backend, totals in update.sent_by_backend.items():
            counter.add_metric([backend], totals[column])
        yield counter


def _inter_token_histogram(loads: list[ReplicaLoad]) -> Metric:
    bounds = [*map(str, INTER_TOKEN_BUCKETS), "+Inf"]
    by_replica = [load.inter_token_counts for load in loads if load.inter_token_counts]
    counts = [sum(replica[bucket] for replica in by_replica) for bucket in range(len(bounds))]
    buckets = list(zip(bounds, accumulate(counts), strict=True))
    seconds = sum(load.inter_token_seconds for load in loads)
    return HistogramMetricFamily("pdserve_time_per_token_seconds", "Between two tokens of a choice", buckets, seconds)
