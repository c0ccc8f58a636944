"""Tokens a second of pdserve and transformers on a Mamba hybrid and a mixture of experts, with random weights.

The engines take turns, and each figure is the median of its turns. transformers counts with its best dtype and
its best way to run experts. Our figures include scheduling and sampling; its do not.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).parents[1])

from bench.engine import Pdserve, Transformers, Workload
from bench.harness.figures import Figure
from pdserve.system import machine

FORMAT = 1
TARGETS = {Workload(prefill=512, turns=3): 1.3, Workload(batch=16): 2.5}
COMMON = {"vocab_size": 32000, "hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "granitemoehybrid": {
        "num_hidden_layers": 24,
        "layer_types": (["mamba"] * 5 + ["attention"]) * 4,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_chunk_size": 64,  # as fast as any for transformers on a CPU; the usual 256 is slower
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "num_hidden_layers": 10,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
    },
}


def save(folder: Path, family: str) -> int:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=4096, **COMMON, **MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def race(folder: Path, family: str, threads: int, rounds: int) -> dict[str, dict[str, list[float]]]:
    engines: dict[str, Callable[[Workload], float]] = {"pdserve, bfloat16": Pdserve(folder, threads)}
    for dtype in ("float32", "bfloat16"):
        for experts in ("grouped_mm", "eager") if "num_experts" in MODELS[family] else (None,):
            name = ", ".join(filter(None, ("transformers", dtype, experts)))
            engines[name] = Transformers(folder, threads, getattr(torch, dtype), experts_implementation=experts)
    runs: dict[str, dict[str, list[float]]] = {name: {str(workload): [] for workload in TARGETS} for name in engines}
    for number in range(1, rounds + 1):
        for workload in TARGETS:
            for name, engine in [*engines.items()] * workload.turns:
                runs[name][str(workload)].append(speed := engine(workload))
                print(f"round {number}: {family}: {workload}: {name}: {speed:.0f}", file=sys.stderr)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="save every round as JSON")
    arguments, figures, results = parser.parse_args(), [], {}
    for family in arguments.family:
        with tempfile.TemporaryDirectory() as folder:
            millions = save(Path(folder), family) / 1e6
            runs = results[family] = race(Path(folder), family, arguments.threads, arguments.rounds)
        for workload, target in TARGETS.items():
            speeds = {name: statistics.median(run[str(workload)]) for name, run in runs.items()}
            ours, peer = speeds.pop("pdserve, bfloat16"), max(speeds, key=speeds.__getitem__)
            detail = f"{ours:.0f} tokens a second against {speeds[peer]:.0f} ({peer})"
            figures.append(
                Figure(f"`{family}`, {millions:.0f}M: {workload}", ours / speeds[peer], target, None, detail)
            )
    print("| pdserve / best transformers | Ratio | Target | Detail |\n|---|---|---|---|", *figures, sep="\n")
    if arguments.output:
        saved = {"format": FORMAT, "threads": arguments.threads, "tokens_per_second": results}
        arguments.output.write_text(json.dumps(saved, indent=1))
    sys.exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main()
