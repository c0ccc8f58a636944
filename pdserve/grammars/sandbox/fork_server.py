"""The process that compiles grammars: `python -m pdserve.grammars.sandbox.fork_server SOCKET PARENT`.

It holds the backend, and forks for each socket that it is sent. The fork reads one Trial from it, answers and exits.
Whatever a grammar does to that fork, the compiler sees only a socket that closes.
"""

import contextlib
import gc
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec

from pdserve.errors import one_line
from pdserve.grammars.backends import Library, open_backend
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.interface import GrammarError
from pdserve.grammars.sandbox.compiler import (
    MAX_MEMORY,
    MAX_SECONDS,
    MAX_SOURCE_BYTES,
    CompileJob,
    CompileResult,
    SandboxSetup,
)
from pdserve.ipc.framing import encode_frame, read_frame_blocking
from pdserve.system.processes import LOW_PRIORITY, die_with_parent, lower_priority

STACK = 1 << 20  # the engine's threads have 2 MiB at the least, and usually 8
POLITE_AFTER = 0.03  # seconds of CPU
COSTLY_LOAD = 0.005
MAX_LOAD = 2.0
MAX_WAIT = 300  # seconds on the clock, for a trial that hangs without using CPU


def main(control: socket.socket) -> None:
    setup = msgspec.msgpack.decode(read_frame_blocking(control) or sys.exit(), type=SandboxSetup)
    library, reader = open_backend(setup.backend, setup.vocabulary), SpecParser(setup.vocabulary)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    gc.freeze()
    control.sendall(b"!")
    parent = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as line:
            if os.fork() == 0:
                try:
                    die_with_parent(parent)
                    control.close()
                    _supervise(line, library, reader)
                finally:
                    os._exit(1)


def _supervise(line: socket.socket, library: Library, reader: SpecParser) -> NoReturn:
    trial = msgspec.msgpack.decode(read_frame_blocking(line) or sys.exit(), type=CompileJob)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MAX_MEMORY
    inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
    resource.setrlimit(resource.RLIMIT_AS, (size if inherited < 0 else min(size, inherited),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    log = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the libraries print a client's mistakes there
    signal.setitimer(signal.ITIMER_PROF, trial.cpu_seconds)  # nothing handles its signal, which therefore kills
    signal.alarm(MAX_WAIT)

    def answer() -> None:
        try:
            line.sendall(encode_frame(_try(trial, library, reader)))
        except (MemoryError, ConnectionError):
            pass
        except Exception:
            traceback.print_exc(file=log)
        finally:
            os._exit(0)

    threading.stack_size(STACK)
    thread = threading.Thread(target=answer)
    thread.start()
    while time.process_time() < POLITE_AFTER and trial.cpu_seconds < MAX_SECONDS:
        time.sleep(POLITE_AFTER / 6)
    with contextlib.suppress(ProcessLookupError):  # it has just answered
        lower_priority(thread.native_id or 0)
    _lower_session_priority()
    line.recv(1)  # returns when nobody waits for the answer any more
    os._exit(0)


def _lower_session_priority() -> None:
    """Where the kernel shares cores among sessions first, a thread's priority counts only within its own."""
    os.setsid()
    with contextlib.suppress(OSError):  # it does not do that
        while True:
            with contextlib.suppress(BlockingIOError):  # all but root get ten changes a second between them
                Path("/proc/self/autogroup").write_text(str(LOW_PRIORITY))
                return
            time.sleep(0.03)


def _try(trial: CompileJob, library: Library, reader: SpecParser) -> CompileResult:
    try:
        source = library.translate(reader.parse(trial.spec_json), any_whitespace=trial.any_whitespace)
        if len(source) > MAX_SOURCE_BYTES:
            raise GrammarError(f"the grammar compiles to more than {MAX_SOURCE_BYTES >> 20} MiB; simplify it")
        cost = _time_loading(library, source)
        if COSTLY_LOAD < cost < 4 * COSTLY_LOAD:  # a fresh fork spends about this long on page faults
            cost = _time_loading(library, source)
        if cost > MAX_LOAD:
            raise GrammarError(f"the grammar takes more than {MAX_LOAD:g} s to load; simplify it")
        return CompileResult(source, cost > COSTLY_LOAD)
    except RecursionError:
        return CompileResult(error="the grammar is nested too deeply")
    except (GrammarError, re.error, ValueError, OverflowError) as error:
        return CompileResult(error=one_line(error))


def _time_loading(library: Library, source: bytes) -> float:
    start = time.thread_time()
    library.load(source).copy().next_token_mask()
    return time.thread_time() - start


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    main(socket.socket(fileno=int(sys.argv[1])))
