"""Searches for the highest rate at which enough requests meet the limits. Pure."""

import math

from pdserve.loadgen.results import Run
from pdserve.terminal import number

ENOUGH = 0.9
PRECISION = 1.1
IDLE = 0.1  # requests open on average, below which a lower rate cannot help
BURST = 0.05  # of a run's time. If all arrive within that, a higher rate changes nothing.


def passes(run: Run) -> bool:
    return run.summary["slo_attainment"] >= ENOUGH


def bounds(runs: list[Run]) -> tuple[float | None, float | None]:
    """The lowest rate that failed, after the highest below it that passed."""
    rates = [(run.request_rate or math.inf, passes(run)) for run in runs]
    failed = min((rate for rate, passed in rates if not passed), default=None)
    return max((rate for rate, passed in rates if passed and rate < (failed or math.inf)), default=None), failed


def next_rate(runs: list[Run]) -> float | None:
    """Doubles or halves until the answer lies between two runs, and then bisects. None when it is over."""
    last = runs[-1]
    match bounds(runs):
        case float(passed), float(failed):
            return math.sqrt(passed * failed) if failed / passed > PRECISION else None
        case float(passed), None:
            return 2 * passed if (len(last.requests) - 1) / passed > BURST * last.duration else None
        case None, float(failed):
            return failed / 2 if last.summary["concurrency"] > IDLE else None
    return None


def verdict(runs: list[Run]) -> str:
    (passed, failed), enough = bounds(runs), f"{ENOUGH:.0%} meet the limits"
    if passed is None:
        return f"Under {enough} even at {number(failed)} requests a second, with the server mostly idle."
    if failed is None:
        return f"{enough} even when all arrive at once. Send more requests to find the highest rate."
    return f"{enough} at up to {number(passed)} requests a second, and not at {number(failed)}."
