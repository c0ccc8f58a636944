"""Servers that take turns on the same cores. Those whose turn it is not are stopped, so that they take no CPU time."""

import argparse
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from bench.harness.serving import SMOL, direct, free_port, without_drafts
from bench.peers import vllm_cpu
from bench.peers.llama_cpp import QUANTIZED_PEERS, LlamaCpp
from pdserve.loadgen.client import BenchClient, BenchTarget
from pdserve.loadgen.prompts import PromptMaker
from pdserve.loadgen.results import BenchRun
from pdserve.loadgen.routes import COMPLETIONS
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.system import machine

NAME = "model"
START_SECONDS = 900
SLOTS, CONTEXT = 16, 4096
LLAMAS = ("f16", "f16-flash", "f16-flash-unified", "bf16", "bf16-flash", "bf16-flash-unified")
WORDS = PromptMaker.from_common_words()

_seeds = itertools.count(1)


class ServerSpec(NamedTuple):
    engine: str
    settings: str
    command: Sequence[str]  # all but `--port`
    variables: Sequence[tuple[str, str]] = ()
    ready: str = "/health"

    def __str__(self) -> str:
        return f"{self.engine} {self.settings}"


def torch_dtype() -> str:
    """The faster for engines that are built on torch."""
    return "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--model", default=SMOL)
    made.add_argument("--rounds", type=int, default=3)
    made.add_argument("--peers", type=Path, default=Path("build"), help="where they are built or installed, if absent")
    made.add_argument("--llama", nargs="+", choices=LLAMAS, default=LLAMAS, help="its settings that are tried")
    made.add_argument("--vllm-dtype", default=torch_dtype(), help="its fastest on this processor")
    return made


def pdserve(model: Path, command: str, *words: str, cpus: str | None = None) -> ServerSpec:
    """`pdserve COMMAND` with default flags and no drafts, unless `words` give others."""
    pinned = ["taskset", "--cpu-list", cpus] if cpus else []
    start = [*pinned, sys.executable, "-m", "pdserve", *without_drafts(command)]
    start += [f"--model={model}", f"--served-model-name={NAME}"]
    if command == "up":
        # Servers are suspended between their turns. After that, the balancer might let one worker do both roles.
        start.append("--strict-roles")
    ready = "/readiness" if command == "up" else "/health"
    return ServerSpec("pdserve", " ".join([command, *words]), [*start, *words], ready=ready)


def llama_settings(settings: Sequence[str], quantization: str | None) -> list[str]:
    """These of `LLAMAS`, with the type of their weights replaced by the peer of our `--quantization`, if any."""
    if quantization is None:
        return list(settings)
    return list(dict.fromkeys(re.sub(r"^[^-]+", QUANTIZED_PEERS[quantization], setting) for setting in settings))


def llama_cpp(folder: Path, model: Path, threads: int, setting: str) -> ServerSpec:
    dtype, flash, unified = setting.partition("-")[0], "flash" in setting, "unified" in setting
    words = ["--alias", NAME, "--host", "127.0.0.1", "--no-webui", "--flash-attn", "on" if flash else "off"]
    words += ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT), "--top-k", "1", *["--kv-unified"] * unified]
    command = [*LlamaCpp(folder / "llama.cpp", model, dtype, threads).server(), *words]
    return ServerSpec("llama.cpp", dtype + ", flash attention" * flash + ", unified cache" * unified, command)


def vllm(folder: Path, model: Path, threads: int, dtype: str) -> ServerSpec:
    words = ["--model", str(model), "--served-model-name", NAME, "--host", "127.0.0.1", "--dtype", dtype]
    words += ["--max-model-len", str(CONTEXT), "--max-num-seqs", "64", "--disable-uvicorn-access-log"]
    command = vllm_cpu.server(folder := folder.resolve() / "vllm")
    variables = {
        "LD_PRELOAD": vllm_cpu.preloaded(folder),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads])),
    }
    return ServerSpec("vLLM", dtype, [*command, *words], [*variables.items()])


def peers(arguments: argparse.Namespace, model: Path) -> list[ServerSpec]:
    threads = machine.default_threads()
    llamas = [llama_cpp(arguments.peers, model, threads, each) for each in arguments.llama]
    return [*llamas, vllm(arguments.peers, model, threads, arguments.vllm_dtype)]


class BenchmarkedServer:
    def __init__(self, spec: ServerSpec, process: psutil.Process, url: str) -> None:
        self.spec, self.url, self._process = spec, url, process
        self.target = BenchTarget(url, COMPLETIONS, NAME)

    def __str__(self) -> str:
        return str(self.spec)

    @property
    def family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        for member in reversed(self.family):
            member.resume()
        try:
            self._wait()
            yield
        finally:
            for member in self.family:
                member.suspend()

    def load(self, items: list[BenchRequest], seed: int | None = None, most: int | None = None) -> BenchRun:
        return uvloop.run(self.send(items, seed, most))

    async def send(self, items: list[BenchRequest], seed: int | None = None, most: int | None = None) -> BenchRun:
        """Within its turn. Without a seed, the prompts are in no cache."""
        words = partial(WORDS.prompt, seed=next(_seeds) if seed is None else seed, salt=None)
        async with BenchClient.open(self.target) as client:
            run = await client.run(items, lambda item: WORDS.text(words(item)), most)
        for item, sample in zip(items, run.requests, strict=True):
            asked = item.input_tokens, item.output_tokens
            if sample.error or (sample.input_tokens, sample.output_tokens) != asked:
                raise RuntimeError(f"{self} did not do the same work as the others, {asked}: {sample}")
        return run

    def cached(self, count: int, context: int, tokens: int) -> list[BenchRequest]:
        """Requests that decode together at once under the seed 0, since all but a token of each prompt is cached."""
        items = [BenchRequest((RandomTokens(key, context + 1),), tokens) for key in range(count)]
        self.load([item._replace(output_tokens=2) for item in items], seed=0)
        return items

    def metric(self, name: str) -> float:
        with direct.open(f"{self.url}/metrics") as response:
            return float(re.findall(rf"\npdserve_{name} (.*)", response.read().decode())[0])

    def _wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and self._process.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(OSError):
                direct.open(self.url + self.spec.ready, timeout=5).close()
                return
            time.sleep(0.2)
        raise RuntimeError(f"{self} does not answer")


@contextlib.contextmanager
def started(specs: Sequence[ServerSpec]) -> Iterator[list[BenchmarkedServer]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_started(spec)) for spec in specs]


@contextlib.contextmanager
def _started(spec: ServerSpec) -> Iterator[BenchmarkedServer]:
    port = free_port()
    command, variables = [*spec.command, "--port", str(port)], os.environ | dict(spec.variables)
    print(*(f"{name}={value}" for name, value in spec.variables), *command, file=sys.stderr)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=variables) as process,
    ):
        server = BenchmarkedServer(spec, psutil.Process(process.pid), f"http://127.0.0.1:{port}")
        try:
            with server.turn():
                pass
            yield server
        except RuntimeError:
            log.seek(0)
            print(f"The end of the log of {spec}:\n{log.read()[-3000:]}", file=sys.stderr)
            raise
        finally:
            for member in server.family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
