"""The forward pass of a step that verifies drafts, against that of a decode step of the same sequences."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from bench.gpu.model import StepWorkload
from bench.gpu.steps import load
from bench.harness.figures import Figure
from pdserve.engine.offline import OfflineEngine
from pdserve.runner.device_events import record_event
from pdserve.runner.step_input import PageTableUpdate, StepInput
from pdserve.state.layout import CacheGroup, pages_for

FREE_ROWS = 64  # up to so many, a step waits for its weights and keys, and so drafts should cost little
MAX_SLOWDOWN = 1.3  # of such a step


def give_pages(engine: OfflineEngine, sequences: int, length: int) -> None:
    """Gives each sequence pages of its own. What they hold makes no difference to the time."""
    each = pages_for(length, engine.pool.layout.page_size)
    engine.runner.input_batch.update(
        PageTableUpdate(seq_id, CacheGroup.FULL, 0, list(range(seq_id * each, (seq_id + 1) * each)), replaces=True)
        for seq_id in range(sequences)
    )


def step_with_drafts(sequences: int, length: int, num_drafts: int) -> StepInput:
    seq_ids = list(range(sequences))
    rows = sequences * (1 + num_drafts)
    return StepInput(
        seq_ids=seq_ids,
        query_lens=[1 + num_drafts] * sequences,
        seq_lens=[length] * sequences,
        input_ids=[0] * rows,
        logits_indices=list(range(rows)),
        num_drafts=dict.fromkeys(seq_ids, num_drafts) if num_drafts else {},
    )


def seconds(engine: OfflineEngine, step: StepInput, repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        engine.runner.forward(step)
    wait_for_device = record_event(engine.pool.device)
    wait_for_device()
    return (time.perf_counter() - began) / repeats


def figures(folder: Path, workload: StepWorkload, kernel_set: str) -> Iterator[Figure]:
    engine = load(folder, workload.device, kernel_set, speculative_algorithm="NGRAM")
    for sequences, length, num_drafts in workload.verifications:
        give_pages(engine, sequences, length)
        steps = [step_with_drafts(sequences, length, count) for count in (0, num_drafts)]
        turns = [[seconds(engine, step, workload.verification_steps) for step in steps] for _ in range(workload.turns)]
        decode, verify = map(statistics.median, zip(*turns, strict=True))
        name = (
            f"{kernel_set}: verifying {num_drafts} drafts at batch {sequences} and {length:,} tokens, in decode steps"
        )
        at_most = MAX_SLOWDOWN if sequences * (1 + num_drafts) <= FREE_ROWS else None
        yield Figure(name, verify / decode, None, at_most, f"{verify * 1e3:.2f} against {decode * 1e3:.2f} ms")
