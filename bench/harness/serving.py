"""A pdserve command in the background, for as long as a benchmark needs it."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

# It ignores any proxy that the environment names.
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def without_drafts(command: str, *words: str) -> list[str]:
    """A command line on which workers do not speculate, unless `words` say so.

    A benchmark's answers are forced to a length, and so run into loops that NGRAM predicts. That would flatter us.
    """
    return [command, *words] if command == "lb" else [command, "--speculative-algorithm=none", *words]


@contextlib.contextmanager
def serving(*words: str) -> Iterator[str]:
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "pdserve", *without_drafts(*words), f"--port={port}"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    direct.open(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
