"""Peak memory of each worker of a busy cluster, beyond its weights and pool, with transformers as the peer."""

import argparse
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from bench.harness.serving import SMOL, free_port
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.config import read_config
from pdserve.models.loading.hub import locate_model

BUDGET = 600e6  # beyond weights and pool
POOL_TOKENS = 8192
PROMPTS = [2048] + [128] * 63  # a long prompt and a full batch

PEER = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
model.generate(torch.ones(1, 2048, dtype=torch.long), max_new_tokens=16)
print(flush=True)
sys.stdin.read()
"""

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def kilobytes(process: psutil.Process, fields: str) -> int:
    return sum(map(int, re.findall(rf"(?:{fields}):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())))


def watch(cluster: psutil.Process, until: Future[None]) -> dict[str, int]:
    """The most that each worker's two processes held together, from their start, without the pools."""
    peaks: dict[str, int] = defaultdict(int)
    while not until.done():
        for worker in cluster.children():
            for role in {"prefill", "decode"} & set(worker.cmdline()):
                resident = sum(kilobytes(member, "RssAnon|RssFile") for member in (worker, *worker.children()))
                peaks[f"{role} worker"] = max(peaks[f"{role} worker"], 1024 * resident)
        time.sleep(0.05)
    until.result()
    return peaks


def keep_busy(url: str, cluster: subprocess.Popen[bytes], vocab: int) -> None:
    def generate(length: int) -> None:
        sampling = {"max_new_tokens": 16, "top_p": 0.9, "ignore_eos": True}
        body = {"input_ids": random.choices(range(vocab), k=length), "sampling_params": sampling}
        direct.open(f"{url}/generate", json.dumps(body).encode()).read()

    while cluster.poll() is None:
        try:
            direct.open(f"{url}/readiness", timeout=1).close()
            break
        except OSError:
            time.sleep(0.2)
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        list(clients.map(generate, PROMPTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    folder = locate_model(parser.parse_args().model)
    weights = 2 * sum(Checkpoint(folder).sizes.values())
    with subprocess.Popen([sys.executable, "-c", PEER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        assert peer.stdout is not None and peer.stdout.readline()
        peer_peak = 1024 * kilobytes(psutil.Process(peer.pid), "VmHWM")

    port = free_port()
    flags = ("--model", str(folder), "--port", str(port), "--max-total-tokens", str(POOL_TOKENS))
    vocab = read_config(folder)["vocab_size"]
    cluster = subprocess.Popen([sys.executable, "-m", "pdserve", "up", *flags])
    with ThreadPoolExecutor(1) as load:
        try:
            peaks = watch(
                psutil.Process(cluster.pid), load.submit(keep_busy, f"http://127.0.0.1:{port}", cluster, vocab)
            )
            balancer = 1024 * kilobytes(psutil.Process(cluster.pid), "VmHWM")
        finally:
            cluster.terminate()
            cluster.wait()

    print("\n| Peak, MB | Weights | Beyond weights and pool | Both / transformers |\n|---|---|---|---|")
    for name, peak in (peaks | {"transformers": peer_peak}).items():
        print(f"| {name} | {weights / 1e6:.0f} | {(peak - weights) / 1e6:.0f} | {peak / peer_peak:.2f} |")
    print(f"| `pdserve up` with the balancer | | {balancer / 1e6:.0f} | |")
    if max(peaks.values()) - weights > BUDGET:
        sys.exit(f"over the budget of {BUDGET / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
