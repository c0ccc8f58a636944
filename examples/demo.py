"""Starts a local cluster, streams one answer through it, and shows where the time went."""

import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue? Answer in two sentences."

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until_ready(url: str, cluster: subprocess.Popen[bytes]) -> None:
    while cluster.poll() is None:
        try:
            direct.open(f"{url}/readiness", timeout=1).close()
        except OSError:
            time.sleep(0.2)
        else:
            return
    sys.exit(cluster.returncode or 1)


def ask(url: str, question: str) -> Iterator[dict[str, Any]]:
    body = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 120,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with direct.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def show_answer(url: str, question: str) -> None:
    last: dict[str, Any] = {}
    for number, event in enumerate(ask(url, question)):
        if "error" in event:
            sys.exit(f"\nerror: {event['error']['message']}")
        if number == 0:
            print(f"\n> {question}\n")
        for choice in event["choices"]:
            print(choice["delta"]["content"], end="", flush=True)
        last |= event
    timings, usage = last["timings"], last["usage"]
    decoded = usage["completion_tokens"] - 1
    notes = {
        "queue": "pairing and waiting",
        "prefill": f"{usage['prompt_tokens']} prompt tokens",
        "transfer": f"{timings['transfer_bytes']:,} bytes over {timings['transfer_backend']}",
        "decode": f"{decoded} tokens, {1000 * decoded / max(timings['decode_ms'], 1):.0f} a second",
    }
    print("\n")
    for stage, note in notes.items():
        print(f"{stage:<9}{timings[f'{stage}_ms']:8.1f} ms   {note}")
    print(flush=True)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster = subprocess.Popen([sys.executable, "-m", "pdserve", "up", "--model", MODEL, "--port", str(port)])
    try:
        wait_until_ready(f"http://127.0.0.1:{port}", cluster)
        show_answer(f"http://127.0.0.1:{port}", " ".join(sys.argv[1:]) or QUESTION)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        cluster.send_signal(signal.SIGTERM)
        cluster.wait()


if __name__ == "__main__":
    main()
