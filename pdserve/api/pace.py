"""How fast an engine has gone over the last second, from the totals that it reports."""

from typing import NamedTuple

from pdserve.ipc.messages import EngineUpdate

SECONDS = 1.0


class _Totals(NamedTuple):
    at: float
    generated: list[int]
    busy: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0


class ThroughputMeter:
    def __init__(self, replicas: int, now: float) -> None:
        self.throughputs = [0.0] * replicas  # tokens a second, over the last second in which there were any
        self.busy = 0.0  # the share of the time with a step in flight
        self.seconds_per_token = 0.0
        self._before = _Totals(now, [0] * replicas)

    def measure(self, update: EngineUpdate, now: float) -> None:
        before, loads = self._before, update.loads
        if (seconds := now - before.at) < SECONDS:
            return
        generated = [load.counts.get("generated_tokens", 0) for load in loads]
        gaps, gap_seconds = (
            sum(sum(load.inter_token_counts) for load in loads),
            sum(load.inter_token_seconds for load in loads),
        )
        self._before = _Totals(now, generated, update.busy_seconds, gaps, gap_seconds)
        for replica, (old, new) in enumerate(zip(before.generated, generated, strict=False)):
            if new > old:
                self.throughputs[replica] = (new - old) / seconds
        self.busy = min(1.0, max(0.0, (update.busy_seconds - before.busy) / seconds))  # a new engine counts from 0
        counted = gaps - before.gaps
        self.seconds_per_token = max(0.0, gap_seconds - before.gap_seconds) / counted if counted > 0 else 0.0
