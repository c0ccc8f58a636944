"""The figures of `pdserve bench` beside guidellm's. They take turns on one server, with one stream."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from bench.harness.figures import Figure, conclude, spread
from bench.harness.serving import SMOL
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from pdserve.loadgen import results
from pdserve.models.loading.hub import locate_model

REQUESTS, PROMPT, ANSWER = 10, 64, 32
TOLERANCE = 0.05
THEIRS = {  # our name, and where guidellm has the same
    "median_ttft_ms": ("time_to_first_token_ms", "median", 1),
    "median_tpot_ms": ("inter_token_latency_ms", "median", 1),
    "median_e2e_latency_ms": ("request_latency", "median", 1000),
    "request_throughput": ("requests_per_second", "mean", 1),
    "output_throughput": ("output_tokens_per_second", "mean", 1),
}


def ratios(server: BenchmarkedServer, model: Path, guidellm: Path, seed: int) -> dict[str, float]:
    settings = {
        "backend": f"kind=openai_http,target={server.url},request_format=/v1/completions",
        "tokenizer": f"kind=huggingface_auto,model={model}",
        "data": f"kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={ANSWER}",
        "profile": "kind=concurrent,streams=1",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": "kind=json,path=theirs.json",
    }
    theirs = [str(guidellm), "run", "--disable-progress", *(f"--{name}={value}" for name, value in settings.items())]
    ours = [sys.executable, "-m", "pdserve", "bench", f"--base-url={server.url}", f"--num-prompts={REQUESTS}"]
    ours += [f"--random-input-len={PROMPT}", f"--random-output-len={ANSWER}", "--random-range-ratio=1"]
    ours += ["--max-concurrency=1", "--warmup-requests=0", f"--seed={seed}", "--output-file=ours.json"]
    with tempfile.TemporaryDirectory() as folder:
        for command in (theirs, ours):
            variables = os.environ | {"HF_HUB_OFFLINE": "1"}
            subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, check=True)
        summary = results.load(Path(folder, "ours.json")).runs[0].summary
        metrics = json.loads(Path(folder, "theirs.json").read_text())["benchmarks"][0]["metrics"]
    return {
        name: summary[name] / (metrics[key]["successful"][kind] * unit) for name, (key, kind, unit) in THEIRS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--guidellm", type=Path, default=Path(".venv/clients/bin/guidellm"), help="the command")
    arguments = parser.parse_args()
    model, found = locate_model(arguments.model), defaultdict[str, list[float]](list)
    alone = contenders.pdserve(model, "serve", "--disable-radix-cache", cpus=str(min(os.sched_getaffinity(0))))
    with contenders.started([alone]) as (server,), server.turn():
        for seed in range(arguments.rounds):
            for name, ratio in ratios(server, model, arguments.guidellm.resolve(), seed).items():
                found[name].append(ratio)
    bounds = 1 - TOLERANCE, 1 + TOLERANCE
    conclude(
        [Figure(f"{name} / guidellm's", statistics.median(own), *bounds, spread(own)) for name, own in found.items()]
    )


if __name__ == "__main__":
    main()
