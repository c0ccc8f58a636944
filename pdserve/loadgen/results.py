"""What a benchmark measured, the figures that follow from it, and the file that keeps it."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from pdserve.errors import StartupError
from pdserve.models.loading.files import read_text

FORMAT = 1
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}

Stored = TypeVar("Stored")


class RequestTiming(msgspec.Struct, omit_defaults=True):
    """One request. Its times are in seconds from `start`, which is from the start of its run."""

    start: float
    end: float = 0.0
    first_token: float | None = None  # if it was streamed
    gaps: list[float] = []  # between its events that had tokens
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # if the server said
    error: str | None = None

    @property
    def per_token(self) -> float | None:
        if self.first_token is None or self.output_tokens < 2:
            return None
        return (self.end - self.first_token) / (self.output_tokens - 1)


class Slo(msgspec.Struct, frozen=True):
    ttft_ms: float | None = None
    tpot_ms: float | None = None

    def met_by(self, sample: RequestTiming) -> bool:
        pairs = (sample.first_token, self.ttft_ms), (sample.per_token, self.tpot_ms)
        return sample.error is None and all(ms is None or (seconds or 0) * 1000 <= ms for seconds, ms in pairs)


class BenchRun(msgspec.Struct):
    request_rate: float | None  # None where all were due at once
    duration: float
    requests: list[RequestTiming]
    summary: dict[str, float] = {}

    def summarize(self, limits: Slo) -> dict[str, float]:
        """Under the names that SGLang's benchmark has for them. A latency that no request has is left out."""
        done, seconds = [sample for sample in self.requests if sample.error is None], self.duration
        good = sum(map(limits.met_by, done))
        inputs, outputs = sum(s.input_tokens for s in done), sum(s.output_tokens for s in done)
        figures = {
            "duration": seconds,
            "completed": len(done),
            "failed": len(self.requests) - len(done),
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": len(done) / seconds,
            "input_throughput": inputs / seconds,
            "output_throughput": outputs / seconds,
            "goodput": good / seconds,
            "slo_attainment": good / len(self.requests),
            "concurrency": sum(sample.end for sample in self.requests) / seconds,
        }
        if cached := [sample.cached_tokens for sample in done if sample.cached_tokens is not None]:
            figures["total_cached_tokens"] = sum(cached)
        latencies: dict[str, list[float | None]] = {
            "ttft": [sample.first_token for sample in done],
            "tpot": [sample.per_token for sample in done],
            "itl": [gap for sample in done for gap in sample.gaps],
            "e2e_latency": [sample.end for sample in done],
        }
        for name, times in latencies.items():
            if len(ms := np.array([time for time in times if time is not None]) * 1000):
                spread = dict(zip(PERCENTILES, np.percentile(ms, list(PERCENTILES.values())), strict=True))
                spread |= {"mean": ms.mean(), "std": ms.std(), "max": ms.max()}
                figures |= {f"{kind}_{name}_ms": float(value) for kind, value in spread.items()}
        return figures


class BenchReport(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    label: str
    created: str
    pdserve: str  # the version that measured
    settings: dict[str, Any]
    limits: Slo
    runs: list[BenchRun]
    highest_rate: float | None = None  # that a sweep found within the limits


class _Versioned(msgspec.Struct):
    format: int


def check_writable(path: Path) -> None:
    """Before anything is measured."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"cannot write {path}: it must be a file in a folder that exists and can be written to")


def save(content: object, path: Path) -> None:
    write(msgspec.json.encode(content) + b"\n", path)


def write(data: bytes, path: Path) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


def read_versioned(path: Path, kind: type[Stored], newest: int, what: str) -> Stored:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > newest:
            raise StartupError(f"{path} has format {version}, and this pdserve reads up to {newest}. Upgrade it.")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not {what}: {error}") from error


def load(path: Path) -> BenchReport:
    report = read_versioned(path, BenchReport, FORMAT, "an --output-file of `pdserve bench`")
    if not (report.runs and all(run.requests and run.duration > 0 for run in report.runs)):
        raise StartupError(f"{path} holds no run, or an empty one")
    return report
