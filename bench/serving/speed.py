"""Tokens a second of pdserve, llama-server and vLLM through HTTP, beside transformers and this machine's roofline.

Servers take turns, each figure is the median of its turns, and a peer counts with the best of its settings.
transformers runs in this process, with no server and no sampling.
"""

import itertools
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from bench.engine import CONTEXT, STEPS, Transformers, Workload
from bench.harness import roofline
from bench.harness.figures import Figure, conclude, spread
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

OF_ROOFLINE = 0.85
TARGETS = {
    Workload(prefill=512, turns=3): {"llama.cpp": 1.6, "vLLM": 1, "transformers": 1},
    Workload(prefill=2048): {"llama.cpp": 1.6, "vLLM": 1, "transformers": 1},
    Workload(batch=1, turns=3): {"llama.cpp": 1.6},
    Workload(batch=16, turns=2): {"llama.cpp": 2.5, "vLLM": 2.5},
}
LARGE_TARGETS = {w: {"llama.cpp": 1.0} for w in (Workload(prefill=512), Workload(batch=1), Workload(batch=4))}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 128}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4}

Speeds = dict[tuple[str, str], dict[Workload, list[float]]]  # by engine and settings


def save_large(folder: Path, smol: Path) -> Path:
    """Random weights, and the small model's tokenizer."""
    if not folder.exists():
        torch.manual_seed(0)
        config, part = transformers.AutoConfig.from_pretrained(smol, **LARGE), folder.with_suffix(".part")
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(part)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(smol / name, part)
        part.rename(folder)
    return folder


def through_http(server: BenchmarkedServer, workload: Workload) -> float:
    with server.turn():
        if workload.prefill:
            return workload.prefill / server.load([BenchRequest((RandomTokens(0, workload.prefill),), 1)]).duration
        samples = server.load(server.cached(workload.batch, CONTEXT, 2 * STEPS), seed=0).requests
    began = min(sample.start + (sample.first_token or 0) for sample in samples)
    return sum(sample.output_tokens - 1 for sample in samples) / (max(s.start + s.end for s in samples) - began)


def at_roofline(host: roofline.RooflineMachine, model: roofline.RooflineModel, workload: Workload) -> float:
    print(peaks := host.peaks(), file=sys.stderr)
    if workload.prefill:
        return workload.prefill / model.prefill(peaks, workload.prefill)
    return workload.batch / model.decode(peaks, workload.batch, CONTEXT + STEPS)


def figures(speeds: Speeds, targets: dict[Workload, dict[str, float]]) -> Iterator[Figure]:
    def best(engine: str, workload: Workload) -> float:
        return max(statistics.median(own[workload]) for (name, _), own in speeds.items() if name == engine)

    for workload, peers in targets.items():
        ours, limit = best("pdserve", workload), best("roofline", workload)
        for peer, times in peers.items():
            capped = min(times, OF_ROOFLINE * limit / best(peer, workload))
            detail = f"{ours / limit:.0%} of the roofline" + f", which lowers the target of {times}" * (capped < times)
            yield Figure(f"{workload} / {peer}", ours / best(peer, workload), capped, detail=detail)


def main() -> None:
    parser = contenders.parser(__doc__)
    parser.add_argument(
        "--large", action="store_true", help="a random Llama of a billion parameters, against llama.cpp"
    )
    parser.add_argument("--torch-dtype", nargs="+", choices=("float32", "bfloat16"), default=[contenders.torch_dtype()])
    arguments = parser.parse_args()
    model, threads = locate_model(arguments.model), machine.default_threads()
    if arguments.large:
        model = save_large(arguments.peers / "llama-1b", model)
    field = [contenders.pdserve(model, "serve"), *contenders.peers(arguments, model, with_vllm=not arguments.large)]
    engines: dict[tuple[str, str], Callable[[Workload], float]] = {}
    if not arguments.large:
        engines |= {("transformers", t): Transformers(model, threads, getattr(torch, t)) for t in arguments.torch_dtype}
    engines["roofline", ""] = partial(at_roofline, roofline.RooflineMachine(threads), roofline.RooflineModel(model))
    targets = LARGE_TARGETS if arguments.large else TARGETS
    with contenders.started(field) as servers:
        engines = {server.spec[:2]: partial(through_http, server) for server in servers} | engines
        speeds: Speeds = {name: defaultdict(list) for name in engines}
        for server in servers:
            through_http(server, Workload(prefill=128))
        for _, workload in itertools.product(range(arguments.rounds), targets):
            for name, engine in [*engines.items()] * workload.turns:
                if workload.prefill or name[0] != "transformers":
                    speeds[name][workload].append(speed := engine(workload))
                    print(f"{workload}:", *name, f"{speed:.1f}", file=sys.stderr)

    print("\n| Tokens a second |", " | ".join(map(str, targets)), "|\n|---|" + "---|" * len(targets))
    for name, own in speeds.items():
        print("|", *name, "|", " | ".join(spread(own[w]) if own[w] else "" for w in targets), "|")
    conclude(list(figures(speeds, targets)))


if __name__ == "__main__":
    main()
