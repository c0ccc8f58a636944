"""What a worker spends beside its kernels, and how its time and memory grow with ten times the job or the pool."""

import argparse
import dataclasses
import operator
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.harness import roofline
from bench.harness.figures import Figure, conclude, spread
from bench.harness.serving import SMOL
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from bench.serving.memory import kilobytes
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

SAMPLED = {"temperature": 0.8, "top_p": 0.9}
OUTSIDE, LONG, SHORT = 0.05, 128, 16
POOL, TOKENS = 16384, 32
SLACK = 1.25


class Job(NamedTuple):
    prompt: int
    requests: int
    pool: int = POOL

    def __str__(self) -> str:
        return f"{self.requests} of {self.prompt:,} tokens, in a pool of {self.pool:,}"


GROWTH = {
    "prompt": (Job(512, 1), Job(5120, 1)),
    "concurrency": (Job(32, 16), Job(32, 160)),
    "pool": (Job(32, 16), Job(32, 16, 10 * POOL)),
}


def outside_kernels(model: Path, rounds: int) -> Figure:
    """The fraction of a decode step that is not spent in kernels, by the client's clock.

    The time of short answers is subtracted from that of long ones, which leaves only decode steps.
    """

    def spent(tokens: int) -> tuple[float, float, float]:
        """Seconds in all, outside the kernels, and in the HTTP process."""
        before = server.metric("kernel_seconds_total"), sum(front.cpu_times()[:2])
        seconds = server.load([item._replace(output_tokens=tokens) for item in streams], seed=0).duration
        kernels = server.metric("kernel_seconds_total") - before[0]
        return seconds, seconds - kernels, sum(front.cpu_times()[:2]) - before[1]

    shares, wholes, steps, stolen = [], [], [], []
    with contenders.started([contenders.pdserve(model, "serve")]) as (server,), server.turn():
        server.target = dataclasses.replace(server.target, extra=SAMPLED)
        streams, front = server.cached(16, 512, LONG), server.family[0]
        for _ in range(3 * rounds):
            long = spent(LONG)
            seconds, outside, http = map(operator.sub, long, spent(SHORT))
            shares.append(100 * outside / seconds)
            wholes.append(100 * long[1] / long[0])
            stolen.append(100 * http / seconds)
            steps.append(1000 * seconds / (LONG - SHORT))
    detail = f"{spread(shares)} of {spread(steps)} ms, and {spread(wholes)} of whole requests"
    detail += f"; the HTTP process takes {spread(stolen)}% of a core meanwhile"
    return Figure("% of a sampled step outside the kernels", statistics.median(shares), None, 100 * OUTSIDE, detail)


def needed(job: Job, model: roofline.RooflineModel, peaks: roofline.Peaks) -> float:
    """The seconds that a job would take at the machine's roofline."""
    decoding = (TOKENS - 1) * model.decode(peaks, job.requests, job.prompt + TOKENS / 2)
    return job.requests * model.prefill(peaks, job.prompt) + decoding


def beyond_pool(server: BenchmarkedServer, model: roofline.RooflineModel) -> float:
    """A worker's peak memory in MB, without the weights and the part of the pool that it has used."""
    used = server.metric("pool_held_tokens") + server.metric("pool_evictable_tokens")
    resident = sum(kilobytes(member, "VmHWM") for member in server.family) * 1024
    return (resident - (model.body + model.head) * roofline.WIDTH - used * model.token_bytes) / 1e6


def growth(folder: Path, rounds: int) -> Iterator[Figure]:
    """How time, relative to the roofline, and memory grow from each usual job to its large one."""
    jobs = list(dict.fromkeys(job for pair in GROWTH.values() for job in pair))
    flags = ([f"--max-total-tokens={job.pool}", "--max-running-requests=160"] for job in jobs)
    model, host = roofline.RooflineModel(folder), roofline.RooflineMachine(machine.default_threads())
    seconds, memory = defaultdict[Job, list[float]](list), dict[Job, float]()
    with contenders.started([contenders.pdserve(folder, "serve", *words) for words in flags]) as servers:
        for job, server in [*zip(jobs, servers, strict=True)] * rounds:
            with server.turn():
                items = [BenchRequest((RandomTokens(key, job.prompt),), TOKENS) for key in range(job.requests)]
                seconds[job].append(server.load(items).duration)
                memory.setdefault(job, beyond_pool(server, model))
    peaks = roofline.Peaks(*map(statistics.median, zip(*(host.peaks() for _ in range(5)), strict=True)))
    slowness = {job: statistics.median(seconds[job]) / needed(job, model, peaks) for job in jobs}
    print("\n| Requests | Seconds | / the roofline's | MB beyond weights and pool |\n|---|---|---|---|")
    for job in jobs:
        print(f"| {job} | {spread(seconds[job])} | {slowness[job]:.2f} | {memory[job]:.0f} |")
    for name, (usual, large) in GROWTH.items():
        yield Figure(f"Growth of time / of the work, with the {name}", slowness[large] / slowness[usual], None, SLACK)
        yield Figure(f"Growth of memory, with the {name}", memory[large] / memory[usual], None, SLACK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = locate_model(arguments.model)
    conclude([outside_kernels(model, arguments.rounds), *growth(model, arguments.rounds)])


if __name__ == "__main__":
    main()
