"""What `--wire-dtype int8` does to a model's predictions, beside the same state unchanged.

A context is computed, packed and unpacked by the hand-over's own code. The text that follows it is then
scored token by token, as a decode worker would see it.
"""

import argparse
import math

import numpy as np
import torch

from bench.harness.natural_text import add_text_flags, text_windows
from bench.harness.serving import SMOL
from pdserve.config import WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.handover.data import wire
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.ipc.request import EngineRequest
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model
from pdserve.sampling.params import SampledToken, SamplingParams
from pdserve.state.layout import CacheGroup, Extent

CONTEXT, SCORED = 512, 128


def cross_as_int8(engine: OfflineEngine, pages: list[int]) -> None:
    """Quantizes these pages in place, as a hand-over with `--wire-dtype int8` would."""
    pool = engine.pool
    layout = pool.layout
    extent = Extent(CacheGroup.FULL, 0, CONTEXT, pages)
    plan = TransferPlan(rank_paths(layout, layout)[0, 0, 0], layout, layout, extent, extent)
    everything = plan.path.layers, range(plan.rows_per_layer)
    pieces = plan.packed_pieces(0, *everything, "int8")
    packed = torch.empty(pieces.nbytes, dtype=torch.uint8)
    wire.pack(pool, 0, torch.from_numpy(plan.source_rows(*everything)), "int8", packed)
    for source, destination, length in np.column_stack(pieces).tolist():
        pool.bytes[destination : destination + length] = packed[source : source + length]
    wire.unpack(pool, 0, pages, "int8")


def logprobs(window: list[int], engine: OfflineEngine, *, int8: bool) -> torch.Tensor:
    """A row for each token after the first that follows the context, which prefill samples from exact state."""
    core = engine.sizing.make_core()  # with an empty prefix cache
    rows = []
    core.handle_command(EngineRequest(0, window[:CONTEXT], SamplingParams(SCORED + 1), 0), 0.0)
    while step := core.schedule(0.0):
        ((sequence, start, stop, *_),) = step.scheduled
        logits = engine.runner.forward(engine.step_builder.build(step))
        if start >= CONTEXT:
            rows.append(logits[0].log_softmax(-1))
        elif int8:
            cross_as_int8(engine, sequence.page_tables[CacheGroup.FULL].pages)
        core.update_from_output(step, [SampledToken(window[stop])], 0.0)
        core.take_actions(0.0)
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=[SMOL, "openai-community/gpt2"])
    add_text_flags(parser, windows=24)
    arguments = parser.parse_args()
    print("| Model | Perplexity | With int8 | Change | Mean KL divergence | Same best token |\n" + "|---" * 6 + "|")
    for model in arguments.model:
        folder = locate_model(model)
        windows = text_windows(arguments, folder, CONTEXT + SCORED + 1)
        config = WorkerConfig("colocated", model, max_total_tokens=1024, chunked_prefill_size=CONTEXT)
        engine = OfflineEngine(config, folder, read_config(folder))
        changes = []
        exact_loss = divergence = same = 0.0
        for window in windows:
            exact, lossy = (logprobs(window, engine, int8=int8) for int8 in (False, True))
            losses = [-float(rows[range(SCORED), window[CONTEXT + 1 :]].mean()) for rows in (exact, lossy)]
            changes.append(losses[1] - losses[0])
            exact_loss += losses[0] / arguments.windows
            divergence += float((exact.exp() * (exact - lossy)).sum(-1).mean()) / arguments.windows
            same += float((exact.argmax(-1) == lossy.argmax(-1)).float().mean()) / arguments.windows
        change, error = float(np.mean(changes)), float(np.std(changes) / math.sqrt(len(changes)))
        print(
            f"| {model} | {math.exp(exact_loss):.3f} | {math.exp(exact_loss + change):.3f} "
            f"| {math.expm1(change):+.2%} ± {error:.2%} | {divergence:.1e} | {same:.1%} |"
        )


if __name__ == "__main__":
    main()
