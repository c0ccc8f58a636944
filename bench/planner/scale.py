"""The planner at scale: an hour of a trace, routing among 1,000 workers, and --auto-balance on swinging traffic.

The workers are estimates of an H100 with a model the size of Llama 3.1 8B.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import transformers

from bench.harness.figures import Figure, conclude
from pdserve.loadgen.datasets import Dataset
from pdserve.loadgen.results import Slo
from pdserve.loadgen.workload import BenchRequest, RandomTokens, paced
from pdserve.planner.balancing import AutoBalancedCluster
from pdserve.planner.cluster import ClusterSplit, RolePool, SimulatedCluster, SimulationSetup
from pdserve.planner.estimate import GpuEstimator
from pdserve.planner.gpus import GPUS
from pdserve.planner.profile import HardwareProfile
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.system import devices
from router.policy.placement import Placement, RoutingInput
from router.settings import AutoBalanceSettings

LLAMA = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256, "max_position_embeddings": 131072}
WORKERS = 16
MANY = 1000  # workers, for the time that routing takes
MANY_SECONDS = 90
LIMITS = Slo(5000, 10)
PHASE_SECONDS = 240
PHASES = 4
SWINGS = ((48000, 60, 3), (1000, 6000, 3))
"""The longest prompt and answer, of which the shortest are half, and requests a second."""


def h100() -> HardwareProfile:
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model("llama", **LLAMA).save_pretrained(folder)
        config = devices.config_for_device("decode", "cuda", {"model": folder})
        return GpuEstimator(config, Path(folder), GPUS["h100"]).profile("an H100", [1])


def split(profile: HardwareProfile, prefill: int, workers: int) -> ClusterSplit:
    (size,) = profile.sizes
    return ClusterSplit(RolePool(prefill, size, size.chunk), RolePool(workers - prefill, size, size.chunk))


def setup(profile: HardwareProfile, items: list[BenchRequest]) -> SimulationSetup:
    return SimulationSetup(SimulatedTraffic(items), LIMITS, profile.links[0], profile.context)


def hour(profile: HardwareProfile, trace: Dataset) -> Figure:
    began = time.perf_counter()
    items = trace.items()
    SimulatedCluster(setup(profile, items), split(profile, WORKERS // 2, WORKERS)).run(items)
    return Figure(
        f"Seconds for the trace on {WORKERS} workers", time.perf_counter() - began, None, 60, f"{len(items):,} requests"
    )


def routing(profile: HardwareProfile, trace: Dataset) -> Figure:
    """Stretches of the trace run side by side, so that each worker has the load that one of 16 would."""
    whole, items, times = trace.items(), list[BenchRequest](), list[float]()
    for copy in range(copies := round(MANY / WORKERS)):
        start = (whole[-1].due - MANY_SECONDS) * copy / copies
        for item in (item for item in whole if 0 <= item.due - start < MANY_SECONDS):
            parts = tuple(
                RandomTokens(part.key * copies + copy, part.length)
                for part in item.parts
                if isinstance(part, RandomTokens)
            )
            items.append(BenchRequest(parts, item.output_tokens, item.due - start))
    items.sort(key=lambda item: item.due)
    cluster = SimulatedCluster(setup(profile, items), split(profile, MANY // 2, MANY))
    place = cluster.placer.place

    def timed(request: RoutingInput) -> Placement | None:
        began = time.perf_counter()
        placement = place(request)
        times.append(1e6 * (time.perf_counter() - began))
        return placement

    cluster.placer.place = timed  # type: ignore[method-assign]
    cluster.run(items)
    later = times[len(times) // 2 :]  # once the index is full
    slow = statistics.quantiles(later, n=100)
    detail = f"the mean of {len(later):,}; median {slow[49]:.0f}, 90% {slow[89]:.0f}, 99% {slow[98]:.0f}"
    return Figure(f"µs to choose both workers among {MANY:,}", statistics.fmean(later), None, 200, detail)


def swinging() -> Iterator[BenchRequest]:
    for phase in range(PHASES):
        prompt, answer, rate = SWINGS[phase % len(SWINGS)]
        lengths = {"random_input_len": prompt, "random_output_len": answer, "random_range_ratio": 0.5}
        items = Dataset("random-ids", num_prompts=rate * PHASE_SECONDS, seed=phase, **lengths).items()  # type: ignore[arg-type]
        for number, item in enumerate(paced(items, rate)):
            parts = (RandomTokens(number * PHASES + phase, item.input_tokens),)
            yield BenchRequest(parts, item.output_tokens, item.due + phase * PHASE_SECONDS)


def balancing(profile: HardwareProfile, workers: int) -> Figure:
    """Goodput is counted over the time in which requests arrive, so a fixed split pays nothing for ending late."""
    items = list(swinging())
    swing = setup(profile, items)
    met: dict[int, float] = {}  # the fraction that meets the limits, by the number of prefill workers
    for prefill in sorted(range(1, workers), key=lambda prefill: abs(prefill - workers / 2)):
        run = SimulatedCluster(swing, split(profile, prefill, workers)).run(items, max(met.values(), default=0)).run
        met[prefill] = run.summary["slo_attainment"] if run else 0
        print(f"{prefill} prefill workers:", f"{met[prefill]:.1%} meet the limits" if run else "worse", file=sys.stderr)
    cluster = AutoBalancedCluster(
        swing,
        split(profile, workers // 2, workers),
        AutoBalanceSettings(seconds_per_token=(LIMITS.tpot_ms or 0) / 1000),
    )
    run, best = cluster.run(items).run, max(met, key=met.__getitem__)
    assert run is not None
    print(
        *(f"{at:.0f} s: {count} to {role}: {why}" for at, role, count, why in cluster.switches),
        sep="\n",
        file=sys.stderr,
    )
    ours = run.summary["slo_attainment"]
    detail = f"{ours:.0%} against {met[best]:.0%} with {best} prefill workers of {workers}"
    detail += f"; {len(cluster.switches)} decisions"
    return Figure("Goodput with --auto-balance / the best fixed split", ours / met[best], 1.3, None, detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="conversation_trace.jsonl of the Mooncake project")
    parser.add_argument("--only", choices=("trace", "swing"))
    arguments = parser.parse_args()
    logging.getLogger("pdserve").setLevel(logging.ERROR)
    profile, figures = h100(), []
    if arguments.trace and arguments.only != "swing":
        trace = Dataset("mooncake", arguments.trace, num_prompts=1 << 24)
        figures += [hour(profile, trace), routing(profile, trace)]
    if arguments.only != "trace":
        figures.append(balancing(profile, WORKERS // 2))
    conclude(figures)


if __name__ == "__main__":
    main()
