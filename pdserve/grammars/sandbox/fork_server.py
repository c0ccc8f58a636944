"""The process that compiles grammars: `python -m pdserve.grammars.sandbox.fork_server SOCKET PARENT`.

It holds the backend, and forks for each socket that it is sent. The fork reads one CompileJob from that, answers and
exits. Whatever a grammar does to the fork, the HTTP process sees only a socket that closes.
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
from pdserve.grammars.backends import open_backend
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.grammars.frontend.structural_tags import SpecParser
from pdserve.grammars.interface import GrammarBackend
from pdserve.grammars.relaxation import drop_schemas, relax
from pdserve.grammars.sandbox.messages import MAX_MEMORY, CompileJob, CompileResult, SandboxSetup
from pdserve.system.framing import encode_frame, read_frame_blocking
from pdserve.system.processes import LOW_PRIORITY, die_with_parent, lower_priority

MAX_SOURCE_BYTES = 8 << 20
STACK_BYTES = 1 << 20  # less than the engine's threads have, which is 2 MiB at the least, and usually 8
MAX_WALL_SECONDS = 300  # for a job that hangs without using the CPU
# These are CPU time.
FULL_PRIORITY_SECONDS = 0.03  # after which a job gives way to the worker's other processes
SLOW_LOAD_SECONDS = 0.005
MAX_LOAD_SECONDS = 2.0

TOO_DEEP = "the grammar is nested too deeply"


def main(control: socket.socket) -> None:
    """Opens the backend, says that it is ready, and forks for each job until `control` is closed."""
    setup = msgspec.msgpack.decode(read_frame_blocking(control) or sys.exit(), type=SandboxSetup)
    backend = open_backend(setup.backend, setup.vocabulary)
    parser = SpecParser(setup.vocabulary)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    gc.freeze()
    control.sendall(b"!")
    server_pid = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    die_with_parent(server_pid)
                    control.close()
                    _run_job(connection, backend, parser)
                finally:
                    os._exit(1)


def _run_job(connection: socket.socket, backend: GrammarBackend, parser: SpecParser) -> NoReturn:
    """A fork's whole life. A thread with a small stack compiles, and this one lowers its priority and watches."""
    job = msgspec.msgpack.decode(read_frame_blocking(connection) or sys.exit(), type=CompileJob)
    _limit_resources(job.cpu_seconds)
    log = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the libraries print a client's mistakes there

    def answer() -> None:
        try:
            connection.sendall(encode_frame(_compile(job, backend, parser)))
        except (MemoryError, ConnectionError):
            pass
        except Exception:
            traceback.print_exc(file=log)
        finally:
            os._exit(0)

    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    while not job.is_slow and time.process_time() < FULL_PRIORITY_SECONDS:
        time.sleep(FULL_PRIORITY_SECONDS / 6)
    with contextlib.suppress(ProcessLookupError):  # it has just answered
        lower_priority(thread.native_id or 0)
    _lower_session_priority()
    connection.recv(1)  # returns when nobody waits for the answer any more
    os._exit(0)


def _limit_resources(cpu_seconds: float) -> None:
    """Has the kernel end this process if it takes too much time, and refuse it too much memory."""
    num_mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    memory_limit = num_mapped_pages * resource.getpagesize() + MAX_MEMORY
    inherited_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited_limit >= 0:
        memory_limit = min(memory_limit, inherited_limit)
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # nothing handles its signal, which therefore kills
    signal.alarm(MAX_WALL_SECONDS)


def _lower_session_priority() -> None:
    """Where the kernel shares cores among sessions first, a thread's priority counts only within its own."""
    os.setsid()
    with contextlib.suppress(OSError):  # this kernel does not do that
        while True:
            with contextlib.suppress(BlockingIOError):  # all but root get ten changes a second between them
                Path("/proc/self/autogroup").write_text(str(LOW_PRIORITY))
                return
            time.sleep(0.03)


def _compile(job: CompileJob, backend: GrammarBackend, parser: SpecParser) -> CompileResult:
    """Compiles a spec as it is, or else without the keywords, or the whole schemas, that may be left out."""

    def attempt(spec: GrammarSpec) -> CompileResult:
        return _translate_and_load(msgspec.json.encode(spec), job.any_whitespace, backend, parser)

    result = CompileResult(error="the grammar is too costly to compile; simplify it")
    if not job.drops_schemas:
        result = _translate_and_load(job.spec_json, job.any_whitespace, backend, parser)
    if not job.drops_schemas and result.error not in (None, TOO_DEEP):  # depth is the fault of no one keyword
        try:
            spec = msgspec.json.decode(job.spec_json)
            if relaxed := relax(spec, lambda part: attempt(part).error):
                result = msgspec.structs.replace(attempt(spec), relaxed=relaxed)
        except GrammarError as error:
            return CompileResult(error=one_line(error))
        except RecursionError:
            result = CompileResult(error=TOO_DEEP)
    if result.error is not None:
        with contextlib.suppress(RecursionError):
            spec = msgspec.json.decode(job.spec_json)
            if relaxed := drop_schemas(spec):
                result = msgspec.structs.replace(attempt(spec), relaxed=relaxed)
    return result


def _translate_and_load(
    spec_json: bytes, any_whitespace: bool, backend: GrammarBackend, parser: SpecParser
) -> CompileResult:
    """Translates a spec, and loads the result as the engine will, to see that it is safe there."""
    try:
        source = backend.translate(parser.parse(spec_json), any_whitespace=any_whitespace)
        if len(source) > MAX_SOURCE_BYTES:
            raise GrammarError(f"the grammar compiles to more than {MAX_SOURCE_BYTES >> 20} MiB; simplify it")
        load_seconds = _time_loading(backend, source)
        if SLOW_LOAD_SECONDS < load_seconds < 4 * SLOW_LOAD_SECONDS:  # a fresh fork spends this long on page faults
            load_seconds = _time_loading(backend, source)
        if load_seconds > MAX_LOAD_SECONDS:
            raise GrammarError(f"the grammar takes more than {MAX_LOAD_SECONDS:g} s to load; simplify it")
        return CompileResult(source, slow_to_load=load_seconds > SLOW_LOAD_SECONDS)
    except RecursionError:
        return CompileResult(error=TOO_DEEP)
    except (GrammarError, re.error, ValueError, OverflowError) as error:
        return CompileResult(error=one_line(error))


def _time_loading(backend: GrammarBackend, source: bytes) -> float:
    """The CPU time from a grammar's source to a sequence's first mask."""
    started_at = time.thread_time()
    backend.load(source).copy().next_token_mask()
    return time.thread_time() - started_at


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    main(socket.socket(fileno=int(sys.argv[1])))
