"""One end of a backend in a process of its own, driven by lines of JSON."""

import concurrent.futures
import contextlib
import hashlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from transfer_backends import Batch, Inlet, Link, Options, Pieces, Region, TransferError, cuda, load

SIZE = 32 << 20

Triples = list[tuple[int, int, int]]


def pattern() -> NDArray[np.uint8]:
    """Bytes from 1 to 127, in which no offset looks like another."""
    return np.resize(np.random.default_rng(0).integers(1, 128, 1_000_003, np.uint8), SIZE)


class ConformanceSide:
    """A child process that runs a backend as a sender or a receiver, and that can be frozen and killed."""

    def __init__(self, backend: str, device: str, options: dict[str, Any], patience: float) -> None:
        self._role = options["role"]
        self._patience = patience
        code = "from transfer_backends.conformance.side import serve; serve()"
        command = [sys.executable, "-P", "-c", code, backend, device, json.dumps(options)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self.kill()

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the child's `_BackendDriver`, and return its result."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([method, *arguments]).encode() + b"\n")
            requests.flush()
        if not select.select([answers], [], [], 1.5 * self._patience)[0]:
            raise TimeoutError(f"`{method}` must return, but the {self._role} hangs in it")
        if not (line := answers.readline()):
            raise ChildProcessError(f"the {self._role} died in `{method}`, with status {self._process.wait()}")
        if "error" in (answer := json.loads(line)):
            raise TransferError(answer["error"])
        return answer["result"]

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _BackendDriver:
    """The backend in the child process. The parent knows its inlets, links and batches by their index."""

    def __init__(self, backend: str, device: str, options: Options) -> None:
        self._region = Region(SIZE) if device == "cpu" else cuda.allocate(SIZE, device)
        self._backend = load(backend)(self._region, options)
        self._inlets: list[Inlet] = []
        self._links: list[Link] = []
        self._batches: list[Batch] = []

    def fill(self, byte: int | None) -> None:
        if self._region.kind == "cpu":
            self._content()[:] = pattern() if byte is None else byte
        else:
            cuda.write(self._region, pattern() if byte is None else np.full(SIZE, byte, np.uint8))

    def digest(self) -> str:
        return hashlib.sha256(self._content().data).hexdigest()

    def contains(self, byte: int) -> bool:
        return bool((self._content() == byte).any())

    def _content(self) -> NDArray[np.uint8]:
        return np.asarray(self._region.memory) if self._region.kind == "cpu" else cuda.read(self._region)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def open_inlet(self) -> tuple[int, str]:
        self._inlets.append(self._backend.open_inlet(self._backend.options.host))
        return len(self._inlets) - 1, self._inlets[-1].ticket.hex()

    def fence(self, inlet: int, seconds: float) -> bool:
        return not concurrent.futures.wait([self._inlets[inlet].close()], seconds).not_done

    def connect(self, ticket: str) -> int | str:
        try:
            self._links.append(self._backend.connect(bytes.fromhex(ticket)))
        except TransferError as error:
            return str(error)
        return len(self._links) - 1

    def close(self, link: int) -> None:
        self._links[link].close()

    def write(self, link: int, triples: Triples) -> int:
        return self.repeat(link, [triples], 1)[0]

    def repeat(self, link: int, batches: list[Triples], times: int) -> list[int]:
        first = len(self._batches)
        self._batches += map(self._links[link].write, [Pieces.of(*triples) for triples in batches] * times)
        return list(range(first, len(self._batches)))

    def landed(self, batch: int, seconds: float) -> str:
        try:
            self._batches[batch].landed.result(seconds)
        except TimeoutError:
            return "pending"
        except TransferError as error:
            return f"failed ({error})"
        return "landed"

    def drained(self, batch: int, seconds: float) -> bool:
        return not concurrent.futures.wait([self._batches[batch].drained], seconds).not_done


def serve() -> None:
    """The child process: answer each line of standard input."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # engines print
    driver = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            driver = driver or _BackendDriver(sys.argv[1], sys.argv[2], Options(**json.loads(sys.argv[3])))
            answer = {"result": getattr(driver, method)(*arguments)}
        except TransferError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # without waiting for an engine's threads
