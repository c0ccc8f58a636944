"""What a benchmark measured, the figures that follow from it, and the file that keeps it.

The fields of these structs are that file's format.
"""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from pdserve.errors import StartupError
from pdserve.system.text_files import read_text

FORMAT = 1
PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}

Stored = TypeVar("Stored")


class RequestTiming(msgspec.Struct, omit_defaults=True):
    """One request's timing. Its times are in seconds from `start`, which is from the start of its run."""

    start: float
    end: float = 0.0
    first_token: float | None = None  # if it was streamed
    gaps: list[float] = []  # between its events that had tokens
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # if the server said
    error: str | None = None
    num_steps: int | None = None  # that gave its tokens, if the server decodes speculatively and said

    @property
    def per_token(self) -> float | None:
        """The time per output token (TPOT): the mean over those after the first."""
        if self.first_token is None or self.output_tokens < 2:
            return None
        return (self.end - self.first_token) / (self.output_tokens - 1)


class Slo(msgspec.Struct, frozen=True):
    """The limits on the time to the first token, and per output token, that goodput is counted by."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None

    def met_by(self, timing: RequestTiming) -> bool:
        pairs = (timing.first_token, self.ttft_ms), (timing.per_token, self.tpot_ms)
        return timing.error is None and all(ms is None or (seconds or 0) * 1000 <= ms for seconds, ms in pairs)


class BenchRun(msgspec.Struct):
    """One pass through a workload, at one rate."""

    request_rate: float | None  # None where all were due at once
    duration: float
    requests: list[RequestTiming]
    summary: dict[str, float] = {}

    def summarize(self, limits: Slo) -> dict[str, float]:
        """Its figures, under the names of SGLang's benchmark. A latency that no request has is left out."""
        done = [timing for timing in self.requests if timing.error is None]
        seconds = self.duration
        good = sum(map(limits.met_by, done))
        inputs = sum(timing.input_tokens for timing in done)
        outputs = sum(timing.output_tokens for timing in done)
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
            "concurrency": sum(timing.end for timing in self.requests) / seconds,
        }
        if cached := [timing.cached_tokens for timing in done if timing.cached_tokens is not None]:
            figures["total_cached_tokens"] = sum(cached)
        if num_steps := sum(timing.num_steps or 0 for timing in done):
            figures["accept_length"] = sum(timing.output_tokens for timing in done if timing.num_steps) / num_steps
        latencies: dict[str, list[float | None]] = {
            "ttft": [timing.first_token for timing in done],
            "tpot": [timing.per_token for timing in done],
            "itl": [gap for timing in done for gap in timing.gaps],
            "e2e_latency": [timing.end for timing in done],
        }
        for name, times in latencies.items():
            ms = np.array([time for time in times if time is not None]) * 1000
            if len(ms):
                spread = dict(zip(PERCENTILES, np.percentile(ms, list(PERCENTILES.values())), strict=True))
                spread |= {"mean": ms.mean(), "std": ms.std(), "max": ms.max()}
                figures |= {f"{kind}_{name}_ms": float(value) for kind, value in spread.items()}
        return figures


class BenchReport(msgspec.Struct, kw_only=True):
    """An --output-file: one run, or those of a sweep, and the settings that made them."""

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
    """Raises StartupError for a file that could not be saved. Call it before anything is measured."""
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
    """A JSON file whose `format` is `newest` or older. An error says that it is not `what`."""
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
