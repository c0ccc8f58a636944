"""What `pdserve plan` predicts against what a cluster on this machine does, and how long a switch of roles takes.

The profile is taken anew in each round, since a shared machine changes its speed, and sees none of these workloads.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.figures import Figure, conclude, spread
from bench.harness.serving import SMOL, direct
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from pdserve.loadgen.datasets import Dataset
from pdserve.loadgen.results import Slo
from pdserve.loadgen.workload import BenchRequest, RandomTokens, paced
from pdserve.models.loading.hub import locate_model
from pdserve.planner.cluster import ClusterSplit, RolePool, SimulatedCluster, SimulationSetup
from pdserve.planner.costs import AttentionSpan
from pdserve.planner.profile import HardwareProfile, load
from pdserve.planner.report import TIE
from pdserve.planner.traffic import SimulatedTraffic
from pdserve.system import machine
from pdserve.system.terminal import format_number

TOLERANCE, SWITCH_SECONDS, SWITCHES = 15, 1, 10
COMPARED = {"goodput": "Goodput", "median_ttft_ms": "First token, ms", "median_tpot_ms": "Per token, ms"}
POOL = ("--max-total-tokens=65536", "--commit-pool")  # the planner does not model the first use of a page


class PredictedWorkload(NamedTuple):
    """The rate and limits are in units of the first profile, so that they mean the same on any machine."""

    dataset: Dataset
    load: float  # the share of the time for which a prefill worker would compute, with no cache
    first_token: float  # times its prefill of the longest prompt
    per_token: float  # times a decode worker's step of one sequence


def _random(count: int, prompt: int, answer: int) -> Dataset:
    return Dataset(
        "random-ids", num_prompts=count, random_input_len=prompt, random_output_len=answer, random_range_ratio=0.6
    )


SHARED = Dataset(
    "generated-shared-prefix",
    gsp_num_groups=3,
    gsp_prompts_per_group=10,
    gsp_system_prompt_len=700,
    gsp_question_len=90,
    gsp_output_len=40,
)
WORKLOADS = {
    "Long prompts": PredictedWorkload(_random(20, 900, 100), 0.5, 6, 1.7),
    "Long answers": PredictedWorkload(_random(36, 150, 160), 0.15, 8, 3),
    "Shared prefixes": PredictedWorkload(SHARED, 0.8, 0.4, 4),
}


def profiled(model: Path, half: int) -> HardwareProfile:
    with tempfile.NamedTemporaryFile() as file:
        words = [
            "plan",
            "profile",
            "--model",
            model,
            "--sizes",
            half,
            2 * half,
            "--output-file",
            file.name,
            *POOL,
        ]
        subprocess.run([sys.executable, "-m", "pdserve", *map(str, words)], check=True, stdout=sys.stderr)
        return load(Path(file.name))


def scaled(workload: PredictedWorkload, profile: HardwareProfile) -> tuple[list[BenchRequest], Slo]:
    size, items = profile.sizes[0], workload.dataset.items()
    reach = AttentionSpan(size.layout.components, size.layout.tp_size)
    lengths = [item.input_tokens for item in items]
    prefills = [sum(map(size.costs.seconds, reach.prefill(length, size.chunk))) for length in lengths]
    step = size.costs.seconds(reach.decoding([statistics.mean(lengths)]))
    limits = Slo(round(1000 * workload.first_token * max(prefills)), round(1000 * workload.per_token * step, 1))
    return paced(items, workload.load / statistics.mean(prefills)), limits


def predicted(profile: HardwareProfile, items: list[BenchRequest], limits: Slo, *, apart: bool) -> dict[str, float]:
    half, whole = (RolePool(1, size, size.chunk) for size in profile.sizes)
    setting = SimulationSetup(SimulatedTraffic(items), limits, profile.links[0], profile.context)
    run = SimulatedCluster(setting, ClusterSplit(half, half) if apart else ClusterSplit(None, whole)).run(items).run
    assert run is not None
    return run.summary


def predictions(model: Path, rounds: int) -> Iterator[Figure]:
    layouts = {
        "disaggregated": contenders.pdserve(model, "up", *POOL),
        "colocated": contenders.pdserve(model, "serve", *POOL),
    }
    found: dict[tuple[str, str, str], list[tuple[float, float]]] = defaultdict(list)
    loads: dict[str, tuple[list[BenchRequest], Slo]] = {}
    with contenders.started(list(layouts.values())) as servers:
        for _ in range(rounds):
            profile = profiled(model, machine.default_threads() // 2)
            for name, workload in WORKLOADS.items():
                items, limits = loads.setdefault(name, scaled(workload, profile))
                for layout, server in zip(layouts, servers, strict=True):
                    with server.turn():
                        server.load([BenchRequest((RandomTokens(0, 16),), 2)])  # its workers pair again after the pause
                        real = server.load(items).summarize(limits)
                    planned = predicted(profile, items, limits, apart=layout == "disaggregated")
                    for figure in COMPARED:
                        found[name, layout, figure].append((planned[figure], real[figure]))
                    print(name, layout, *(f"{planned[f]:.3g}/{real[f]:.3g}" for f in COMPARED), file=sys.stderr)
    print("\n| Predicted / measured | Layout |", " | ".join(COMPARED.values()), "|\n|---|---|" + "---|" * len(COMPARED))
    for name, (items, limits) in loads.items():
        goodputs, errors = {}, []
        for layout in layouts:
            pairs = [list(map(statistics.median, zip(*found[name, layout, f], strict=True))) for f in COMPARED]
            goodputs[layout] = pairs[0]
            errors += [100 * abs(planned / max(real, 1e-9) - 1) for planned, real in pairs]
            print(f"| {name} | {layout} |", " | ".join(" / ".join(map(format_number, pair)) for pair in pairs), "|")
        winners = [_winner({layout: pair[side] for layout, pair in goodputs.items()}) for side in (0, 1)]
        detail = f"{(len(items) - 1) / items[-1].due:.2f} a second, within {limits.ttft_ms} and {limits.tpot_ms} ms"
        yield Figure(f"{name}: the largest error, %", max(errors), None, TOLERANCE, detail)
        yield Figure(f"{name}: the right winner", winners[0] == winners[1], 1, None, " and ".join(winners))


def _winner(goodputs: dict[str, float]) -> str:
    """As the planner has it: a tie goes to colocated serving."""
    return "disaggregated" if goodputs["disaggregated"] > TIE * goodputs["colocated"] else "colocated"


def switches(server: BenchmarkedServer) -> Figure:
    """From the order until the balancer has followed and a new request has had a token, while others run."""

    def status() -> list[dict[str, Any]]:
        with direct.open(f"{server.url}/status") as response:
            return list(json.load(response)["workers"])

    def keep_busy() -> int:
        """It raises if an answer fails or is short."""
        count = 0
        while len(times) < SWITCHES:
            count += len(server.load([BenchRequest((RandomTokens(key, 32),), 64) for key in range(4)]).requests)
        return count

    times: list[float] = []
    with server.turn(), ThreadPoolExecutor(1) as threads:
        url, busy = status()[-1]["url"], threads.submit(keep_busy)
        while len(times) < SWITCHES and not busy.done():
            time.sleep(1.3)
            role, began = ("prefill", "decode")[len(times) % 2], time.perf_counter()
            direct.open(f"{url}/role", json.dumps({"role": role}).encode()).close()
            while not any((each["url"], each["role"], each["status"]) == (url, role, "ok") for each in status()):
                time.sleep(0.01)
            server.load([BenchRequest((RandomTokens(0, 8),), 1)])
            times.append(time.perf_counter() - began)
        answered = busy.result()
        moves = server.metric("lb_moves_total")
    detail = f"{spread(times)} over {SWITCHES}; all {answered} requests were answered whole, with {moves:.0f} moves"
    return Figure("Seconds of the longest switch", max(times), None, SWITCH_SECONDS, detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("predictions", "switches"))
    arguments = parser.parse_args()
    logging.getLogger("router").setLevel(logging.ERROR)
    model, figures = locate_model(arguments.model), list[Figure]()
    if arguments.only != "switches":
        figures += predictions(model, arguments.rounds)
    if arguments.only != "predictions":
        with contenders.started([contenders.pdserve(model, "up", "--decode=2", *POOL)]) as (server,):
            figures.append(switches(server))
    conclude(figures)


if __name__ == "__main__":
    main()
