"""What the default NGRAM drafts cost or gain: decode speed with them, over that without.

Two engines in this process take turns step by step, so that both meet the same load on the machine. That resolves a
difference of a percent, which two servers that take turns by the second cannot.
"""

import argparse
import itertools
import time
from collections.abc import Sequence

from transformers import AutoTokenizer

from bench.harness.figures import Figure, conclude
from bench.serving.speculation import workloads
from pdserve.config import ONLINE_METHODS, WorkerConfig
from pdserve.engine.offline import OfflineEngine
from pdserve.ipc.request import EngineRequest
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model
from pdserve.sampling.params import SamplingParams

MIN_RATIO = 0.97
POOL_TOKENS = 8192
CHAT_BATCH = workloads.SAMPLED_CHAT._replace(name="Chat, batch 16", prompts=workloads.QUESTIONS * 4, concurrency=16)
WORKLOADS = (
    workloads.GREEDY_CHAT,
    workloads.SAMPLED_CHAT,
    CHAT_BATCH._replace(name="Chat, a worker's first batch of 16"),  # in which it learns what drafts cost there
    CHAT_BATCH,
    workloads.UNPREDICTABLE,
    workloads.UNPREDICTABLE_BATCH,
    workloads.EDITING,
)


def decode_seconds(engines: Sequence[OfflineEngine], requests: list[EngineRequest]) -> list[float]:
    """Each engine's time for these requests after its first step. The one that has had less time steps next."""
    for engine in engines:
        for request in requests:
            engine.core.handle_command(request, time.monotonic())
        engine.step(time.monotonic)
    seconds = [0.0] * len(engines)
    running = set(range(len(engines)))
    while running:
        index = min(running, key=seconds.__getitem__)
        started = time.monotonic()
        if engines[index].step(time.monotonic) is None:
            running.remove(index)
        seconds[index] += time.monotonic() - started
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", choices=ONLINE_METHODS)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    folder = locate_model(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    flags = {"threads": arguments.threads, "quantization": arguments.quantization, "max_total_tokens": POOL_TOKENS}
    configs = [WorkerConfig("colocated", str(folder), speculative_algorithm=name, **flags) for name in ("none", "auto")]
    engines = [OfflineEngine(config, folder, read_config(folder)) for config in configs]

    figures = []
    request_ids = itertools.count()
    for workload in WORKLOADS:
        stop_ids = () if workload.ignore_eos else (tokenizer.eos_token_id,)
        params = SamplingParams(workload.max_tokens, temperature=workload.temperature, stop_token_ids=stop_ids)
        requests = []
        for prompt, request_id in zip(workload.prompts, request_ids, strict=False):
            messages = [{"role": "user", "content": prompt}]
            text = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
            token_ids = tokenizer.encode(text, add_special_tokens=False)
            requests.append(EngineRequest(request_id, token_ids, params, seed=request_id))
        starts = range(0, len(requests), workload.concurrency)
        turns = [decode_seconds(engines, requests[start : start + workload.concurrency]) for start in starts]
        plain, drafting = map(sum, zip(*turns, strict=True))
        figures.append(Figure(workload.name, plain / drafting, MIN_RATIO, detail=f"{plain:.1f} s / {drafting:.1f} s"))
    conclude(figures)


if __name__ == "__main__":
    main()
