"""From a question to its answer: which splits to try, and what to say and write of them."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pdserve import __version__
from pdserve.errors import StartupError
from pdserve.loadgen import results, sweep
from pdserve.loadgen.datasets import TEXT_DATASETS, Dataset
from pdserve.loadgen.prompts import load_tokenizer
from pdserve.loadgen.results import BenchReport, Slo
from pdserve.loadgen.workload import BenchRequest, rate_of
from pdserve.planner import helm, report, search
from pdserve.planner.balancing import AutoBalancedCluster
from pdserve.planner.cluster import ClusterSplit, RolePool, SimulatedCluster, SimulationSetup
from pdserve.planner.options import PlanOptions
from pdserve.planner.profile import HardwareProfile, LinkProfile, WorkerProfile
from pdserve.planner.search import SplitResult, SplitSearch
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.system.terminal import print_table, printable
from router.autobalance.rules import AutoBalanceSettings

log = logging.getLogger(__name__)

LEAST_REQUESTS = 10
LOADS = (0.25, 0.5, 0.75, 1, 1.25)  # that are drawn, as shares of the winner's rate
LINE_SECONDS = 10.0
SHOWN_SWITCHES = 20


@dataclass
class PlanResult:
    chosen: SplitResult | None
    shown: list[SplitResult]
    splits: list[SplitResult]  # of one family, each at its highest rate
    colocated: SplitResult | None = None  # at its highest rate


class CapacityPlanner:
    def __init__(
        self,
        profile: HardwareProfile,
        dataset: Dataset,
        question: PlanOptions,
        policy: str,
        rules: AutoBalanceSettings | None,
    ) -> None:
        self._profile, self._question, self._rules = profile, question, rules
        self._prefills, self._decodes = (self._sizes(role, own) for role, own in question.sizes.items())
        limits, items = Slo(question.slo_ttft_ms, question.slo_tpot_ms), self._items(dataset)
        self._setting = SimulationSetup(SimulatedTraffic(items), limits, self._link(), profile.context, policy)
        self._own_rate = rate_of(items) if dataset.dataset_name == "mooncake" else None
        self._search, self._runs, self._said = SplitSearch(self._setting, self._simulate), 0, time.monotonic()
        self._last: SimulatedCluster | None = None

    def run(self) -> None:
        question, began = self._question, time.monotonic()
        print(printable(str(self._profile)))
        answer = (
            self._given() if question.decode else self._budget(question.devices) if question.devices else self._target()
        )
        for finding in answer.shown:
            if finding.split.prefill is not None:
                print(report.bandwidth(finding, self._setting.link))
        for doubt in dict.fromkeys(doubt for finding in answer.shown for doubt in report.caveats(finding)):
            log.warning("%s", doubt)
        if answer.chosen is None:
            raise StartupError("there is no plan. Loosen the limits, or profile larger workers.")
        if question.helm_values is not None:
            text = helm.values(
                self._profile, answer.chosen.split, self._setting.link, self._setting.policy, self._rules
            )
            results.write(text.encode(), Path(question.helm_values))
        if question.plot is not None:
            from pdserve.planner.plot import draw

            loads = [self._loads(finding.split, answer.chosen.rate) for finding in answer.shown]
            draw(self._profile, answer.splits, answer.colocated, loads, Path(question.plot))
        log.info("%d simulated runs took %.1f s", self._runs, time.monotonic() - began)

    def _given(self) -> PlanResult:
        question = self._question
        prefill, decode = (min(own, key=lambda size: size.devices) for own in (self._prefills, self._decodes))
        if self._rules is not None and prefill is not decode:
            raise StartupError("with --auto-balance, the workers of both roles must be of one size")
        senders = RolePool(question.prefill, prefill, prefill.chunk) if question.prefill else None
        split = ClusterSplit(senders, RolePool(question.decode or 1, decode, decode.chunk))
        if (rate := question.request_rate or self._own_rate) is None:
            report.show(self._profile, [found := self._search.highest_rate(split)], "Highest rate /s")
        else:
            report.show(
                self._profile, [found := SplitResult(split, rate, self._search.simulate_at(split, rate))], "Rate /s"
            )
            if isinstance(self._last, AutoBalancedCluster):
                print(f"Workers were switched {len(self._last.history)} times.")
                rows = (
                    [f"{at:,.0f}", f"{count} to {role}", why]
                    for at, role, count, why in self._last.history[:SHOWN_SWITCHES]
                )
                print_table("Second|Workers|Why", rows)
        return PlanResult(found if found.rate else None, [found], [])

    def _budget(self, devices: int) -> PlanResult:
        families, alone = self._apart(devices), search.colocated(self._decodes, devices)
        if not (families or alone):
            least = self._profile.format_devices(min(size.devices for size in self._decodes))
            raise StartupError(f"--devices {devices} is too few: the smallest worker takes {least}")
        apart, together, splits = self._search.best_split(families), self._search.best_split(alone), []
        if apart is not None:
            splits = self._search.scan_family(apart, next(own for own in families if apart.split in own))
            apart = max([apart, *splits], key=lambda finding: finding.rate)
        shown = [finding for finding in (apart, together) if finding is not None]
        report.show(self._profile, [*splits, *([together] if together else [])], "Highest rate /s")
        if (rate := self._question.request_rate) is not None:
            report.show(
                self._profile,
                [SplitResult(f.split, rate, self._search.simulate_at(f.split, rate)) for f in shown],
                "Rate /s",
            )
        return PlanResult(self._conclude(apart, together, by_devices=False), shown, splits, together)

    def _target(self) -> PlanResult:
        if (rate := self._question.request_rate or self._own_rate) is None:
            raise StartupError("give --devices, --request-rate, or --prefill and --decode")
        most = max(size.devices for size in self._profile.sizes)
        apart = self._search.fewest_devices(self._apart, rate, most)
        together = self._search.fewest_devices(partial(search.colocated, self._decodes), rate, most)
        if shown := [finding for finding in (apart, together) if finding is not None]:
            report.show(self._profile, shown, "Rate /s")
        return PlanResult(self._conclude(apart, together, by_devices=True), shown, [])

    def _conclude(
        self, apart: SplitResult | None, together: SplitResult | None, *, by_devices: bool
    ) -> SplitResult | None:
        chosen, verdict = report.winner(self._profile, apart, together, by_devices=by_devices)
        print(verdict + (f" Run {report.describe(self._profile, chosen.split)}." if chosen else ""))
        return chosen

    def _apart(self, devices: int) -> list[list[ClusterSplit]]:
        return search.disaggregated(self._prefills, self._decodes, devices)

    def _simulate(self, split: ClusterSplit) -> SimulatedCluster:
        if time.monotonic() - self._said > LINE_SECONDS:
            self._said = time.monotonic()
            log.info("after %d runs, trying %s", self._runs, report.describe(self._profile, split))
        self._runs += 1
        self._last = (
            SimulatedCluster(self._setting, split)
            if self._rules is None
            else AutoBalancedCluster(self._setting, split, self._rules)
        )
        return self._last

    def _loads(self, split: ClusterSplit, rate: float) -> BenchReport:
        runs = [run for share in LOADS if (run := self._search.simulate_at(split, rate * share).run)]
        label, limits = report.describe(self._profile, split), self._setting.limits
        return BenchReport(
            label=label, created=self._profile.created, pdserve=__version__, settings={}, limits=limits, runs=runs
        )

    def _items(self, dataset: Dataset) -> list[BenchRequest]:
        if dataset.dataset_name in TEXT_DATASETS:
            tokenizer = load_tokenizer(self._question.tokenizer or self._profile.model)
            items = dataset.items(lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
        else:
            items = dataset.items()
        if len(items) < LEAST_REQUESTS:
            raise StartupError(f"a plan needs {LEAST_REQUESTS} requests at least, and this workload has {len(items)}")
        beyond = sum(item.input_tokens + item.output_tokens > self._profile.context for item in items)
        if beyond > len(items) * (1 - sweep.MIN_ATTAINMENT):
            raise StartupError(
                f"{beyond:,} of the {len(items):,} requests exceed the context of {self._profile.context:,} tokens"
            )
        return items

    def _sizes(self, role: str, devices: int | None) -> list[WorkerProfile]:
        if sizes := [size for size in self._profile.sizes if devices in (None, size.devices)]:
            return sizes
        known = ", ".join(str(size.devices) for size in self._profile.sizes)
        raise StartupError(f"--{role}-size {devices} is not in the profile, which has {known}")

    def _link(self) -> LinkProfile:
        """By default the slowest, since that is the one which works between machines."""
        name, gbps = self._question.transfer_backend, self._question.link_gbps
        if not (
            links := [link for link in self._profile.links if name in (None, link.backend) or self._profile.estimate]
        ):
            known = printable(", ".join(link.backend for link in self._profile.links))
            raise StartupError(f"--transfer-backend {name} is not in the profile, which has {known}")
        link = min(links, key=lambda link: link.bytes_per_second)
        return LinkProfile(name or link.backend, gbps * 1e9 / 8 if gbps else link.bytes_per_second, link.round_trip)
