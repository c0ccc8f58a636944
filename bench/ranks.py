"""Tokens a second of `pdserve serve` on two ranks of one thread each, against one such rank. It needs two cores."""

import argparse
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator

SHAPES = ("--tp-size=1", "--pp-size=2", "--tp-size=2", "--dp-size=2")
WORKLOADS = {"One prompt of 1,000": (1, 1000, 1), "16 answers of 64": (16, 1, 64)}  # prompts, their length, new tokens

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(model: str, shape: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--model={model}",
        f"--port={port}",
        "--threads=1",
        "--max-total-tokens=4096",
        "--chunked-prefill-size=128",
    ]
    with subprocess.Popen([sys.executable, "-m", "pdserve", "serve", shape, *flags]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    speed(url := f"http://127.0.0.1:{port}", 2, 256, 2)
                    break
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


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
        urls = {shape: stack.enter_context(serving(arguments.model, shape)) for shape in SHAPES}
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
