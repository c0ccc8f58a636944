"""Finds the split that takes the highest rate, or the fewest devices that take a given one."""

import math
import statistics
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

from pdserve.loadgen import sweep
from pdserve.loadgen.workload import paced
from pdserve.planner.cluster import Cluster, Outcome, Setting, Side, Split
from pdserve.planner.costs import Reach
from pdserve.planner.profile import Size

RUNG = 1.03  # between two rates that are tried
STRIDE = 4  # rungs, at first
MOST_DEVICES = 4096
CHUNKS = (1, 4, 16)  # a colocated worker is tried with its chunk divided by these, since prompts stall its answers
LEAST_CHUNK = 32
DRAWN = 7  # splits


class Finding(NamedTuple):
    split: Split
    rate: float  # 0 if it never meets the limits
    outcome: Outcome
    unbounded: bool = False  # it meets them even if all the requests come at once


class Search:
    def __init__(self, setting: Setting, simulate: Callable[[Split], Cluster]) -> None:
        self._setting, self._simulate = setting, simulate
        self._outcomes: dict[tuple[object, ...], Outcome] = {}

    def at(self, split: Split, rate: float, *, give_up: bool = False) -> Outcome:
        key = rate, *((role, side.workers, side.size.devices, side.chunk) for role, side in split.sides.items())
        if key not in self._outcomes or not (give_up or self._outcomes[key].run):
            self._outcomes[key] = self._simulate(split).run(
                paced(self._setting.traffic.items, rate), sweep.ENOUGH * give_up
            )
        return self._outcomes[key]

    def highest(self, split: Split, start: float = 0) -> Finding:
        """Strides up or down from `start`, ever faster, and then bisects."""
        alone = self._alone(split.decode.size)
        lowest, highest = (
            _rung(count / alone) for count in (sweep.IDLE, len(self._setting.traffic.items) / sweep.BURST)
        )
        rung = min(max(lowest, _rung(start or 4 * split.decode.workers / alone)), highest)
        passed, failed, stride = lowest - 1, highest + 1, STRIDE
        while failed - passed > 1:
            if self.at(split, RUNG**rung, give_up=True).passes:
                passed, rung = rung, min(rung + stride, highest if failed > highest else (rung + failed) // 2)
            else:
                failed, rung = rung, max(rung - stride, lowest if passed < lowest else (passed + rung) // 2)
            stride *= 2
        outcome = self.at(split, RUNG ** max(lowest, passed))
        return Finding(split, RUNG**passed * (passed >= lowest), outcome, passed == highest)

    def best(self, families: list[list[Split]]) -> Finding | None:
        """Any other split is first tried a rung above the best so far, and most fail early in that run."""
        if not families:
            return None
        best = self.highest(families[0][len(families[0]) // 2])
        for splits in families:
            while not best.unbounded:
                rate = RUNG ** (
                    _rung(best.rate) + 1 if best.rate else _rung(sweep.IDLE / self._alone(splits[0].decode.size))
                )
                if (better := self._passing(splits, rate)) is None or (
                    found := self.highest(better, rate)
                ).rate <= best.rate:
                    break
                best = found
        return best

    def around(self, best: Finding, splits: list[Split]) -> list[Finding]:
        """Some of its family, from end to end. Among them are the neighbours of the best of them."""
        found = {(centre := splits.index(best.split)): best}

        def visit(places: set[int]) -> None:
            for place in sorted(places & {*range(len(splits))} - found.keys(), key=lambda place: abs(place - centre)):
                found[place] = self.highest(splits[place], found[min(found, key=lambda at: abs(at - place))].rate)

        visit({round(at * (len(splits) - 1) / (DRAWN - 1)) for at in range(DRAWN)})
        while {centre - 1, centre + 1} & {*range(len(splits))} - found.keys() or max(
            f.rate for f in found.values()
        ) > best.rate:
            centre = max(found, key=lambda place: found[place].rate)
            best = found[centre]
            visit({centre - 1, centre + 1})
        return [found[place] for place in sorted(found)]

    def fewest(self, families: Callable[[int], list[list[Split]]], rate: float, largest: int) -> Finding | None:
        """Doubles the devices until a split passes, and then bisects. `largest` is the most that one worker has."""
        hopes: dict[tuple[object, ...], bool] = {}

        def hopeful(splits: list[Split]) -> bool:
            """Whether these sizes meet the limits when each request has the workers to itself."""
            if (key := tuple((side.size.devices, side.chunk) for side in splits[0].sides.values())) not in hopes:
                apart = 100 * self._alone(splits[0].decode.size)
                items = [item._replace(due=at * apart) for at, item in enumerate(self._setting.traffic.items)]
                hopes[key] = self._simulate(splits[0]).run(items, sweep.ENOUGH).passes
            return hopes[key]

        def passing(devices: int) -> Split | None:
            tried = (splits for splits in families(devices) if devices <= 2 * largest or hopeful(splits))
            return next(filter(None, (self._passing(splits, rate) for splits in tried)), None)

        low, high = 0, 1
        while (split := passing(high)) is None:
            if high >= MOST_DEVICES or (high >= 2 * largest and not any(map(hopeful, families(2 * largest)))):
                return None
            low, high = high, 2 * high
        while split.devices - low > 1:
            middle = (low + split.devices) // 2
            if (smaller := passing(middle)) is None:
                low = middle
            else:
                split = smaller
        return Finding(split, rate, self.at(split, rate))

    def _passing(self, splits: list[Split], rate: float) -> Split | None:
        """A run that fails says which role was short, so the family is bisected."""
        low, high = 0, len(splits)
        while low < high:
            middle = (low + high) // 2
            if (outcome := self.at(splits[middle], rate, give_up=True)).passes:
                return splits[middle]
            low, high = (middle + 1, high) if outcome.short == "prefill" else (low, middle)
        return None

    def _alone(self, size: Size) -> float:
        """The seconds that the mean request takes on an idle worker."""
        items, reach = self._setting.traffic.items, Reach(size.layout.components)
        prompt = round(statistics.fmean(item.input_tokens for item in items))
        steps = statistics.fmean(item.output_tokens for item in items) * size.costs.seconds(reach.decoding([prompt]))
        return steps + sum(map(size.costs.seconds, reach.prefill(prompt, size.chunk)))


def disaggregated(prefills: list[Size], decodes: list[Size], devices: int) -> list[list[Split]]:
    """A family for each two sizes, in which the prefill workers get more. No split has room for a further worker."""

    def family(prefill: Size, decode: Size) -> Iterator[Split]:
        counts = [(count, (devices - count * prefill.devices) // decode.devices) for count in range(1, devices + 1)]
        for (senders, receivers), (_, next_receivers) in pairwise(counts):
            if receivers > max(0, next_receivers):
                yield Split(Side(senders, prefill, prefill.chunk), Side(receivers, decode, decode.chunk))

    return [splits for sizes in product(prefills, decodes) if (splits := list(family(*sizes)))]


def colocated(sizes: list[Size], devices: int) -> list[list[Split]]:
    return [
        [Split(None, Side(devices // size.devices, size, size.chunk // fewer))]
        for size, fewer in product(sizes, CHUNKS)
        if size.devices <= devices and (fewer == 1 or size.chunk // fewer >= LEAST_CHUNK)
    ]


def _rung(rate: float) -> int:
    return round(math.log(rate, RUNG))
