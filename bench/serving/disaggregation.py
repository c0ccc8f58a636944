"""What two workers cost in time to the first token, and what they buy while long prompts keep arriving."""

import asyncio
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator

import uvloop

from bench.harness.figures import Figure, conclude, spread
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from pdserve.cli.up import share_cores
from pdserve.loadgen.results import BenchRun, Slo
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

PAIRS = {32: 20, 512: 7}  # in a round, by the prompt's length
SHARE, SECONDS = 0.03, 0.010  # either of which the hand-over may add
LONG, BUSY = 2048, 0.7
MOST_PROMPTS = 8  # or a server that falls behind would never finish its streams
STREAMS, CONTEXT, TOKENS = 4, 128, 640
TIMES_THE_GAP = 1.2


def first_token(server: BenchmarkedServer, length: int) -> float:
    """With a second token, so that the state must cross."""
    with server.turn():
        (sample,) = server.load([BenchRequest((RandomTokens(0, length),), 2)]).requests
    return sample.first_token or 0


def hand_over(cluster: BenchmarkedServer, alone: BenchmarkedServer, rounds: int) -> Iterator[Figure]:
    for length, pairs in PAIRS.items():
        times: dict[BenchmarkedServer, list[float]] = defaultdict(list)
        for server in ([cluster, alone, alone, cluster] * pairs * rounds)[: 2 * pairs * rounds]:
            times[server].append(first_token(server, length))
        added = [1000 * (a - b) for a, b in zip(times[cluster], times[alone], strict=True)]
        (low, middle, high), usual = statistics.quantiles(added), statistics.median(times[alone])
        detail = f"to {1000 * usual:.0f} ms; the middle half is {low:.1f} to {high:.1f}"
        yield Figure(
            f"ms that the hand-over adds at {length} tokens", middle, None, 1000 * max(SECONDS, SHARE * usual), detail
        )


async def beside_long_prompts(
    server: BenchmarkedServer, streams: list[BenchRequest], period: float
) -> tuple[BenchRun, list[BenchRun]]:
    async with asyncio.TaskGroup() as group:
        run, prompts = group.create_task(server.send(streams, seed=0)), list[asyncio.Task[BenchRun]]()
        await asyncio.wait([run], timeout=period * (1 - BUSY))
        while not run.done() and len(prompts) < MOST_PROMPTS:
            prompts.append(group.create_task(server.send([BenchRequest((RandomTokens(0, LONG),), 2)])))
            await asyncio.wait([run], timeout=period)
    return run.result(), [prompt.result() for prompt in prompts]


def gaps(servers: list[BenchmarkedServer], rounds: int) -> Figure:
    """The first is the cluster, whose prefill worker sets the pace of the long prompts for all."""
    period = statistics.median(first_token(servers[0], LONG) for _ in range(3)) / BUSY
    columns: dict[BenchmarkedServer, dict[str, list[float]]] = {server: defaultdict(list) for server in servers}
    for server, own in [*columns.items()] * rounds:
        with server.turn():
            streams = server.cached(STREAMS, CONTEXT, TOKENS)
            quiet = server.load(streams, seed=0).summarize(Slo())
            run, prompts = uvloop.run(beside_long_prompts(server, streams, period))
        busy = run.summarize(Slo())
        own["99% gap alone, ms"].append(quiet["p99_itl_ms"])
        own["With long prompts"].append(busy["p99_itl_ms"])
        own["Ratio"].append(busy["p99_itl_ms"] / quiet["p99_itl_ms"])
        own["Longest gap"].append(busy["max_itl_ms"])
        own["Mean gap / alone"].append(busy["mean_itl_ms"] / quiet["mean_itl_ms"])
        own["Their first token, s"] += [prompt.requests[0].first_token or 0 for prompt in prompts]
        print(server, dict(own), file=sys.stderr)
    heads = columns[servers[0]]
    print(f"\n| A long prompt every {period:.1f} s |", " | ".join(heads), "|\n|---|" + "---|" * len(heads))
    for server, own in columns.items():
        print(f"| {server} |", " | ".join(map(spread, own.values())), "|")
    return Figure("99% gap with long prompts / without", statistics.median(heads["Ratio"]), at_most=TIMES_THE_GAP)


def main() -> None:
    parser = contenders.parser(__doc__)
    parser.add_argument("--only", choices=("hand-over", "gaps"))
    arguments = parser.parse_args()
    model, figures = locate_model(arguments.model), list[Figure]()
    cluster, of_prefill = contenders.pdserve(model, "up"), share_cores(machine.physical_cores(), 2)[0]
    if arguments.only != "gaps":
        cpus = ",".join(map(str, set().union(*of_prefill)))
        with contenders.started([cluster, contenders.pdserve(model, "serve", cpus=cpus)]) as (two, one):
            figures += hand_over(two, one, arguments.rounds)
    if arguments.only != "hand-over":
        field = [cluster, contenders.pdserve(model, "serve"), *contenders.peers(arguments, model)]
        with contenders.started(field) as servers:
            figures.append(gaps(servers, arguments.rounds))
    conclude(figures)


if __name__ == "__main__":
    main()
