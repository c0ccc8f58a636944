"""Whole steps, with scheduling and sampling, as fractions of the GPU's published peaks."""

import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from bench.gpu import model
from bench.gpu.model import StepWorkload
from bench.gpu.timing import peaks
from bench.harness.figures import Figure
from pdserve.engine.offline import OfflineEngine
from pdserve.ipc.messages import Cancel
from pdserve.ipc.request import EngineRequest
from pdserve.models.loading.config import read_config
from pdserve.sampling.params import SamplingParams
from pdserve.system.devices import resolve_config


def load(folder: Path, device: str, kernel_set: str, **more_flags: str) -> OfflineEngine:
    flags = {"model": str(folder), "device": device, "attention_backend": kernel_set, "load_format": "dummy"}
    flags |= {"speculative_algorithm": "none"} | more_flags
    return OfflineEngine(
        resolve_config("colocated", flags | {"max_total_tokens": 200_000}), folder, read_config(folder)
    )


def seconds(engine: OfflineEngine, sequences: int, length: int, steps: int) -> float:
    """The seconds of the average decode step, or if `steps` is 0, of the prefill."""
    for index in range(sequences):
        prompt, wanted = random.choices(range(engine.model.decoder.vocab_size), k=length), 4 * steps + 1
        engine.core.handle_command(EngineRequest(index, prompt, SamplingParams(wanted, temperature=1), 0), 0.0)
    began = time.perf_counter()
    if not any(len(outputs) == sequences for outputs in iter(engine.step, None)):
        raise SystemExit("the requests never ran together")
    if steps:
        engine.step()
        began = time.perf_counter()
        assert sum(len(engine.step() or ()) for _ in range(steps)) == steps * sequences
    spent = time.perf_counter() - began
    for index in range(sequences):
        engine.core.handle_command(Cancel(index), 0.0)
    while engine.step() is not None:
        pass
    return spent / max(1, steps)


def figures(folder: Path, workload: StepWorkload, kernel_set: str) -> Iterator[Figure]:
    engine, context, steps = load(folder, workload.device, kernel_set), workload.decode_context, workload.decode_steps
    bandwidth, operations = peaks(workload.device)
    for sequences in workload.decode_batches:
        target, turns = (0.8, workload.turns) if sequences == 1 else (None, 1)
        spent = statistics.median(seconds(engine, sequences, context, steps) for _ in range(turns))
        fraction = model.decode_bytes(sequences, context + steps // 2) / spent / bandwidth
        detail = f"{spent * 1e3:.2f} ms a step, {sequences / spent:,.0f} tokens a second"
        yield Figure(f"{kernel_set}: decode at batch {sequences}, of memory bandwidth", fraction, target, None, detail)
    for length in workload.prefill_lengths:
        spent = statistics.median(seconds(engine, 1, length, 0) for _ in range(workload.turns))
        fraction = model.prefill_operations(length) / spent / operations
        detail = f"{length / spent:,.0f} tokens a second"
        yield Figure(f"{kernel_set}: prefill of {length:,} tokens, of dense peak", fraction, 0.6, None, detail)
