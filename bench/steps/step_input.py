"""The time and the bytes that one decode step's input takes: on the leader, on the wire and on a rank.

No model runs. A real scheduler decodes long sequences that have penalties, and the clock is stopped only around the
building, encoding, decoding and unpacking of each step's input. It takes a few seconds.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from bench.harness.figures import Figure, conclude, spread
from pdserve.engine.core import EngineCore
from pdserve.engine.step_builder import StepInputBuilder
from pdserve.ipc.request import EngineRequest
from pdserve.runner.commands import RpcRequest
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.step_input import StepInput
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.state.layout import Component, StateLayout, StateSpec, pages_for

VOCAB_SIZE = 128_256
MAX_LEADER_MILLISECONDS = 1.0


def running_core(num_seqs: int, length: int, page_size: int, num_steps: int) -> EngineCore:
    """A core with requests that start to decode at once, as if their state had been handed over."""
    num_pages = num_seqs * pages_for(length + page_size + num_steps + 1024, page_size)
    layout = StateLayout((Component(StateSpec("attention", 1, 2, 1), (0,)),), "float16", page_size, (num_pages, 0, 0))
    core = EngineCore(
        layout, vocab_size=VOCAB_SIZE, chunk_size=num_seqs * 2 * length, max_running=num_seqs, timeout=1e9
    )
    params = SamplingParams(num_steps + 2, temperature=1, repetition_penalty=1.1, presence_penalty=0.5)
    for index in range(num_seqs):
        prompt = random.choices(range(VOCAB_SIZE), k=length + index % page_size)  # so that each step begins some pages
        core.handle_command(EngineRequest(index, prompt, params, index, fake_transfer=True), 0.0)
    return core


def measure(num_seqs: int, length: int, page_size: int, num_steps: int) -> dict[str, list[float]]:
    """For each step: milliseconds on the leader and on a rank, and kilobytes. The first step admits every sequence."""
    core = running_core(num_seqs, length, page_size, num_steps)
    builder = StepInputBuilder()
    input_batch = InputBatch(page_size)
    decoder = msgspec.msgpack.Decoder(RpcRequest)
    results: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        results[name].append(1000 * (time.perf_counter() - began))

    for number in range(num_steps + 1):
        scheduler_output = core.schedule(0.0)
        assert scheduler_output is not None
        assert len(scheduler_output.scheduled) == num_seqs
        with timed("leader"):
            encoded = msgspec.msgpack.encode(RpcRequest(number, builder.build(scheduler_output)))
        with timed("rank"):
            step = decoder.decode(encoded).command
            assert isinstance(step, StepInput)
            input_batch.update(step.page_table_updates)
            input_batch.build(step)
        results["kilobytes"].append(len(encoded) / 1000)
        tokens = [SampledToken(token) for token in random.choices(range(VOCAB_SIZE), k=num_seqs)]
        core.update_from_output(scheduler_output, tokens, 0.0)
        core.take_actions(0.0)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--length", type=int, default=8192, help="of each prompt")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=256)
    arguments = parser.parse_args()
    results = measure(arguments.sequences, arguments.length, arguments.page_size, arguments.steps)

    def figure(name: str, key: str, at_most: float | None = None) -> Figure:
        first, *later = results[key]
        detail = f"{spread(later)}; {first / arguments.sequences:.3g} once for each new sequence, with its prompt"
        return Figure(name, statistics.median(later), at_most=at_most, detail=detail)

    conclude(
        [
            figure("ms to build and encode a decode step", "leader", MAX_LEADER_MILLISECONDS),
            figure("KB to the rank that samples", "kilobytes"),
            figure("ms for a rank to decode it and build its batch", "rank"),
        ]
    )


if __name__ == "__main__":
    main()
