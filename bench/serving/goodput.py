"""The highest goodput of pdserve's layouts, llama-server and vLLM, on chat-like traffic and on a scaled trace.

The limits follow from llama-server alone: 5 times its mean time to the first token and twice its mean time per token,
when it gets the workload's requests one at a time. Rates are rungs of a ladder around the rate which it has
then. Each server climbs up or down until its median goodput falls, and its best rung has had all the rounds.
"""

import statistics
import sys
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from bench.harness.figures import Figure, conclude, spread
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from pdserve import __version__
from pdserve.loadgen import plot, results, sweep
from pdserve.loadgen.datasets import Dataset
from pdserve.loadgen.results import BenchReport, BenchRun, Slo
from pdserve.loadgen.workload import BenchRequest, paced
from pdserve.models.loading.hub import locate_model

CHAT = Dataset("random-ids", num_prompts=40, random_input_len=256, random_output_len=64, random_range_ratio=0.25)
TRACE_REQUESTS, TRACE_SCALE = 46, 1 / 32  # the conversation trace's first five bursts
TIMES_FIRST_TOKEN, TIMES_PER_TOKEN = 5, 2
STEP, RUNGS = 1.5, range(-2, 13)
HEAD_START = 3  # rungs, for all but llama-server, since a low rung takes minutes
OUTCLASSED = 4  # a peer that another leads by so many times gets no further round
TARGET = 2

Ladder = dict[int, list[BenchRun]]  # by rung


def unloaded(llamas: list[BenchmarkedServer], items: list[BenchRequest]) -> tuple[Slo, float]:
    """The limits and the rate, each from the settings that are best at it."""
    runs = []
    for server in llamas:
        with server.turn():
            runs.append(server.load(paced(items, float("inf")), most=1).summarize(Slo()))
    first, each = (min(run[f"mean_{name}_ms"] for run in runs) for name in ("ttft", "tpot"))
    limits = Slo(round(TIMES_FIRST_TOKEN * first), round(TIMES_PER_TOKEN * each, 1))
    return limits, max(run["request_throughput"] for run in runs)


def goodput(runs: list[BenchRun]) -> float:
    return statistics.median(run.summary["goodput"] for run in runs)


def best_rung(tried: Ladder) -> int:
    """The lowest of equals, so that a server which meets nothing climbs down."""
    return max(sorted(tried), key=lambda rung: goodput(tried[rung]))


def highest(tried: Ladder) -> float:
    return max(map(goodput, tried.values()), default=0)


def next_rung(tried: Ladder, rate: float, rounds: int) -> int | None:
    """A neighbour of the best, unless it offers less than the best has already met. Then the best again."""
    best = best_rung(tried)
    nearby = (rung for rung in (best + 1, best - 1) if rung in RUNGS and rung not in tried)
    again = best if len(tried[best]) < rounds else None
    return next((rung for rung in nearby if rate * STEP**rung > highest(tried)), again)


def race(name: str, dataset: Dataset, servers: list[BenchmarkedServer], rounds: int, folder: Path) -> Figure:
    items = dataset.items()
    limits, rate = unloaded([server for server in servers if server.spec.engine == "llama.cpp"], items)
    print(f"{name}: {limits}, around {rate:.2f} requests a second", file=sys.stderr)
    tried: dict[BenchmarkedServer, Ladder] = {server: defaultdict(list) for server in servers}

    def run(server: BenchmarkedServer, rung: int) -> None:
        with server.turn():
            tried[server][rung].append(done := server.load(paced(items, rate * STEP**rung)))
        done.summary = figures = done.summarize(limits)
        shown = (
            f"{key} {figures[key]:.3g}" for key in ("goodput", "slo_attainment", "median_ttft_ms", "median_tpot_ms")
        )
        print(f"{name}: {server} at {done.request_rate:.2f}:", ", ".join(shown), file=sys.stderr)

    def upcoming(server: BenchmarkedServer) -> int | None:
        if not tried[server]:
            return 0 if server.spec.engine == "llama.cpp" else HEAD_START
        peers = [each for each in servers if each.spec.engine != "pdserve"]
        behind = server in peers and OUTCLASSED * highest(tried[server]) < max(highest(tried[each]) for each in peers)
        return next_rung(tried[server], rate, 1 if behind else rounds)

    while turns := [(server, rung) for server in servers if (rung := upcoming(server)) is not None]:
        for turn in turns:
            run(*turn)

    print(f"\n| {name}, within {limits.ttft_ms} and {limits.tpot_ms} ms | Goodput | At a rate of | 90% meet them at |")
    print("|---|---|---|---|")
    best, reports = defaultdict[str, float](float), []
    for server, own in tried.items():
        runs, firsts = own[best_rung(own)], [own[rung][0] for rung in sorted(own)]
        if best_rung(own) == RUNGS[-1]:
            print(f"{name}: {server} was still gaining at the top of the ladder", file=sys.stderr)
        goodputs = [each.summary["goodput"] for each in runs]
        passed = max((each.request_rate or 0 for each in firsts if sweep.passes(each)), default=0)
        print(
            f"| {server} | {spread(goodputs)} | {runs[0].request_rate:.2f} | {f'{passed:.2f}' if passed else 'none'} |"
        )
        best[server.spec.engine] = max(best[server.spec.engine], highest(own))
        made = {"created": datetime.now(UTC).isoformat(timespec="seconds"), "pdserve": __version__}
        settings = vars(dataset) | {"server": server.spec.command}
        reports.append(BenchReport(label=str(server), settings=settings, limits=limits, runs=firsts, **made))  # type: ignore[arg-type]
        results.save(reports[-1], folder / f"{name}-{len(reports)}.json")
    plot.draw(reports, folder / f"{name}.png")
    ours, peer = best.pop("pdserve"), max(best.values())
    return Figure(f"Goodput / the best peer's, {name}", ours / peer if peer else float("inf") * ours, TARGET)


def main() -> None:
    parser = contenders.parser(__doc__)
    parser.add_argument("--trace", help="conversation_trace.jsonl of the Mooncake project. Without it, only chat runs.")
    parser.add_argument("--only", choices=("chat", "trace"))
    parser.add_argument("--output-dir", type=Path, default=Path("build/goodput"), help="for the runs and their plots")
    arguments = parser.parse_args()
    model = locate_model(arguments.model)
    datasets = {"chat": CHAT}
    if arguments.trace:
        datasets["trace"] = Dataset("mooncake", arguments.trace, TRACE_REQUESTS, length_scale=TRACE_SCALE)
    field = [contenders.pdserve(model, "serve"), contenders.pdserve(model, "up")]
    field += contenders.peers(arguments, model)
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    with contenders.started(field) as servers:
        chosen = (item for item in datasets.items() if arguments.only in (None, item[0]))
        conclude([race(*item, servers, arguments.rounds, arguments.output_dir) for item in chosen])


if __name__ == "__main__":
    main()
