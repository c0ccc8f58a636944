"""Tokens a second through transformers' layers over those through our own, for the same model.

The two engines take turns, and each figure is the median of the ratios of neighbouring turns. On two cores it takes
about a minute.
"""

import argparse
import statistics
from pathlib import Path

from bench.harness.figures import Figure, conclude, spread
from bench.harness.serving import SMOL
from pdserve.config import WorkerConfig
from pdserve.loadgen.one_batch import OneBatch
from pdserve.models.loading.hub import locate_model
from pdserve.sampling.params import SamplingParams
from pdserve.system import machine

IMPLEMENTATIONS = ("transformers", "pdserve")
TARGET = 0.5  # at batch 16
CONTEXT = 64
STEPS = 64
PREFILL = 512


def start(folder: Path, threads: int, model_impl: str) -> OneBatch:
    config = WorkerConfig("colocated", str(folder), threads=threads, max_total_tokens=8192, model_impl=model_impl)
    engine = OneBatch(config)
    speed(engine, 0)
    return engine


def speed(engine: OneBatch, batch: int) -> float:
    """Tokens a second of decoding a batch, or with a batch of 0 of one prefill."""
    if not batch:
        return engine.time(1, PREFILL, 0, SamplingParams(1)).prefill_speed
    return engine.time(batch, CONTEXT, STEPS, SamplingParams(STEPS)).decode_speed


def compare(engines: dict[str, OneBatch], batch: int, turns: int) -> Figure:
    speeds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    for turn in range(turns):
        for name in reversed(IMPLEMENTATIONS) if turn % 2 else IMPLEMENTATIONS:
            speeds[name].append(speed(engines[name], batch))
    ratios = [theirs / ours for theirs, ours in zip(speeds["transformers"], speeds["pdserve"], strict=True)]
    workload = f"Decode, batch {batch}" if batch else f"Prefill {PREFILL}"
    detail = "; ".join(f"{name} {spread(speeds[name])}" for name in IMPLEMENTATIONS)
    target = TARGET if batch == 16 else None
    return Figure(f"{workload}: transformers / pdserve", statistics.median(ratios), target, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    engines = {name: start(locate_model(arguments.model), arguments.threads, name) for name in IMPLEMENTATIONS}
    print(f"{machine.processor_name()}, {engines['pdserve'].engine.model.decoder.kernels.name} kernels")
    conclude([compare(engines, batch, arguments.turns) for batch in (16, 1, 0)])


if __name__ == "__main__":
    main()
