"""Compiles and caches grammars for the HTTP process. `fork_server.py` does the work, in forks that may die of it."""

import asyncio
import contextlib
import hashlib
import logging
import os
import select
import socket
import subprocess
import sys
from collections import Counter, OrderedDict
from typing import NamedTuple

import msgspec

from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import GrammarSpec, check_size
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.relaxation import drop_schemas
from pdserve.grammars.sandbox.messages import MAX_MEMORY, CompileJob, CompileResult, SandboxSetup
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.system.framing import encode_frame, read_frame

log = logging.getLogger(__name__)

# Every grammar gets a quick try. One that outlasts it starts again in a queue of its own, and so delays no cheap one.
QUICK_SECONDS = 0.15  # of CPU time
MAX_SECONDS = 10.0
MAX_QUICK_JOBS = 4  # at once
MAX_SLOW_JOBS = 2
CACHE_ENTRIES = 1024
CACHE_BYTES = 64 << 20
FORK_SERVER_MODULE = "pdserve.grammars.sandbox.fork_server"


class _ForkServer(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket  # takes a socket for each job


class GrammarCompiler:
    """Turns grammar specs into grammars that are safe for the engine to load. Its fork server starts at first use."""

    def __init__(self, backend: str, vocabulary: Vocabulary, *, any_whitespace: bool) -> None:
        self._setup = SandboxSetup(backend, vocabulary)
        self._any_whitespace = any_whitespace
        self._cache: OrderedDict[bytes, CompileResult] = OrderedDict()  # least recently used first; refusals too
        self._cached_bytes = 0
        self._in_flight: dict[bytes, asyncio.Task[CompileResult]] = {}
        self._num_waiters: Counter[bytes] = Counter()
        self._quick_jobs = asyncio.Semaphore(MAX_QUICK_JOBS)
        self._slow_jobs = asyncio.Semaphore(MAX_SLOW_JOBS)
        self._server: _ForkServer | None = None
        self._server_start: asyncio.Task[socket.socket] | None = None
        self._closed = False

    async def compile(self, spec: GrammarSpec) -> CompiledGrammar:
        """The grammar for a spec. Raises RequestError if it is invalid, or too large or costly."""
        try:
            spec_json = _encoded(spec)
        except RequestError:
            _log_relaxed(drop_schemas(spec))
            spec_json = _encoded(spec)

        key = hashlib.sha256(bytes([self._any_whitespace]) + spec_json).digest()[:16]
        if key in self._cache:
            self._cache.move_to_end(key)
            result = self._cache[key]
        else:
            result = await self._join_compilation(key, spec_json)
        if result.error is not None:
            raise RequestError(f"cannot use the grammar: {result.error}")
        return CompiledGrammar(key, result.source, result.slow_to_load)

    def close(self) -> None:
        """Kills the fork server, and with it every job."""
        self._closed = True
        if self._server_start is not None:
            self._server_start.cancel()
        self._stop_server()

    async def _join_compilation(self, key: bytes, spec_json: bytes) -> CompileResult:
        """Requests for one grammar share one compilation, which is cancelled when the last of them leaves."""
        if key not in self._in_flight:
            self._in_flight[key] = asyncio.create_task(self._compile_and_cache(key, spec_json))
        self._num_waiters[key] += 1
        try:
            return await asyncio.shield(self._in_flight[key])
        finally:
            self._num_waiters[key] -= 1
            if not self._num_waiters[key]:
                del self._num_waiters[key]
                self._in_flight.pop(key).cancel()

    async def _compile_and_cache(self, key: bytes, spec_json: bytes) -> CompileResult:
        """Makes the quick try, and the slow ones if they are needed."""
        async with self._quick_jobs:
            result = await self._run_job(CompileJob(spec_json, self._any_whitespace, QUICK_SECONDS))
        slow_job = CompileJob(spec_json, self._any_whitespace, MAX_SECONDS, is_slow=True)
        if result is None:
            async with self._slow_jobs:
                result = await self._run_job(slow_job)
        if result is None and b'"best_effort":true' in spec_json:
            async with self._slow_jobs:
                result = await self._run_job(msgspec.structs.replace(slow_job, drops_schemas=True))
        if result is None:
            limits = f"{MAX_SECONDS:g} s of CPU time or {MAX_MEMORY >> 30} GiB of memory"
            result = CompileResult(error=f"it is too deep, or needs more than {limits} to compile; simplify it")
        _log_relaxed(result.relaxed)

        self._cache[key] = result
        self._cached_bytes += len(result.source)
        while len(self._cache) > CACHE_ENTRIES or self._cached_bytes > CACHE_BYTES:
            _, evicted = self._cache.popitem(last=False)
            self._cached_bytes -= len(evicted.source)
        return result

    async def _run_job(self, job: CompileJob) -> CompileResult | None:
        """Runs a job in a fork. None if the grammar killed that. If the fork server died, a new one is tried once."""
        for _ in range(2):
            control = await self._control_socket()
            our_end, fork_end = socket.socketpair()
            with fork_end, contextlib.suppress(OSError):  # then our end reads as closed, which is handled below
                socket.send_fds(control, [b"!"], [fork_end.fileno()])
            reader, writer = await asyncio.open_connection(sock=our_end)
            try:
                writer.write(encode_frame(job))
                answer = await read_frame(reader)
            finally:
                writer.transport.abort()  # a fork that is still at work exits when it sees this
            if answer is not None:
                return msgspec.msgpack.decode(answer, type=CompileResult)
            if _is_open(control):
                return None
        raise RequestError("the process that compiles grammars keeps dying; see the worker's log", 503)

    async def _control_socket(self) -> socket.socket:
        """The socket of a fork server that is ready. One is started if there is none, or the last has ended."""
        if self._closed:
            raise RequestError("the worker is stopping", 503)
        if self._server_start is None or _has_failed(self._server_start):
            self._server_start = asyncio.create_task(self._start_server())
        return await asyncio.shield(self._server_start)

    async def _start_server(self) -> socket.socket:
        """Starts the fork server, sends it the vocabulary, and waits for the byte that says that it is ready."""
        self._stop_server()
        control, server_end = socket.socketpair()
        with server_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", FORK_SERVER_MODULE, str(server_end.fileno()), str(os.getpid())],
                pass_fds=[server_end.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},  # it forks, so no threads
            )
        self._server = _ForkServer(process, control)
        control.setblocking(False)
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(control, encode_frame(self._setup))
            if await loop.sock_recv(control, 1):
                return control
        raise RequestError(f"the grammar backend {self._setup.backend} failed to start; see the worker's log", 503)

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.process.kill()
            self._server.process.wait()
            self._server.control.close()
            self._server = None


def _encoded(spec: GrammarSpec) -> bytes:
    """A spec as JSON. Raises RequestError if it is too large for the sandbox, or cannot be written."""
    try:
        spec_json = msgspec.json.encode(spec)
    except RecursionError:
        raise RequestError("the grammar is nested too deeply") from None
    except UnicodeError:
        raise RequestError("the grammar holds a lone surrogate, which is not text") from None
    check_size(len(spec_json), "the grammar")
    return spec_json


def _log_relaxed(relaxed: list[str]) -> None:
    if relaxed:
        log.warning("Tool calls are enforced without %s", "; ".join(relaxed)[:2000])


def _has_failed(start: asyncio.Task[socket.socket]) -> bool:
    """Whether a fork server failed to start, or has ended since."""
    if not start.done():
        return False
    return start.cancelled() or start.exception() is not None or not _is_open(start.result())


def _is_open(control: socket.socket) -> bool:
    """Whether the fork server is still there. It says nothing once it is ready, so anything to read is its end."""
    if control.fileno() < 0:
        return False
    poll = select.poll()
    poll.register(control, select.POLLIN)
    return not poll.poll(0)
