"""What the hand-over costs a running cluster of one prefill and one decode worker, on each backend."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from bench.harness.figures import Figure
from pdserve.handover.data.checksums import verify_ranges
from pdserve.handover.data.commands import VerifyChecksums
from pdserve.handover.protocol.messages import LandedRange, TransferTerms
from pdserve.models.loading.config import read_config
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec
from pdserve.state.pool import StatePool

TOKENS, PAGE = 512, 16
SAMPLES = 5
IDLE_SECONDS = 10
PORTS = {"prefill": 30000, "decode": 30001, "lb": 8000}  # the namespace is ours
QUESTIONS = [
    f"Name three {things}, and say a little about each." for things in ("rivers", "birds", "metals", "ports", "trees")
]
STAND_INS = Path(__file__).parents[2] / "tests/support/injected"

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(role: str, path: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with direct.open(f"http://127.0.0.1:{PORTS[role]}{path}", data, timeout=120) as response:
        return bytes(response.read())


@contextmanager
def cluster(model: str, backend: str) -> Iterator[list[psutil.Process]]:
    """Run a pair behind a balancer. Decode's pool holds one prompt, so it is sent again what prefill has cached."""
    cpus = sorted(os.sched_getaffinity(0))
    worker = ["--model", model, "--threads", "1", "--transfer-backend", backend]
    worker += ["--transfer-protocol", "tcp"] * (backend in ("mooncake", "nixl"))
    commands = {
        "prefill": [*worker, "--max-total-tokens", "16384"],
        "decode": [*worker, "--max-total-tokens", str(TOKENS + PAGE)],
        "lb": [f"--{role}=http://127.0.0.1:{PORTS[role]}" for role in ("prefill", "decode")] + ["--strict-roles"],
    }
    processes: list[psutil.Process] = []
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile("w+") as log:
        stand_in = {
            "PYTHONPATH": str(STAND_INS),
            "STAND_IN_STORE": store,
            "ASCEND_MF_STORE_URL": "tcp://127.0.0.1:6650",
        }
        try:
            for index, (role, words) in enumerate(commands.items()):
                pin = ["taskset", "-c", str(cpus[min(index, len(cpus) - 1)])]
                command = [*pin, sys.executable, "-m", "pdserve", role, "--port", str(PORTS[role]), *words]
                variables = os.environ | (stand_in if backend == "ascend" else {})
                processes.append(psutil.Popen(command, stderr=log, env=variables))
            while not _is_ready():
                if any(process.status() == psutil.STATUS_ZOMBIE for process in processes):
                    log.seek(0)
                    raise RuntimeError(log.read())
                time.sleep(0.2)
            first_token(0)  # pairs them
            yield processes[:2]
        finally:
            for process in processes:
                process.terminate()
            psutil.wait_procs(processes)


def _is_ready() -> bool:
    with suppress(OSError):
        return bool(fetch("lb", "/readiness"))
    return False


def first_token(seed: int) -> dict[str, Any]:
    """The timings of a request for one token, with what the client waited."""
    body = {"input_ids": random.Random(seed).choices(range(1000), k=TOKENS), "sampling_params": {"max_new_tokens": 1}}
    began = time.perf_counter()
    timings: dict[str, Any] = json.loads(fetch("lb", "/generate", body))["meta_info"]["timings"]
    return timings | {"total_ms": (time.perf_counter() - began) * 1000}


def medians(seeds: range) -> dict[str, float]:
    """The median of each timing, over one request for each seed."""
    runs = [first_token(seed) for seed in seeds]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0] if name != "transfer_backend"}


@contextmanager
def shaped(bits_a_second: float) -> Iterator[None]:
    """Limit the loopback link of this network namespace to this rate."""

    def run(*commands: str) -> None:
        for command in commands:
            subprocess.run(command.split(), check=True)

    run("ip link set lo mtu 9000")
    run(f"tc qdisc add dev lo root tbf rate {bits_a_second:.0f}bit burst 18000 limit 4000000")
    try:
        yield
    finally:
        run("tc qdisc del dev lo root", "ip link set lo mtu 65536")


def overlap(backend: str) -> Figure:
    """What sending layer by layer saves. The baseline is a prompt that prefill has cached, which goes all at once."""
    layered = medians(range(1, 4))
    for first in (100, 200, 300):  # the machine's speed drifts, so shape again until it is a half
        rate = layered["transfer_bytes"] * 8 / (layered["prefill_ms"] / 2000)
        with shaped(rate):
            layered, at_once = (medians(range(first, first + SAMPLES)) for _ in range(2))
        if 0.45 <= at_once["transfer_ms"] / layered["prefill_ms"] <= 0.6:
            break
    if at_once["transfer_bytes"] != layered["transfer_bytes"] or at_once["prefill_ms"] > layered["prefill_ms"] / 4:
        raise RuntimeError("the repeated prompts were not sent whole from prefill's cache")
    detail = (
        f"{layered['transfer_ms']:.0f} ms against {at_once['transfer_ms']:.0f} ms, at {rate / 1e6:.0f} Mbit/s, "
        f"with a prefill of {layered['prefill_ms']:.0f} ms"
    )
    value = layered["transfer_ms"] / at_once["transfer_ms"]
    return Figure(f"Wait after the last layer / sending at the end, {backend}", value, at_most=0.1, detail=detail)


def fifth_turn(token_bytes: int) -> Figure:
    """How much of a chat's fifth prompt crosses, given what decode has cached of the earlier turns."""

    def crossed() -> int:
        return int(float(re.findall(rb"\npdserve_transfer_bytes_total (.*)", fetch("decode", "/metrics"))[0]))

    messages, known, new, sent, prompt = [], 0, 0, 0, 0
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        before = crossed()
        reply = json.loads(
            fetch("lb", "/v1/chat/completions", {"messages": messages, "max_tokens": 48, "temperature": 0})
        )
        messages.append(reply["choices"][0]["message"])
        prompt, sent = reply["usage"]["prompt_tokens"], (crossed() - before) // token_bytes
        new, known = prompt - known, reply["usage"]["total_tokens"]
    detail = f"{sent} of {prompt} tokens crossed, of which {new} were new"
    return Figure("Bytes for a chat's fifth turn / sending it all", sent / prompt, None, (new + PAGE) / prompt, detail)


def checksums(layout: StateLayout) -> Iterator[Figure]:
    """What checksums cost. Two runs differ by far more than that, so they are timed alone, on cold pages."""
    pool, seconds = StatePool(layout), []
    pool.bytes[:] = 1
    for seed in range(21):
        pages = Extent(
            CacheGroup.FULL, 0, TOKENS, sorted(random.Random(seed).sample(range(layout.pages[0]), TOKENS // PAGE))
        )
        began = time.perf_counter()
        verify_ranges(pool, layout, TransferTerms(), VerifyChecksums(0, [pages], [LandedRange(0, 0, 0, 0, TOKENS, 0)]))
        seconds.append(time.perf_counter() - began)
    once = statistics.median(seconds) * 1000
    for case in ("computed", "all in prefill's cache"):
        total = medians(range(20, 20 + SAMPLES))["total_ms"]
        detail = f"{once:.2f} ms on each side, both counted, of {total:.0f} ms"
        target = 0.02 if case == "computed" else None
        yield Figure(f"Checksums / time to first token, prompt {case}", 2 * once / total, None, target, detail)


def idle(backend: str, workers: list[psutil.Process]) -> Figure:
    """The share of a core that a paired worker takes while it has no request."""

    def used(worker: psutil.Process) -> float:
        """CPU seconds by the kernel scheduler's count; `cpu_times` is sampled, and misses short wake-ups."""
        stats = (
            file
            for member in (worker, *worker.children())
            for file in Path(f"/proc/{member.pid}/task").glob("*/schedstat")
        )
        return sum(int(file.read_text().split()[0]) for file in stats) / 1e9

    while any(load["num_reqs"] for role in ("prefill", "decode") for load in json.loads(fetch(role, "/get_load"))):
        time.sleep(0.2)  # on `fake`, decode answers before prefill has finished
    time.sleep(1)
    before = [used(worker) for worker in workers]
    time.sleep(IDLE_SECONDS)
    shares = [(used(worker) - start) / IDLE_SECONDS for worker, start in zip(workers, before, strict=True)]
    detail = "prefill {:.2%}, decode {:.2%}".format(*shares) + ", on the stand-in" * (backend == "ascend")
    return Figure(f"An idle worker / a core, {backend}", max(shares), at_most=0.02, detail=detail)


def measure(model: str) -> list[Figure]:
    config, figures = read_config(Path(model)), []
    kv = StateSpec("attention", config["num_key_value_heads"], 2, config["head_dim"])
    layout = StateLayout((Component(kv, tuple(range(config["num_hidden_layers"]))),), "float16", PAGE, (1024, 0, 0))
    for backend in ("shm", "tcp", "mooncake", "nixl", "ascend", "fake"):
        print(f"a cluster on {backend}", file=sys.stderr)
        with cluster(model, backend) as workers:
            if backend == "shm":
                figures += [*checksums(layout), fifth_turn(layout.bytes_per_token)]
            if backend in ("tcp", "mooncake", "nixl"):
                figures.append(overlap(backend))
            figures.append(idle(backend, workers))
    return sorted(figures, key=lambda figure: figure.name[:5], reverse=True)
