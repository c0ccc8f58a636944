"""Tokens a second of pdserve, llama-server and vLLM through HTTP, beside transformers and this machine's roofline.

For each workload, one round screens llama.cpp's settings. The best then takes turns with pdserve, and each figure is
the median of those turns. int8 is set against Q8_0, and int4 against Q4_0. vLLM and transformers run only with 16-bit
weights, and transformers runs in this process, with no server and no sampling.
"""

import argparse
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
from bench.harness.figures import conclude
from bench.peers import contenders
from bench.peers.contenders import BenchmarkedServer
from bench.serving.speed_results import (
    LLAMA,
    OURS,
    ROOFLINE,
    TIMES_LLAMA,
    TIMES_OTHERS,
    Measurement,
    SpeedResults,
    targets,
)
from pdserve.loadgen.workload import BenchRequest, RandomTokens
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

WARM_UP = Workload(prefill=64)
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 128}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4}

Engines = dict[str, Callable[[Workload], float]]
"""By name, what takes a turn at a workload, and returns its tokens a second."""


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


def take_turns(engines: Engines, workload: Workload, rounds: int) -> dict[str, list[float]]:
    speeds = defaultdict(list)
    for name, engine in [*engines.items()] * workload.turns * rounds:
        if workload.prefill or not name.startswith("transformers"):
            speeds[name].append(speed := engine(workload))
            print(f"{workload}: {name}: {speed:.1f}", file=sys.stderr)
    return dict(speeds)


def measure(arguments: argparse.Namespace, model: Path, weights: str, known: dict[str, str]) -> Iterator[Measurement]:
    """Each workload's turns with these weights. `known` has, by workload, the settings of llama.cpp to reuse."""
    quantization = None if weights == "16-bit" else weights
    threads = machine.default_threads()
    workloads = targets(weights, large=arguments.large)
    workloads = {each: peers for each, peers in workloads.items() if arguments.only in str(each).lower()}
    settings = sorted(set(known.values())) or contenders.llama_settings(arguments.llama, quantization)
    others = [] if quantization or arguments.large else arguments.others

    specs = {OURS: contenders.pdserve(model, "serve", *([f"--quantization={quantization}"] if quantization else []))}
    specs |= {setting: contenders.llama_cpp(arguments.peers, model, threads, setting) for setting in settings}
    if "vLLM" in others:
        specs[f"vLLM {arguments.vllm_dtype}"] = contenders.vllm(arguments.peers, model, threads, arguments.vllm_dtype)
    limit = partial(at_roofline, roofline.RooflineMachine(threads), roofline.RooflineModel(model, quantization))

    with contenders.started(list(specs.values())) as servers:
        engines: Engines = {name: partial(through_http, server) for name, server in zip(specs, servers, strict=True)}
        for engine in engines.values():
            engine(WARM_UP)
        llamas = {setting: engines.pop(setting) for setting in settings}
        for dtype in arguments.torch_dtype if "transformers" in others else ():
            engines[f"transformers {dtype}"] = Transformers(model, threads, getattr(torch, dtype))

        name = model.name if arguments.large else arguments.model
        for workload, peers in workloads.items():
            must_screen = str(workload) not in known and len(settings) > 1
            screened = take_turns(llamas, workload, rounds=1) if must_screen else {}
            screening = {setting: statistics.median(speeds) for setting, speeds in screened.items()}
            best = max(screening, key=screening.__getitem__, default=known.get(str(workload), settings[0]))
            speeds = take_turns(engines | {LLAMA: llamas[best], ROOFLINE: limit}, workload, arguments.rounds)
            yield Measurement(name, weights, str(workload), peers, screening, best, speeds)


def parse_arguments() -> argparse.Namespace:
    parser = contenders.parser(__doc__)
    add = parser.add_argument
    add("--weights", nargs="+", choices=TIMES_LLAMA, default=list(TIMES_LLAMA))
    add("--large", action="store_true", help="a random Llama of a billion parameters, against llama.cpp")
    add("--only", type=str.lower, default="", help="the workloads whose name has this, such as 'prefill' or 'batch 16'")
    add("--others", nargs="*", choices=TIMES_OTHERS, default=list(TIMES_OTHERS), help="peers beside llama.cpp, if any")
    add("--torch-dtype", nargs="+", choices=("float32", "bfloat16"), default=[contenders.torch_dtype()])
    add(
        "--output", type=Path, help="a JSON file that collects the measurements of several runs, all of which are shown"
    )
    add("--reuse-screening", action="store_true", help="run only the settings of llama.cpp that are best in --output")
    add("--report", action="store_true", help="show --output, and measure nothing")
    arguments = parser.parse_args()
    if (arguments.report or arguments.reuse_screening) and not (arguments.output and arguments.output.exists()):
        parser.error("--report and --reuse-screening need the --output of an earlier run")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = list(map(str, targets("16-bit", large=arguments.large)))
    if not any(arguments.only in name.lower() for name in names):
        parser.error(f"--only must be part of one of these: {'; '.join(names)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    results = SpeedResults(arguments.output)
    if not arguments.report:
        model = locate_model(arguments.model)
        if arguments.large:
            model = save_large(arguments.peers / "llama-1b", model)
        for weights in arguments.weights:
            known = results.llama_settings(weights) if arguments.reuse_screening else {}
            for measurement in measure(arguments, model, weights, known):
                results.add(measurement)
    results.print_speeds()
    conclude(list(results.figures()))


if __name__ == "__main__":
    main()
