"""From the prefill worker's last layer to the decode worker's first step, with both on one GPU."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx

from bench.gpu.model import StepWorkload
from bench.harness.figures import Figure
from pdserve.system.network import listen

START_SECONDS = 300


def figures(folder: Path, workload: StepWorkload) -> Iterator[Figure]:
    with listen("127.0.0.1", 0, "a port") as probe:
        port, notes = probe.getsockname()[1], folder / "notes"
    notes.touch()
    path = os.pathsep.join(filter(None, (str(Path(__file__).with_name("probe")), os.environ.get("PYTHONPATH"))))
    flags = f"--port={port} --device={workload.device} --attention-backend=triton --load-format=dummy"
    flags += " --max-total-tokens=65536"
    tokens = workload.prefill_lengths[-1]
    command = [sys.executable, "-m", "pdserve", "up", f"--model={folder}", *flags.split()]
    with (
        subprocess.Popen(
            command, stdout=sys.stderr, env=os.environ | {"NOTES": str(notes), "PYTHONPATH": path}
        ) as cluster,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            _wait(cluster, client)
            gaps = [_gap(client, notes, tokens, workload.vocab) for _ in range(2 * workload.turns)][1:]
        finally:
            cluster.terminate()
    detail = f"from {min(gaps):.2f} to {max(gaps):.2f}"
    yield Figure(f"ms from the last layer to decoding, {tokens:,} tokens", statistics.median(gaps), None, 5, detail)


def _wait(cluster: subprocess.Popen[bytes], client: httpx.Client) -> None:
    deadline = time.monotonic() + START_SECONDS
    while cluster.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/readiness").is_success:
                return
        time.sleep(0.1)
    raise SystemExit("the cluster did not start")


def _gap(client: httpx.Client, notes: Path, tokens: int, vocab: int) -> float:
    notes.write_text("")
    body = {"input_ids": random.choices(range(vocab), k=tokens), "sampling_params": {"max_new_tokens": 4}}
    client.post("/generate", json=body).raise_for_status()
    rows = [line.split() for line in notes.read_text().splitlines()]
    last_layer = max(float(began) for name, began, _ in rows if name == "_layer_done")
    return 1e3 * (min(float(ended) for name, _, ended in rows if name == "replay") - last_layer)
