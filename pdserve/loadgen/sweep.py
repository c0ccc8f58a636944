"""Searches for the highest rate at which enough requests meet the limits."""

import math

from pdserve.loadgen.results import BenchRun
from pdserve.system.terminal import format_number

MIN_ATTAINMENT = 0.9  # the fraction of requests that must meet the limits for a run to pass
PRECISION = 1.1  # the ratio between a rate that passes and one that fails, at which the search ends
IDLE_CONCURRENCY = 0.1  # requests open on average, below which a lower rate cannot help
BURST_FRACTION = 0.05  # of a run's time. If all arrive within that, a higher rate changes nothing.


def passes(run: BenchRun) -> bool:
    return run.summary["slo_attainment"] >= MIN_ATTAINMENT


def bounds(runs: list[BenchRun]) -> tuple[float | None, float | None]:
    """The highest rate that passed below any that failed, and the lowest rate that failed."""
    rates = [(run.request_rate or math.inf, passes(run)) for run in runs]
    failed = min((rate for rate, passed in rates if not passed), default=None)
    return max((rate for rate, passed in rates if passed and rate < (failed or math.inf)), default=None), failed


def next_rate(runs: list[BenchRun]) -> float | None:
    """Doubles or halves until the answer lies between two runs, and then bisects. None when it is over."""
    last = runs[-1]
    match bounds(runs):
        case float(passed), float(failed):
            return math.sqrt(passed * failed) if failed / passed > PRECISION else None
        case float(passed), None:
            return 2 * passed if (len(last.requests) - 1) / passed > BURST_FRACTION * last.duration else None
        case None, float(failed):
            return failed / 2 if last.summary["concurrency"] > IDLE_CONCURRENCY else None
    return None


def verdict(runs: list[BenchRun]) -> str:
    """A sweep's result, as a sentence."""
    passed, failed = bounds(runs)
    enough = f"{MIN_ATTAINMENT:.0%} meet the limits"
    if passed is None:
        return f"Under {enough} even at {format_number(failed)} requests a second, with the server mostly idle."
    if failed is None:
        return f"{enough} even when all arrive at once. Send more requests to find the highest rate."
    return f"{enough} at up to {format_number(passed)} requests a second, and not at {format_number(failed)}."
