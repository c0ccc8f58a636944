"""Answers `pdserve plan`: chooses the search that its flags ask for, and prints, draws and saves the result."""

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
from pdserve.planner.speculation import SpeculationModel
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.system.terminal import print_table, printable
from router.settings import AutoBalanceSettings

log = logging.getLogger(__name__)

MIN_REQUESTS = 10
PLOTTED_LOADS = (0.25, 0.5, 0.75, 1, 1.25)  # as fractions of the winner's rate
PROGRESS_SECONDS = 10.0  # between two lines of the log
SHOWN_SWITCHES = 20


@dataclass
class PlanResult:
    """What a search found."""

    chosen: SplitResult | None  # None if nothing meets the limits
    shown: list[SplitResult]  # the best disaggregated split and the best colocated one, or the split that was given
    splits: list[SplitResult]  # of one family, each at its highest rate
    colocated: SplitResult | None = None  # at its highest rate


class CapacityPlanner:
    """One `pdserve plan`: it simulates a given split, makes the most of some devices, or sizes a cluster for a rate."""

    def __init__(
        self,
        profile: HardwareProfile,
        dataset: Dataset,
        options: PlanOptions,
        policy: str,
        auto_balance: AutoBalanceSettings | None,
    ) -> None:
        self._profile = profile
        self._options = options
        self._auto_balance = auto_balance
        self._prefill_sizes = self._sizes("prefill", options.prefill_size)
        self._decode_sizes = self._sizes("decode", options.decode_size)
        requests = self._requests(dataset)
        limits = Slo(options.slo_ttft_ms, options.slo_tpot_ms)
        traffic = SimulatedTraffic(requests)
        self._setup = SimulationSetup(traffic, limits, self._link(), profile.context, policy, self._speculation())
        trace_rate = rate_of(requests) if dataset.dataset_name == "mooncake" else None
        self._rate = options.request_rate or trace_rate
        self._search = SplitSearch(self._setup, self._make_cluster)
        self._num_runs = 0
        self._logged_at = time.monotonic()
        self._last_cluster: SimulatedCluster | None = None

    def run(self) -> None:
        """Raises StartupError if nothing meets the limits."""
        options = self._options
        started_at = time.monotonic()
        report.show_heading(self._profile)
        if options.decode:
            plan = self._plan_given_split()
        elif options.devices:
            plan = self._plan_for_devices(options.devices)
        else:
            plan = self._plan_for_rate()

        if plan.chosen is not None and self._setup.speculation is not None:
            report.show_drafts(self._setup.speculation, plan.chosen.split.decode.size, self._setup.traffic.items)
        for result in plan.shown:
            if result.split.prefill is not None:
                print(report.bandwidth(result, self._setup.link))
        for caveat in dict.fromkeys(caveat for result in plan.shown for caveat in report.caveats(result)):
            log.warning("%s", caveat)
        if plan.chosen is None:
            raise StartupError("there is no plan. Loosen the limits, or profile larger workers.")
        if options.helm_values is not None:
            setup = self._setup
            text = helm.values(self._profile, plan.chosen.split, setup.link, setup.policy, self._auto_balance)
            results.write(text.encode(), Path(options.helm_values))
        if options.plot is not None:
            from pdserve.planner.plot import draw

            loads = [self._load_curve(result.split, plan.chosen.rate) for result in plan.shown]
            draw(self._profile, plan.splits, plan.colocated, loads, Path(options.plot))
        log.info("%d simulated runs took %.1f s", self._num_runs, time.monotonic() - started_at)

    def _plan_given_split(self) -> PlanResult:
        """--prefill and --decode: how that split fares at the rate, or else its highest rate."""
        options = self._options
        prefill = min(self._prefill_sizes, key=lambda size: size.devices)
        decode = min(self._decode_sizes, key=lambda size: size.devices)
        if self._auto_balance is not None and prefill is not decode:
            raise StartupError("with --auto-balance, the workers of both roles must be of one size")
        prefill_pool = RolePool(options.prefill, prefill, prefill.chunk) if options.prefill else None
        split = ClusterSplit(prefill_pool, RolePool(options.decode or 1, decode, decode.chunk))
        if self._rate is None:
            result = self._search.highest_rate(split)
            report.show(self._profile, [result], "Highest rate /s")
        else:
            result = self._result_at(split, self._rate)
            report.show(self._profile, [result], "Rate /s")
            if isinstance(self._last_cluster, AutoBalancedCluster):
                _show_switches(self._last_cluster)
        return PlanResult(result if result.rate else None, [result], [])

    def _plan_for_devices(self, devices: int) -> PlanResult:
        """--devices: the split of them that takes the highest rate."""
        families = self._disaggregated_families(devices)
        colocated_families = search.colocated(self._decode_sizes, devices)
        if not (families or colocated_families):
            smallest = self._profile.format_devices(min(size.devices for size in self._decode_sizes))
            raise StartupError(f"--devices {devices} is too few: the smallest worker takes {smallest}")
        disaggregated = self._search.best_split(families)
        colocated = self._search.best_split(colocated_families)
        splits = []
        if disaggregated is not None:
            family = next(family for family in families if disaggregated.split in family)
            splits = self._search.scan_family(disaggregated, family)
            disaggregated = max([disaggregated, *splits], key=lambda result: result.rate)

        shown = [result for result in (disaggregated, colocated) if result is not None]
        report.show(self._profile, [*splits, colocated] if colocated else splits, "Highest rate /s")
        rate = self._options.request_rate
        if rate is not None:
            report.show(self._profile, [self._result_at(result.split, rate) for result in shown], "Rate /s")
        return PlanResult(self._announce_winner(disaggregated, colocated, by_devices=False), shown, splits, colocated)

    def _plan_for_rate(self) -> PlanResult:
        """--request-rate, or a trace's own rate: the fewest devices that take it."""
        if self._rate is None:
            raise StartupError("give --devices, --request-rate, or --prefill and --decode")
        largest = max(size.devices for size in self._profile.sizes)
        disaggregated = self._search.fewest_devices(self._disaggregated_families, self._rate, largest)
        colocated = self._search.fewest_devices(partial(search.colocated, self._decode_sizes), self._rate, largest)
        shown = [result for result in (disaggregated, colocated) if result is not None]
        if shown:
            report.show(self._profile, shown, "Rate /s")
        return PlanResult(self._announce_winner(disaggregated, colocated, by_devices=True), shown, [])

    def _announce_winner(
        self, disaggregated: SplitResult | None, colocated: SplitResult | None, *, by_devices: bool
    ) -> SplitResult | None:
        chosen, verdict = report.winner(self._profile, disaggregated, colocated, by_devices=by_devices)
        print(verdict + (f" Run {report.describe(self._profile, chosen.split)}." if chosen else ""))
        return chosen

    def _result_at(self, split: ClusterSplit, rate: float) -> SplitResult:
        return SplitResult(split, rate, self._search.simulate_at(split, rate))

    def _disaggregated_families(self, devices: int) -> list[search.Family]:
        return search.disaggregated(self._prefill_sizes, self._decode_sizes, devices)

    def _make_cluster(self, split: ClusterSplit) -> SimulatedCluster:
        """A fresh cluster for one run. A long search logs its progress from here."""
        if time.monotonic() - self._logged_at > PROGRESS_SECONDS:
            self._logged_at = time.monotonic()
            log.info("after %d runs, trying %s", self._num_runs, report.describe(self._profile, split))
        self._num_runs += 1
        if self._auto_balance is None:
            self._last_cluster = SimulatedCluster(self._setup, split)
        else:
            self._last_cluster = AutoBalancedCluster(self._setup, split, self._auto_balance)
        return self._last_cluster

    def _load_curve(self, split: ClusterSplit, rate: float) -> BenchReport:
        """Runs of a split around a rate, in the form that `pdserve bench` saves and draws."""
        outcomes = [self._search.simulate_at(split, rate * fraction) for fraction in PLOTTED_LOADS]
        return BenchReport(
            label=report.describe(self._profile, split),
            created=self._profile.created,
            pdserve=__version__,
            settings={},
            limits=self._setup.limits,
            runs=[outcome.run for outcome in outcomes if outcome.run],
        )

    def _requests(self, dataset: Dataset) -> list[BenchRequest]:
        """The workload, if it is large enough and enough of it fits the context."""
        if dataset.dataset_name in TEXT_DATASETS:
            tokenizer = load_tokenizer(self._options.tokenizer or self._profile.model)
            requests = dataset.items(lambda text: tokenizer.encode(text, add_special_tokens=False).ids)
        else:
            requests = dataset.items()
        if len(requests) < MIN_REQUESTS:
            raise StartupError(f"a plan needs {MIN_REQUESTS} requests at least, and this workload has {len(requests)}")
        context = self._profile.context
        num_too_long = sum(request.input_tokens + request.output_tokens > context for request in requests)
        if num_too_long > len(requests) * (1 - sweep.MIN_ATTAINMENT):
            raise StartupError(
                f"{num_too_long:,} of the {len(requests):,} requests exceed the context of {context:,} tokens"
            )
        return requests

    def _sizes(self, role: str, devices: int | None) -> list[WorkerProfile]:
        """The sizes to try for a role's workers: the one that its flag names, or all."""
        if sizes := [size for size in self._profile.sizes if devices in (None, size.devices)]:
            return sizes
        known = ", ".join(str(size.devices) for size in self._profile.sizes)
        raise StartupError(f"--{role}-size {devices} is not in the profile, which has {known}")

    def _speculation(self) -> SpeculationModel | None:
        """What drafts gain. That depends on the text, so no profile knows it."""
        settings = self._profile.speculation
        acceptance = self._options.draft_acceptance
        if acceptance is None:
            if settings is not None:
                log.warning("without --draft-acceptance, the plan counts on no gain from speculative decoding")
            return None
        if settings is None:
            raise StartupError("--draft-acceptance needs a profile that was made with a --speculative-algorithm")
        return SpeculationModel(acceptance, settings)

    def _link(self) -> LinkProfile:
        """The link to plan with. By default it is the slowest, since that is the one which works between machines."""
        backend = self._options.transfer_backend
        links = [link for link in self._profile.links if backend in (None, link.backend) or self._profile.estimate]
        if not links:
            known = printable(", ".join(link.backend for link in self._profile.links))
            raise StartupError(f"--transfer-backend {backend} is not in the profile, which has {known}")
        slowest = min(links, key=lambda link: link.bytes_per_second)
        gbps = self._options.link_gbps
        bytes_per_second = gbps * 1e9 / 8 if gbps else slowest.bytes_per_second
        return LinkProfile(backend or slowest.backend, bytes_per_second, slowest.round_trip)


def _show_switches(cluster: AutoBalancedCluster) -> None:
    print(f"Workers were switched {len(cluster.switches)} times.")
    rows = ([f"{at:,.0f}", f"{count} to {role}", why] for at, role, count, why in cluster.switches[:SHOWN_SWITCHES])
    print_table("Second|Workers|Why", rows)
