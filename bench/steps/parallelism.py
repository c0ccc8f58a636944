"""Tokens a second of `pdserve serve` on two ranks of one thread each, against one such rank. It needs two cores."""

import argparse
import contextlib
import json
import random
import statistics
import time

from bench.harness.serving import direct, serving

SHAPES = ("--tp-size=1", "--pp-size=2", "--tp-size=2", "--dp-size=2")
WORKLOADS = {"One prompt of 1,000": (1, 1000, 1), "16 answers of 64": (16, 1, 64)}  # prompts, their length, new tokens

FLAGS = ("--threads=1", "--max-total-tokens=4096", "--chunked-prefill-size=128")


def speed(url: str, prompts: int, length: int, new_tokens: int) -> float:
    settings = {"max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": [random.choices(range(1000), k=length) for _ in range(prompts)], "sampling_params": settings}
    began = time.perf_counter()
    direct.open(f"{url}/generate", json.dumps(body).encode(), timeout=600).close()
    return prompts * (length + new_tokens - 1) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        flags = [f"--model={arguments.model}", *FLAGS]
        urls = {shape: stack.enter_context(serving("serve", shape, *flags)) for shape in SHAPES}
        for url in urls.values():
            speed(url, 2, 256, 2)
        runs: dict[str, list[list[float]]] = {shape: [[] for _ in WORKLOADS] for shape in SHAPES}
        for _ in range(arguments.rounds):
            for index, workload in enumerate(WORKLOADS.values()):
                for shape, url in urls.items():
                    runs[shape][index].append(speed(url, *workload))
    print("| Tokens a second / one rank's |", " | ".join(WORKLOADS), "|\n|---|---|---|")
    for shape, speeds in runs.items():
        medians = (map(statistics.median, pair) for pair in zip(speeds, runs[SHAPES[0]], strict=True))
        print(f"| `{shape}` |", " | ".join(f"{ours / alone:.2f} ({ours:.0f})" for ours, alone in medians), "|")


if __name__ == "__main__":
    main()
