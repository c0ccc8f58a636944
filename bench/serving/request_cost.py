"""What one large request costs in CPU time and memory, at two sizes, and how long it keeps a neighbour waiting.

The model is a random Llama of four small layers with SmolLM2's vocabulary, so nearly all of the cost is the server's.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench.harness.serving import SMOL, free_port
from pdserve.models.loading.hub import locate_model
from pdserve.system.processes import die_with_parent

SMALL_LLAMA = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32768,
}
POOL_TOKENS = 131072
SECONDS = 300  # after which a request is given up
NEIGHBOUR = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}

Body = dict[str, Any]


@dataclass(frozen=True)
class CostCase:
    body: Callable[[int], Body]
    sizes: tuple[int, int]
    path: str = "/generate"
    copies: int = 1  # that are sent at once
    hangs_up: bool = False  # its client reads nothing, and leaves after two seconds


def generate(tokens: int, prompts: Any = (5,), sampling: Body | None = None, **fields: Any) -> Body:
    settings = {"max_new_tokens": tokens, "ignore_eos": True} | (sampling or {})
    return {"input_ids": prompts, "sampling_params": settings} | fields


def scored(tokens: int, choices: int, **fields: Any) -> Body:
    logprobs = {"return_logprob": True, "top_logprobs_num": 128, "token_ids_logprob": list(range(1024))}
    return generate(tokens, sampling={"n": choices}, **logprobs, **fields)


def penalized(prompts: int) -> Body:
    return {"prompt": ["a"] * prompts, "n": 128, "max_tokens": 1, "logprobs": 0, "presence_penalty": 0.1}


def echo(prompts: int) -> Body:
    return {"prompt": [[number] * 100 for number in range(prompts)], "max_tokens": 1, "echo": True, "logprobs": 10}


def chat(tokens: int) -> Body:
    logprobs = {"logprobs": True, "top_logprobs": 128, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": "a"}], "n": 32, "max_tokens": tokens} | logprobs


BIAS = {"n": 60, "logit_bias": dict.fromkeys(map(str, range(32768)), 1)}
STOPS = {"n": 32, "stop": [f"{n:02}" * 500 for n in range(64)], "stop_token_ids": list(range(1024))}
PENALTIES = {"n": 32, "repetition_penalty": 1.1, "presence_penalty": 0.1}

CASES = {
    "logprobs": CostCase(lambda tokens: scored(tokens, 64), (5, 50)),
    "logprobs-beyond-the-bound": CostCase(lambda tokens: scored(tokens, 64), (150, 1500)),
    "logprobs-streamed": CostCase(lambda tokens: scored(tokens, 4, stream=True), (50, 500)),
    "logprobs-of-one-choice": CostCase(lambda tokens: scored(tokens, 1), (360, 3600)),
    "logprobs-at-once": CostCase(lambda tokens: scored(tokens, 64), (5, 50), copies=10),
    "logprobs-unread": CostCase(lambda tokens: scored(tokens, 64, stream=True), (5, 50), hangs_up=True),
    "chat-logprobs": CostCase(chat, (30, 300), "/v1/chat/completions"),
    "long-stream": CostCase(lambda tokens: generate(tokens, stream=True, return_logprob=True), (1000, 10000)),
    "choices-with-penalty": CostCase(penalized, (3, 32), "/v1/completions"),
    "bias": CostCase(lambda tokens: generate(tokens, sampling=BIAS), (5, 50)),
    "stops": CostCase(lambda tokens: generate(tokens, sampling=STOPS | {"min_new_tokens": tokens}), (20, 200)),
    "long-history": CostCase(lambda length: generate(20, [5] * length, PENALTIES), (1000, 10000)),
    "echo": CostCase(echo, (20, 200), "/v1/completions"),
    "grammar": CostCase(lambda prompts: generate(4, [[5]] * prompts, {"n": 8, "regex": "[a-z]+"}), (51, 512)),
    "batch": CostCase(lambda prompts: generate(1, [[5]] * prompts), (409, 4096)),
    "batch-abandoned": CostCase(lambda prompts: generate(100, [[5]] * prompts), (409, 4096), hangs_up=True),
    "choices-abandoned": CostCase(lambda tokens: generate(tokens, sampling={"n": 128}), (3000, 30000), hangs_up=True),
}


def save_model(folder: Path) -> None:
    source = locate_model(SMOL)
    for file in source.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((source / "config.json").read_text()) | SMALL_LLAMA
    (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def server(command: str, folder: Path, cap_bytes: int) -> Iterator[tuple[int, psutil.Process]]:
    """Its port and its first process. Each of its processes may have `cap_bytes` of private memory."""
    port = free_port()
    flags = f"--model={folder}", "--load-format=dummy", f"--max-total-tokens={POOL_TOKENS}", f"--port={port}"
    words = [sys.executable, "-m", "pdserve", command, *flags]
    process = subprocess.Popen(words, stderr=subprocess.DEVNULL, preexec_fn=partial(die_with_parent, os.getpid()))
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    try:
        while process.poll() is None and post(port, "/generate", NEIGHBOUR)[0] != 200:
            time.sleep(0.5)
        if process.poll() is not None:
            sys.exit(f"pdserve {command} {' '.join(flags)} has exited with status {process.returncode}")
        yield port, psutil.Process(process.pid)
    finally:
        process.kill()  # its children die with it
        process.wait()


def post(port: int, path: str, body: Body) -> tuple[int, int]:
    """The status, or 0 if the connection fails, and the bytes of the answer."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)) as connection:
        try:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            response = connection.getresponse()
            return response.status, sum(map(len, iter(lambda: response.read(1 << 20), b"")))
        except (OSError, http.client.HTTPException):
            return 0, 0


def abandon(port: int, path: str, body: Body) -> tuple[int, int]:
    raw = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Length: {len(raw)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(head.encode() + raw)
        time.sleep(2)
    return 0, 0


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def megabytes(process: psutil.Process, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1000


def wait_until_idle(processes: list[psutil.Process]) -> None:
    for _ in range(2 * SECONDS):
        before = cpu_seconds(processes)
        time.sleep(0.5)
        if cpu_seconds(processes) - before < 0.03:
            return


def longest_wait(port: int, processes: list[psutil.Process], over: threading.Event) -> str:
    """The most CPU time that the server spends during the request of a neighbour, which asks for one token."""
    longest = 0.0
    while not over.wait(0.5):
        began = cpu_seconds(processes)
        if (status := post(port, "/generate", NEIGHBOUR)[0]) != 200:
            return f"failed with {status}"
        longest = max(longest, cpu_seconds(processes) - began)
    return f"{longest:.2f}"


def measure(port: int, first: psutil.Process, case: CostCase, size: int) -> list[str]:
    processes, over = [first, *first.children(recursive=True)], threading.Event()
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
    seconds, resident = cpu_seconds(processes), [megabytes(process, "VmRSS") for process in processes]
    send, body = abandon if case.hangs_up else post, case.body(size)
    with ThreadPoolExecutor(case.copies + 1) as clients:
        neighbour = clients.submit(longest_wait, port, processes, over)
        try:
            answers = list(clients.map(lambda _: send(port, case.path, body), range(case.copies)))
            wait_until_idle(processes)
        finally:
            over.set()
    peaks = [megabytes(process, "VmHWM") for process in processes]
    return [
        "hung up" if case.hangs_up else " ".join(sorted(str(status) for status, _ in answers)),
        f"{sum(nbytes for _, nbytes in answers) / 1e6:.1f}",
        f"{cpu_seconds(processes) - seconds:.1f}",
        f"{max(peak - before for peak, before in zip(peaks, resident, strict=True)):.0f}",
        f"{max(peaks):.0f}",
        neighbour.result(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--command", choices=["serve", "up"], default="up")
    parser.add_argument("--cap-gb", type=float, default=2.0, help="of private memory, for each process")
    arguments = parser.parse_args()
    print("| Case | Size | Status | Answer, MB | CPU, s | Growth, MB | Largest process, MB | Neighbour waits, CPU s |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        with server(arguments.command, Path(folder), int(arguments.cap_gb * 1e9)) as (port, first):
            for name in arguments.cases:
                for size in CASES[name].sizes:
                    try:
                        cells = measure(port, first, CASES[name], size)
                    except psutil.NoSuchProcess:
                        sys.exit(f"a process of the server has died of {name} at a size of {size}")
                    print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
