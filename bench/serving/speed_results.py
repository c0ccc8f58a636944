"""The workloads and targets of `bench.serving.speed`, its saved measurements, and their tables."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from bench.engine import Workload
from bench.harness.figures import Figure, spread

OURS, LLAMA, ROOFLINE = "pdserve", "llama.cpp", "roofline"

WORKLOADS = (Workload(prefill=512, turns=2), Workload(prefill=2048), Workload(batch=1, turns=2), Workload(batch=16))
TIMES_LLAMA = {"16-bit": (1.6, 1.6, 1.6, 2.5), "int8": (2, 2, 1.6, 2.5), "int4": (2, 2, 1.6, 2)}
TIMES_OTHERS = {"vLLM": (1, 1, None, 2.5), "transformers": (1, 1, None, None)}  # with 16-bit weights
LARGE_WORKLOADS = (Workload(prefill=512), Workload(batch=1), Workload(batch=4))


class Measurement(msgspec.Struct):
    """The turns that the engines took at one workload."""

    model: str
    weights: str  # a key of `TIMES_LLAMA`
    workload: str
    targets: dict[str, float]  # by peer, the least for our speed divided by its own
    screening: dict[str, float]  # the speed of each setting of llama.cpp, if several were tried
    llama_setting: str  # the one that took turns
    speeds: dict[str, list[float]]  # in tokens a second, by engine

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.weights, self.workload

    def median(self, engine: str) -> float:
        return statistics.median(self.speeds[engine])


class SavedSpeeds(msgspec.Struct):
    """The file of `--output`."""

    format: Literal[1]
    measurements: list[Measurement]


class SpeedResults:
    """The latest measurement of each model, type of weights and workload. With a path, they outlast the run."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        saved = msgspec.json.decode(path.read_bytes(), type=SavedSpeeds).measurements if path and path.exists() else []
        self._by_key = {each.key: each for each in saved}

    def add(self, measurement: Measurement) -> None:
        self._by_key[measurement.key] = measurement
        if self._path:
            saved = SavedSpeeds(format=1, measurements=list(self._by_key.values()))
            self._path.write_bytes(msgspec.json.format(msgspec.json.encode(saved)))

    def llama_settings(self, weights: str) -> dict[str, str]:
        """By workload, the setting of llama.cpp that was best with these weights."""
        return {each.workload: each.llama_setting for each in self._by_key.values() if each.weights == weights}

    def print_speeds(self) -> None:
        print("\n| Tokens a second | pdserve | llama.cpp | At its best with | Roofline | Others |\n" + "|---" * 6 + "|")
        for each in self._by_key.values():
            cells = {engine: spread(speeds) for engine, speeds in each.speeds.items()}
            row = ", ".join(each.key), cells.pop(OURS), cells.pop(LLAMA), each.llama_setting, cells.pop(ROOFLINE)
            print("|", " | ".join(row), "|", "; ".join(f"{engine}: {cell}" for engine, cell in cells.items()), "|")

    def figures(self) -> Iterator[Figure]:
        for each in self._by_key.values():
            ours = each.median(OURS)
            detail = f"{ours / each.median(ROOFLINE):.0%} of the roofline"
            for peer, times in each.targets.items():
                if settings := [engine for engine in each.speeds if engine.split()[0] == peer]:
                    best = max(map(each.median, settings))
                    yield Figure(f"{', '.join(each.key)} / {peer}", ours / best, times, detail=detail)


def targets(weights: str, *, large: bool) -> dict[Workload, dict[str, float]]:
    """For each workload and peer, the least for our speed divided by the peer's."""
    if large:
        return {workload: {LLAMA: 1} for workload in LARGE_WORKLOADS}
    rows = {LLAMA: TIMES_LLAMA[weights], **TIMES_OTHERS}
    return {
        workload: {peer: times for peer, row in rows.items() if (times := row[column])}
        for column, workload in enumerate(WORKLOADS)
    }
