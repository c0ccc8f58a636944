"""Tokens a second with a bfloat16 pool over those with a float16 pool, for the same bfloat16 weights.

The two engines take turns, and each figure is the median of the ratios of neighbouring turns. On two cores with AVX2
it takes about three minutes.
"""

import argparse
import statistics

from bench.engine import Pdserve, Workload
from bench.harness.figures import Figure, conclude, spread
from bench.harness.serving import SMOL
from pdserve.models.loading.hub import locate_model
from pdserve.system import machine

POOLS = ("bfloat16", "float16")
WORKLOADS = (
    Workload(prefill=512, turns=8),
    Workload(prefill=2048, turns=3),
    Workload(batch=1, turns=5),
    Workload(batch=16),
)
TARGET = 0.97  # equal, within the noise of a shared machine


def compare(engines: dict[str, Pdserve], workload: Workload, rounds: int) -> Figure:
    speeds: dict[str, list[float]] = {pool: [] for pool in POOLS}
    for turn in range(rounds * workload.turns):
        for pool in reversed(POOLS) if turn % 2 else POOLS:
            speeds[pool].append(engines[pool](workload))
    ratios = [bfloat / half for bfloat, half in zip(speeds["bfloat16"], speeds["float16"], strict=True)]
    detail = "; ".join(f"{pool} {spread(speeds[pool])}" for pool in POOLS)
    return Figure(f"{workload}: bfloat16 / float16", statistics.median(ratios), TARGET, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    engines = {pool: Pdserve(locate_model(arguments.model), arguments.threads, pool) for pool in POOLS}
    print(f"{machine.processor_name()}, {engines['bfloat16'].engine.model.decoder.kernels.name} kernels")
    conclude([compare(engines, workload, arguments.rounds) for workload in WORKLOADS])


if __name__ == "__main__":
    main()
