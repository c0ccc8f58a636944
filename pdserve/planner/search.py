"""Finds the split that takes the highest rate, or the fewest devices that take a given one.

A *split* says how many workers of which size each role gets. A *family* is the splits of some devices between workers
of two given sizes, from few prefill workers to many. Rates are tried on a ladder, so that simulations can be reused.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

from pdserve.loadgen import sweep
from pdserve.loadgen.workload import paced
from pdserve.planner.cluster import ClusterSplit, RolePool, SimulatedCluster, SimulationResult, SimulationSetup
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import WorkerProfile

RUNG = 1.03  # the ratio between two neighbouring rates of the ladder
FIRST_STRIDE = 4  # in rungs
MAX_DEVICES = 4096
# A colocated worker is tried with its chunk divided by these, since prompts stall its answers.
CHUNK_DIVISORS = (1, 4, 16)
MIN_CHUNK = 32
NUM_PLOTTED_SPLITS = 7

Family = list[ClusterSplit]


class SplitResult(NamedTuple):
    """A split, and how it fares at a rate of requests a second."""

    split: ClusterSplit
    rate: float  # 0 if it never meets the limits
    outcome: SimulationResult
    unbounded: bool = False  # it meets them even if all the requests come at once


class SplitSearch:
    """Searches by simulation, and remembers each outcome. `make_cluster` gives a fresh cluster for a split."""

    def __init__(self, setup: SimulationSetup, make_cluster: Callable[[ClusterSplit], SimulatedCluster]) -> None:
        self._setup = setup
        self._make_cluster = make_cluster
        self._outcomes: dict[tuple[object, ...], SimulationResult] = {}
        self._passes_when_idle: dict[tuple[object, ...], bool] = {}

    def simulate_at(self, split: ClusterSplit, rate: float, *, give_up: bool = False) -> SimulationResult:
        """The workload on a split at this rate. With `give_up`, the run ends as soon as it cannot pass."""
        key = rate, *((role, pool.workers, pool.size.devices, pool.chunk) for role, pool in split.pools.items())
        if key not in self._outcomes or not (give_up or self._outcomes[key].run):
            requests = paced(self._setup.traffic.items, rate)
            self._outcomes[key] = self._make_cluster(split).run(requests, sweep.MIN_ATTAINMENT if give_up else 0.0)
        return self._outcomes[key]

    def highest_rate(self, split: ClusterSplit, start: float = 0) -> SplitResult:
        """The highest rate at which a split passes. It strides up or down from `start`, ever faster, then bisects."""
        idle_latency = self._idle_latency(split.decode.size)
        lowest = _rung(sweep.IDLE_CONCURRENCY / idle_latency)
        highest = _rung(len(self._setup.traffic.items) / sweep.BURST_FRACTION / idle_latency)
        rung = min(max(lowest, _rung(start or 4 * split.decode.workers / idle_latency)), highest)
        passed, failed = lowest - 1, highest + 1
        stride = FIRST_STRIDE
        while failed - passed > 1:
            if self.simulate_at(split, RUNG**rung, give_up=True).passes:
                passed = rung
                rung = min(rung + stride, highest if failed > highest else (passed + failed) // 2)
            else:
                failed = rung
                rung = max(rung - stride, lowest if passed < lowest else (passed + failed) // 2)
            stride *= 2
        outcome = self.simulate_at(split, RUNG ** max(lowest, passed))
        rate = RUNG**passed if passed >= lowest else 0.0
        return SplitResult(split, rate, outcome, unbounded=passed == highest)

    def best_split(self, families: list[Family]) -> SplitResult | None:
        """The split with the highest rate. Each is first tried a rung above the best so far, where most fail early."""
        if not families:
            return None
        best = self.highest_rate(families[0][len(families[0]) // 2])
        for family in families:
            idle_rung = _rung(sweep.IDLE_CONCURRENCY / self._idle_latency(family[0].decode.size))
            while not best.unbounded:
                rate = RUNG ** (_rung(best.rate) + 1 if best.rate else idle_rung)
                candidate = self._passing_split(family, rate)
                if candidate is None:
                    break
                result = self.highest_rate(candidate, rate)
                if result.rate <= best.rate:
                    break
                best = result
        return best

    def scan_family(self, best: SplitResult, family: Family) -> list[SplitResult]:
        """The highest rates of some splits across `best`'s family, with both neighbours of the best among them."""
        centre = family.index(best.split)
        results = {centre: best}

        def unvisited(indices: set[int]) -> set[int]:
            return (indices & set(range(len(family)))) - results.keys()

        def visit(indices: set[int]) -> None:
            for index in sorted(unvisited(indices), key=lambda index: abs(index - centre)):
                nearest = min(results, key=lambda known: abs(known - index))
                results[index] = self.highest_rate(family[index], results[nearest].rate)

        visit({round(step * (len(family) - 1) / (NUM_PLOTTED_SPLITS - 1)) for step in range(NUM_PLOTTED_SPLITS)})
        while unvisited({centre - 1, centre + 1}) or any(result.rate > best.rate for result in results.values()):
            centre = max(results, key=lambda index: results[index].rate)
            best = results[centre]
            visit({centre - 1, centre + 1})
        return [results[index] for index in sorted(results)]

    def fewest_devices(self, families: Callable[[int], list[Family]], rate: float, largest: int) -> SplitResult | None:
        """The smallest split that passes at a rate. It doubles the devices until one does, and then bisects.

        `families` gives those for a number of devices, and `largest` is the most that one worker has.
        """

        def passing(devices: int) -> ClusterSplit | None:
            for family in families(devices):
                if devices <= 2 * largest or self._can_pass(family):
                    split = self._passing_split(family, rate)
                    if split is not None:
                        return split
            return None

        too_few, devices = 0, 1
        while (split := passing(devices)) is None:
            if devices >= MAX_DEVICES:
                return None
            if devices >= 2 * largest and not any(map(self._can_pass, families(2 * largest))):
                return None
            too_few, devices = devices, 2 * devices
        while split.devices - too_few > 1:
            middle = (too_few + split.devices) // 2
            smaller = passing(middle)
            if smaller is None:
                too_few = middle
            else:
                split = smaller
        return SplitResult(split, rate, self.simulate_at(split, rate))

    def _can_pass(self, family: Family) -> bool:
        """Whether workers of a family's sizes meet the limits when each request has them to itself."""
        split = family[0]
        key = tuple((pool.size.devices, pool.chunk) for pool in split.pools.values())
        if key not in self._passes_when_idle:
            interval = 100 * self._idle_latency(split.decode.size)
            requests = [item._replace(due=index * interval) for index, item in enumerate(self._setup.traffic.items)]
            self._passes_when_idle[key] = self._make_cluster(split).run(requests, sweep.MIN_ATTAINMENT).passes
        return self._passes_when_idle[key]

    def _passing_split(self, family: Family, rate: float) -> ClusterSplit | None:
        """Any split of a family that passes. A run that fails names the role that was short, so this can bisect."""
        low, high = 0, len(family)
        while low < high:
            middle = (low + high) // 2
            outcome = self.simulate_at(family[middle], rate, give_up=True)
            if outcome.passes:
                return family[middle]
            if outcome.bottleneck == "prefill":
                low = middle + 1
            else:
                high = middle
        return None

    def _idle_latency(self, size: WorkerProfile) -> float:
        """The seconds that the mean request takes on an idle worker."""
        requests = self._setup.traffic.items
        span = AttentionSpan(size.layout.components, size.layout.tp_size)
        input_tokens = round(statistics.fmean(request.input_tokens for request in requests))
        output_tokens = statistics.fmean(request.output_tokens for request in requests)
        decode_seconds = output_tokens * size.costs.seconds(span.decoding([input_tokens]))
        return decode_seconds + sum(map(size.costs.seconds, span.prefill(input_tokens, size.chunk)))


def disaggregated(prefills: list[WorkerProfile], decodes: list[WorkerProfile], devices: int) -> list[Family]:
    """A family for each two sizes, in which the prefill workers get more. No split has room for a further worker."""

    def family(prefill: WorkerProfile, decode: WorkerProfile) -> Iterator[ClusterSplit]:
        counts = [(count, (devices - count * prefill.devices) // decode.devices) for count in range(1, devices + 1)]
        for (senders, receivers), (_, next_receivers) in pairwise(counts):
            if receivers > max(0, next_receivers):
                yield ClusterSplit(RolePool(senders, prefill, prefill.chunk), RolePool(receivers, decode, decode.chunk))

    return [splits for sizes in product(prefills, decodes) if (splits := list(family(*sizes)))]


def colocated(sizes: list[WorkerProfile], devices: int) -> list[Family]:
    """A family of one split for each size of worker and of its chunk."""
    return [
        [ClusterSplit(None, RolePool(devices // size.devices, size, size.chunk // divisor))]
        for size, divisor in product(sizes, CHUNK_DIVISORS)
        if size.devices <= devices and (divisor == 1 or size.chunk // divisor >= MIN_CHUNK)
    ]


def _rung(rate: float) -> int:
    """The rung of the ladder that is nearest to a rate."""
    return round(math.log(rate, RUNG))
