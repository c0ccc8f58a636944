"""Peak memory of each worker of a busy cluster, beyond its weights and pool, with transformers as the peer."""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from transformers import AutoConfig

from pdserve.models.checkpoint import Checkpoint
from pdserve.models.files import locate

BUDGET = 600e6  # beyond weights and pool
POOL_TOKENS = 8192
PROMPTS = [2048] + [128] * 63  # a long prompt and a full batch, which together touch every page

PEER = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
model.generate(torch.ones(1, 2048, dtype=torch.long), max_new_tokens=16)
print(flush=True)
sys.stdin.read()
"""

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def peak(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def pools(process: psutil.Process) -> list[psutil._ntuples.pmmap_ext]:
    return [mapping for mapping in process.memory_maps(grouped=False) if "pdserve-pool" in mapping.path]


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
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = locate(parser.parse_args().model)
    weights = 2 * sum(Checkpoint(folder).sizes.values())
    with subprocess.Popen([sys.executable, "-c", PEER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        assert peer.stdout is not None and peer.stdout.readline()
        peer_peak = peak(psutil.Process(peer.pid))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ("--model", str(folder), "--port", str(port), "--max-total-tokens", str(POOL_TOKENS))
    cluster, over = subprocess.Popen([sys.executable, "-m", "pdserve", "up", *flags]), False
    try:
        keep_busy(f"http://127.0.0.1:{port}", cluster, AutoConfig.from_pretrained(folder).vocab_size)
        print("\n| Peak, MB | Weights | Pool | All else | Without the pool / transformers |\n|---|---|---|---|---|")
        for worker in psutil.Process(cluster.pid).children():
            (engine,) = worker.children()
            # A sender also maps its peer's pool. Those pages are the peer's, and counted there.
            rest = peak(worker) + peak(engine) - weights - sum(mapping.rss for mapping in pools(engine))
            role, pool = "prefill" if "prefill" in worker.cmdline() else "decode", pools(engine)[0].size
            ratio, over = (weights + rest) / peer_peak, over or rest > BUDGET
            print(f"| {role} worker | {weights / 1e6:.0f} | {pool / 1e6:.0f} | {rest / 1e6:.0f} | {ratio:.2f} |")
        print(f"| transformers | {weights / 1e6:.0f} | | {(peer_peak - weights) / 1e6:.0f} | 1 |")
        print(f"| load balancer | | | {peak(psutil.Process(cluster.pid)) / 1e6:.0f} | |")
    finally:
        cluster.terminate()
        cluster.wait()
    if over:
        sys.exit(f"over the budget of {BUDGET / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
