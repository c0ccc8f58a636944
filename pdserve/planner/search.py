"""Finds the split that takes the highest rate, or the fewest devices that take a given one."""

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

RUNG = 1.03  # between two rates that are tried
STRIDE = 4  # rungs, at first
MAX_DEVICES = 4096
CHUNKS = (1, 4, 16)  # a colocated worker is tried with its chunk divided by these, since prompts stall its answers
LEAST_CHUNK = 32
DRAWN = 7  # splits


class SplitResult(NamedTuple):
    split: ClusterSplit
    rate: float  # 0 if it never meets the limits
    outcome: SimulationResult
    unbounded: bool = False  # it meets them even if all the requests come at once


class SplitSearch:
    def __init__(self, setting: SimulationSetup, simulate: Callable[[ClusterSplit], SimulatedCluster]) -> None:
        self._setting, self._simulate = setting, simulate
        self._outcomes: dict[tuple[object, ...], SimulationResult] = {}

    def simulate_at(self, split: ClusterSplit, rate: float, *, give_up: bool = False) -> SimulationResult:
        key = rate, *((role, side.workers, side.size.devices, side.chunk) for role, side in split.pools.items())
        if key not in self._outcomes or not (give_up or self._outcomes[key].run):
            self._outcomes[key] = self._simulate(split).run(
                paced(self._setting.traffic.items, rate), sweep.MIN_ATTAINMENT * give_up
            )
        return self._outcomes[key]

    def highest_rate(self, split: ClusterSplit, start: float = 0) -> SplitResult:
        """Strides up or down from `start`, ever faster, and then bisects."""
        alone = self._alone(split.decode.size)
        lowest, highest = (
            _rung(count / alone)
            for count in (sweep.IDLE_CONCURRENCY, len(self._setting.traffic.items) / sweep.BURST_FRACTION)
        )
        rung = min(max(lowest, _rung(start or 4 * split.decode.workers / alone)), highest)
        passed, failed, stride = lowest - 1, highest + 1, STRIDE
        while failed - passed > 1:
            if self.simulate_at(split, RUNG**rung, give_up=True).passes:
                passed, rung = rung, min(rung + stride, highest if failed > highest else (rung + failed) // 2)
            else:
                failed, rung = rung, max(rung - stride, lowest if passed < lowest else (passed + rung) // 2)
            stride *= 2
        outcome = self.simulate_at(split, RUNG ** max(lowest, passed))
        return SplitResult(split, RUNG**passed * (passed >= lowest), outcome, passed == highest)

    def best_split(self, families: list[list[ClusterSplit]]) -> SplitResult | None:
        """Any other split is first tried a rung above the best so far, and most fail early in that run."""
        if not families:
            return None
        best = self.highest_rate(families[0][len(families[0]) // 2])
        for splits in families:
            while not best.unbounded:
                rate = RUNG ** (
                    _rung(best.rate) + 1
                    if best.rate
                    else _rung(sweep.IDLE_CONCURRENCY / self._alone(splits[0].decode.size))
                )
                if (better := self._passing(splits, rate)) is None or (
                    found := self.highest_rate(better, rate)
                ).rate <= best.rate:
                    break
                best = found
        return best

    def scan_family(self, best: SplitResult, splits: list[ClusterSplit]) -> list[SplitResult]:
        """Some of its family, from end to end. Among them are the neighbours of the best of them."""
        found = {(centre := splits.index(best.split)): best}

        def visit(places: set[int]) -> None:
            for place in sorted(places & {*range(len(splits))} - found.keys(), key=lambda place: abs(place - centre)):
                found[place] = self.highest_rate(splits[place], found[min(found, key=lambda at: abs(at - place))].rate)

        visit({round(at * (len(splits) - 1) / (DRAWN - 1)) for at in range(DRAWN)})
        while {centre - 1, centre + 1} & {*range(len(splits))} - found.keys() or max(
            f.rate for f in found.values()
        ) > best.rate:
            centre = max(found, key=lambda place: found[place].rate)
            best = found[centre]
            visit({centre - 1, centre + 1})
        return [found[place] for place in sorted(found)]

    def fewest_devices(
        self, families: Callable[[int], list[list[ClusterSplit]]], rate: float, largest: int
    ) -> SplitResult | None:
        """Doubles the devices until a split passes, and then bisects. `largest` is the most that one worker has."""
        hopes: dict[tuple[object, ...], bool] = {}

        def hopeful(splits: list[ClusterSplit]) -> bool:
            """Whether these sizes meet the limits when each request has the workers to itself."""
            if (key := tuple((side.size.devices, side.chunk) for side in splits[0].pools.values())) not in hopes:
                apart = 100 * self._alone(splits[0].decode.size)
                items = [item._replace(due=at * apart) for at, item in enumerate(self._setting.traffic.items)]
                hopes[key] = self._simulate(splits[0]).run(items, sweep.MIN_ATTAINMENT).passes
            return hopes[key]

        def passing(devices: int) -> ClusterSplit | None:
            tried = (splits for splits in families(devices) if devices <= 2 * largest or hopeful(splits))
            return next(filter(None, (self._passing(splits, rate) for splits in tried)), None)

        low, high = 0, 1
        while (split := passing(high)) is None:
            if high >= MAX_DEVICES or (high >= 2 * largest and not any(map(hopeful, families(2 * largest)))):
                return None
            low, high = high, 2 * high
        while split.devices - low > 1:
            middle = (low + split.devices) // 2
            if (smaller := passing(middle)) is None:
                low = middle
            else:
                split = smaller
        return SplitResult(split, rate, self.simulate_at(split, rate))

    def _passing(self, splits: list[ClusterSplit], rate: float) -> ClusterSplit | None:
        """A run that fails says which role was short, so the family is bisected."""
        low, high = 0, len(splits)
        while low < high:
            middle = (low + high) // 2
            if (outcome := self.simulate_at(splits[middle], rate, give_up=True)).passes:
                return splits[middle]
            low, high = (middle + 1, high) if outcome.bottleneck == "prefill" else (low, middle)
        return None

    def _alone(self, size: WorkerProfile) -> float:
        """The seconds that the mean request takes on an idle worker."""
        items, reach = self._setting.traffic.items, AttentionSpan(size.layout.components)
        prompt = round(statistics.fmean(item.input_tokens for item in items))
        steps = statistics.fmean(item.output_tokens for item in items) * size.costs.seconds(reach.decoding([prompt]))
        return steps + sum(map(size.costs.seconds, reach.prefill(prompt, size.chunk)))


def disaggregated(
    prefills: list[WorkerProfile], decodes: list[WorkerProfile], devices: int
) -> list[list[ClusterSplit]]:
    """A family for each two sizes, in which the prefill workers get more. No split has room for a further worker."""

    def family(prefill: WorkerProfile, decode: WorkerProfile) -> Iterator[ClusterSplit]:
        counts = [(count, (devices - count * prefill.devices) // decode.devices) for count in range(1, devices + 1)]
        for (senders, receivers), (_, next_receivers) in pairwise(counts):
            if receivers > max(0, next_receivers):
                yield ClusterSplit(RolePool(senders, prefill, prefill.chunk), RolePool(receivers, decode, decode.chunk))

    return [splits for sizes in product(prefills, decodes) if (splits := list(family(*sizes)))]


def colocated(sizes: list[WorkerProfile], devices: int) -> list[list[ClusterSplit]]:
    return [
        [ClusterSplit(None, RolePool(devices // size.devices, size, size.chunk // fewer))]
        for size, fewer in product(sizes, CHUNKS)
        if size.devices <= devices and (fewer == 1 or size.chunk // fewer >= LEAST_CHUNK)
    ]


def _rung(rate: float) -> int:
    return round(math.log(rate, RUNG))
