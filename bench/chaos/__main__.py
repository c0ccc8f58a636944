"""Mixed requests to two prefill and two decode workers, while these are killed, frozen, drained and cut off.

No request may fail, every answer must equal that of an undisturbed `pdserve serve`, and all pools must end clean.
"""

import argparse
import asyncio
import contextlib
import random
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import uvloop

from bench.chaos.cluster import TIMEOUT_SECONDS, LocalCluster, RunAbortedError, ServerProcess, WorkerProcess, wait_until
from bench.chaos.faults import (
    HEARTBEAT_SECONDS,
    NON_FATAL_SUBSTITUTES,
    SCENARIOS,
    SHORT_SCENARIOS,
    Fault,
    Injection,
    Scenario,
)
from bench.chaos.resource_growth import ResourceGrowth
from bench.chaos.traffic import CheckedTraffic
from bench.harness.tiny_model import save_tiny

# The balancer counts each way in which it saves a request. A run must have needed the first four.
RECOVERY_KINDS = ("failovers", "retries", "moves", "fallbacks", "requeues")
REQUIRED_KINDS = RECOVERY_KINDS[:4]
# These must return to zero after each scenario.
WORKER_GAUGES = ("requests", "waiting_requests", "staging_bytes", "pool_held_pages", "pool_quarantined_pages")
BALANCER_GAUGES = ("lb_running_requests", "lb_queued_requests")
REQUESTS_IN_A_PASS = 5000  # over all scenarios
LONG_RUN = 10_000
RECOVERY_SECONDS = 3.0  # over which a wave is spread while workers come back
EXTRA_PASSES = 3  # of the short scenarios, while a required kind of recovery has not happened


class ChaosRun:
    """Injects faults under traffic, and counts the recoveries that each led to."""

    def __init__(self, cluster: LocalCluster, traffic: CheckedTraffic, seed: int, spare: bool) -> None:
        self._cluster, self._traffic, self._rng = cluster, traffic, random.Random(seed)
        self._spared = [worker for worker in cluster.workers if spare and worker.name.endswith("-0")]
        self.growth = ResourceGrowth([cluster.lb, *self._spared])
        self.recoveries = Counter[str]()
        self.has_accepted_drafts = False
        self.by_fault: dict[str, Counter[str]] = defaultdict(Counter)

    async def run_scenario(self, scenario: Scenario, waves: list[range]) -> None:
        """Sends a wave of requests during each stage of faults, and one more while the workers come back."""
        cluster = self._cluster
        untouched = self._rng.sample(cluster.workers, len(cluster.workers))
        async with contextlib.AsyncExitStack() as faults:
            for stage, wave in zip(scenario, waves, strict=False):
                injections = [self._choose_target(injection, untouched) for injection in stage]
                async with asyncio.TaskGroup() as group:
                    sending = group.create_task(self._traffic.send(cluster.lb.url, wave))
                    busy = await self._wait_until_busy(injections[0][1], sending)
                    for fault, worker in injections:
                        self._log(f"{fault.__name__} {worker.name}")
                        await faults.enter_async_context(fault(worker))
                        await asyncio.sleep(self._rng.uniform(0, 0.1))
                await self._count_recoveries(
                    " and ".join(f"{fault.__name__} {worker.role}" for fault, worker in injections), busy
                )
        async with asyncio.TaskGroup() as group:
            group.create_task(cluster.recover())
            await self._traffic.send(cluster.lb.url, waves[-1], pause=RECOVERY_SECONDS / len(waves[-1]))
        await self._count_recoveries("recovery", busy=True)
        await _until_clean(cluster.lb, BALANCER_GAUGES)
        for worker in cluster.workers:
            await _until_clean(worker, WORKER_GAUGES)
            self.has_accepted_drafts |= (await worker.metrics())["spec_accepted_tokens"] > 0
        self.growth.sample()

    def _choose_target(self, injection: Injection, untouched: list[WorkerProcess]) -> tuple[Fault, WorkerProcess]:
        """Takes a worker of the fault's role out of `untouched`. One that is spared gets a fault that it survives."""
        fitting = [worker for worker in untouched if worker.role == injection.role]
        if injection.fault in NON_FATAL_SUBSTITUTES:
            fitting.sort(key=lambda worker: worker in self._spared)
        untouched.remove(worker := fitting[0])
        return NON_FATAL_SUBSTITUTES.get(
            injection.fault, injection.fault
        ) if worker in self._spared else injection.fault, worker

    async def _wait_until_busy(self, worker: WorkerProcess, sending: asyncio.Task[None]) -> bool:
        """Waits until the worker is in the middle of requests. False if the wave ended first."""
        tokens = self._rng.randint(30, 200) if worker.role == "decode" else 0
        start = await worker.metrics()
        while not sending.done():
            now = await worker.metrics()
            if now["requests"] and now["generated_tokens"] - start["generated_tokens"] >= tokens:
                return True
            await asyncio.sleep(0.01)
        return False

    async def _count_recoveries(self, name: str, busy: bool) -> None:
        metrics = await self._cluster.lb.metrics()
        now = Counter({kind: metrics[f"lb_{kind}"] for kind in RECOVERY_KINDS})
        self.by_fault[name] += now - self.recoveries + Counter(times=1, busy=int(busy))
        self.recoveries = now

    def _log(self, event: str) -> None:
        print(
            f"{time.strftime('%X')} {self._traffic.sent} answers, {len(self._traffic.problems)} bad: {event}",
            flush=True,
        )

    def missing_kinds(self) -> list[str]:
        return [kind for kind in REQUIRED_KINDS if not self.recoveries[kind]]


async def _until_clean(server: ServerProcess, gauges: tuple[str, ...]) -> None:
    left: dict[str, int] = {}

    async def clean() -> bool:
        metrics = dict(await server.metrics())
        left.update({name: metrics[name] for name in gauges})
        return not any(left.values())

    try:
        await wait_until(clean, f"{server.name} to be clean", 30)
    except RunAbortedError as error:
        raise RunAbortedError(f"{error}: {left}") from None


def _scenarios(options: argparse.Namespace) -> list[Scenario]:
    if options.short:
        return SHORT_SCENARIOS
    rng, passes = random.Random(options.seed), max(1, options.requests // REQUESTS_IN_A_PASS)
    return [scenario for _ in range(passes) for scenario in rng.sample(SCENARIOS, len(SCENARIOS))]


def _speculation_flags(options: argparse.Namespace, model: str) -> list[str]:
    """For the workers alone. The draft model is the model itself in 4 bits, so some drafts are right and some wrong."""
    flags = [f"--speculative-algorithm={options.speculative_algorithm}"]
    if options.speculative_algorithm == "STANDALONE":
        flags += [f"--speculative-draft-model-path={model}", "--speculative-draft-model-quantization=int4"]
    return flags if options.speculative_algorithm == "none" else [*flags, "--disable-adaptive-speculation"]


async def _run_scenarios(
    options: argparse.Namespace, cluster: LocalCluster, traffic: CheckedTraffic, model: str
) -> ChaosRun:
    flags = [f"--model={model}", "--threads=1", "--max-total-tokens=12288", "--tool-call-parser=hermes"]
    flags += ["--constrained-json-disable-any-whitespace", *shlex.split(options.worker_flags)]
    reference = cluster.server("reference", "serve", *flags, "--speculative-algorithm=none")
    heartbeat = f"--heartbeat-timeout={HEARTBEAT_SECONDS}"
    cluster.start(
        ["prefill", "prefill", "decode", "decode"],
        [*flags, heartbeat, f"--transfer-backend={options.transfer_backend}", *_speculation_flags(options, model)],
        [heartbeat, *shlex.split(options.lb_flags)],
    )
    await reference.wait_ready()
    await traffic.record_expected(reference.url)
    reference.destroy()
    await cluster.recover()

    run, waves = ChaosRun(cluster, traffic, options.seed, options.spare), iter(traffic.waves)
    for scenario in _scenarios(options):
        await run.run_scenario(scenario, [next(waves) for _ in range(len(scenario) + 1)])
    for scenario in (
        SHORT_SCENARIOS * EXTRA_PASSES
    ):  # a fault can strike just after the answers that it was aimed at have ended
        if run.missing_kinds() and not traffic.problems:
            await run.run_scenario(scenario, traffic.waves[: len(scenario) + 1])
    for server in (cluster.lb, *cluster.workers):
        server.processes()
        server.process.terminate()
    for server in (cluster.lb, *cluster.workers):
        if code := await server.wait_exited():
            raise RunAbortedError(f"{server.name} exited with {code} after the last SIGTERM")
    return run


def _report(run: ChaosRun, traffic: CheckedTraffic) -> None:
    columns = ("times", "busy", *RECOVERY_KINDS)
    print(f"\n| Fault | {' | '.join(map(str.title, columns))} |\n|{'---|' * (len(columns) + 1)}")
    for name, counts in [*sorted(run.by_fault.items()), ("all", sum(run.by_fault.values(), Counter[str]()))]:
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")
    if trends := list(run.growth.trends()):
        print(f"\n| Median in each quarter of the run | 1 | 2 | 3 | 4 | |\n|{'---|' * 6}", *trends, sep="\n")
    print(f"\nAnswers with each finish reason: {dict(traffic.endings)}. The slowest took {traffic.slowest:.1f} s.")


async def _problems(options: argparse.Namespace, folder: Path) -> list[str]:
    this = asyncio.current_task()
    assert this is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    began, problems = time.monotonic(), []
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        traffic = CheckedTraffic(client, options.seed, options.requests, _num_waves(options))
        with LocalCluster(client, folder) as cluster, tempfile.TemporaryDirectory() as models:
            try:
                run = await _run_scenarios(
                    options, cluster, traffic, options.model or str(save_tiny(Path(models, "tiny")))
                )
                _report(run, traffic)
                problems += [f"no fault led to any {kind}" for kind in run.missing_kinds()]
                if options.speculative_algorithm != "none" and not run.has_accepted_drafts:
                    problems.append("no draft was accepted")
                problems += [f"not flat: {trend}" for trend in run.growth.trends() if options.spare and not trend.flat]
            except* (RunAbortedError, aiohttp.ClientError, TimeoutError) as errors:
                problems += [f"the run broke off: {error!r}" for error in errors.exceptions]
    print(f"{traffic.sent} requests in {time.monotonic() - began:.0f} s: {len(traffic.problems)} failed or differed.")
    return [*traffic.problems[:20], *problems, *cluster.tracebacks()]


def _num_waves(options: argparse.Namespace) -> int:
    return sum(len(scenario) + 1 for scenario in _scenarios(options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, help="default: 2000, or 150 with --short")
    parser.add_argument("--short", action="store_true", help="only a cut, a freeze, a drain and a kill")
    parser.add_argument("--seed", type=int, default=0, help="of the requests and the faults")
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--transfer-backend", default="tcp", help="only the data of tcp passes through the relays")
    parser.add_argument(
        "--spare",
        action=argparse.BooleanOptionalAction,
        help=f"never end one worker of each role, and fail if these or the balancer grow (default: from {LONG_RUN})",
    )
    parser.add_argument(
        "--speculative-algorithm",
        choices=("none", "NGRAM", "STANDALONE"),
        default="none",
        help="of the workers; the undisturbed server never speculates",
    )
    parser.add_argument("--lb-flags", default="", metavar="WORDS", help="such as --lb-flags='--attempts 1'")
    parser.add_argument("--worker-flags", default="", metavar="WORDS", help="for the undisturbed server too")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="a new folder in which to keep the logs")
    options = parser.parse_args()
    if options.requests is None:
        options.requests = 150 if options.short else 2000
    if options.spare is None:
        options.spare = options.requests >= LONG_RUN
    if options.requests < (fewest := 10 * _num_waves(options)):
        parser.error(f"these faults need at least {fewest} --requests")
    if options.logs and options.logs.exists():
        parser.error(f"{options.logs} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.logs or Path(scratch)).mkdir(parents=True, exist_ok=True)
        try:
            problems = uvloop.run(_problems(options, folder))
        except (KeyboardInterrupt, asyncio.CancelledError):
            sys.exit("interrupted")
    sys.exit("\n".join(["FAILED", *problems]) if problems else 0)


if __name__ == "__main__":
    main()
