"""Tokens a second of pdserve's engine, llama.cpp and transformers, on one model and the same threads.

Engines take turns within each round, and each figure is the median of its turns. A peer counts
with the better of its settings. Our figures include scheduling and sampling; the peers' do not.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).parents[1])

from bench.harness.serving import SMOL
from bench.peers.llama_cpp import LlamaCpp
from pdserve.config import WorkerConfig
from pdserve.loadgen.one_batch import OneBatch
from pdserve.models.loading.hub import locate_model
from pdserve.sampling.params import SamplingParams
from pdserve.system import machine

FORMAT = 1
CONTEXT = 512  # of decoding
STEPS = 32
TARGET = 1.25  # times llama.cpp


class Workload(NamedTuple):
    prefill: int = 0
    batch: int = 0
    turns: int = 1  # in each round, for the engines in close contest

    def __str__(self) -> str:
        return f"Prefill {self.prefill:,}" if self.prefill else f"Decode, batch {self.batch}"


WORKLOADS = (Workload(prefill=512, turns=5), Workload(prefill=2048), Workload(batch=1, turns=5), Workload(batch=16))


class Pdserve:
    def __init__(self, folder: Path, threads: int, kv_cache_dtype: str = "auto") -> None:
        config = WorkerConfig(
            "colocated",
            str(folder),
            threads=threads,
            attention_backend="cpu",
            max_total_tokens=16384,
            kv_cache_dtype=kv_cache_dtype,
        )
        self._batches = OneBatch(config)
        self.engine = self._batches.engine
        self(Workload(prefill=CONTEXT))

    def __call__(self, workload: Workload) -> float:
        torch.set_num_threads(1)  # as in a worker; the transformers peer raises it
        if workload.prefill:
            return self._batches.time(1, workload.prefill, 0, SamplingParams(1)).prefill_speed
        return self._batches.time(workload.batch, CONTEXT, STEPS, SamplingParams(STEPS)).decode_speed


class Transformers:
    def __init__(self, folder: Path, threads: int, dtype: torch.dtype, **options: Any) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
        self._threads = threads
        self(Workload(prefill=16))

    @torch.inference_mode()
    def __call__(self, workload: Workload) -> float:
        torch.set_num_threads(self._threads)
        vocab, started = self._model.config.vocab_size, time.perf_counter()
        cache = self._model(torch.randint(vocab, (1, workload.prefill or CONTEXT)), logits_to_keep=1).past_key_values
        if workload.batch:
            cache.reorder_cache(torch.zeros(workload.batch, dtype=torch.int64))  # the one prompt, so many times
            started = time.perf_counter()
            for _ in range(STEPS):
                self._model(torch.randint(vocab, (workload.batch, 1)), past_key_values=cache)
        return (workload.prefill or workload.batch * STEPS) / (time.perf_counter() - started)


def run_llama_cpp(llama: LlamaCpp, flash: bool, workload: Workload) -> float:
    if workload.prefill:
        return llama.prefill(workload.prefill, flash=flash)
    return llama.decode(workload.batch, CONTEXT, STEPS, flash=flash)


def report(runs: dict[str, dict[str, list[float]]]) -> bool:
    """Print a Markdown table, and say whether the target is met everywhere."""
    print("| Tokens a second |", " | ".join(map(str, WORKLOADS)), "|\n|---|" + "---|" * len(WORKLOADS))
    for name, speeds in runs.items():
        cells = (f"{statistics.median(s):.0f} ({min(s):.0f} to {max(s):.0f})" for s in speeds.values())
        print(f"| {name} |", " | ".join(cells), "|")

    def best(engine: str, workload: Workload) -> float:
        return max(statistics.median(runs[name][str(workload)]) for name in runs if name.startswith(engine))

    ratios = {peer: [best("pdserve", w) / best(peer, w) for w in WORKLOADS] for peer in ("llama.cpp", "transformers")}
    for peer, row in ratios.items():
        print(f"| **pdserve / best {peer}** |", " | ".join(f"**{ratio:.2f}**" for ratio in row), "|")
    return min(ratios["llama.cpp"]) >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--llama-cpp", type=Path, default=Path("build/llama.cpp"), help="its source tree; made if absent"
    )
    parser.add_argument("--output", type=Path, help="save every round as JSON")
    arguments = parser.parse_args()
    folder, threads = locate_model(arguments.model), arguments.threads

    llamas = {kind: LlamaCpp(arguments.llama_cpp, folder, kind, threads) for kind in ("f16", "bf16")}
    ours = Pdserve(folder, threads)
    dtype = ours.engine.model.dtype
    engines: dict[str, Callable[[Workload], float]] = {
        **{f"llama.cpp, {kind}": partial(run_llama_cpp, it, False) for kind, it in llamas.items()},
        f"pdserve, {dtype}": ours,
        **{f"llama.cpp, {kind}, flash attention": partial(run_llama_cpp, it, True) for kind, it in llamas.items()},
        f"transformers, {dtype}": Transformers(folder, threads, getattr(torch, dtype)),
        "transformers, float32": Transformers(folder, threads, torch.float32),
    }
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in sorted(engines)}
    for number in range(1, arguments.rounds + 1):
        for workload in WORKLOADS:
            # A shared machine changes speed from second to second, so the close contest gets more, shorter turns.
            contest = [item for item in engines.items() if not item[0].startswith("transformers")]
            for name, engine in [*contest * (workload.turns - 1), *engines.items()]:
                runs[name][str(workload)].append(speed := engine(workload))
                print(f"round {number}: {workload}: {name}: {speed:.0f}", file=sys.stderr)

    setting = {"model": arguments.model, "threads": threads, "kernels": ours.engine.model.decoder.kernels.name}
    print(f"\n{', '.join(f'{name}: {value}' for name, value in setting.items())}\n")
    met = report(runs)
    if arguments.output:
        arguments.output.write_text(json.dumps({"format": FORMAT, **setting, "tokens_per_second": runs}, indent=1))
    if not met:
        sys.exit(f"below the target of {TARGET} times llama.cpp")


if __name__ == "__main__":
    main()
