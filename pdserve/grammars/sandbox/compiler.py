"""The HTTP process's way from a Format to a Grammar. The work is done by trials.py, in processes that may die of it."""

import asyncio
import contextlib
import hashlib
import os
import select
import socket
import subprocess
import sys
from collections import Counter, OrderedDict

import msgspec

from pdserve.errors import RequestError
from pdserve.grammars.frontend.formats import GrammarSpec, check_size
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.ipc.framing import encode_frame, read_frame

# Every grammar gets a short trial. One that outlasts it starts again in a queue of its own, and so delays no cheap one.
QUICK_SECONDS, QUICK_AT_ONCE = 0.15, 4
MAX_SECONDS, SLOW_AT_ONCE = 10.0, 2  # of CPU
MAX_MEMORY = 1 << 30
MAX_SOURCE_BYTES = 8 << 20
CACHE_ENTRIES, CACHE_BYTES = 1024, 64 << 20


class SandboxSetup(msgspec.Struct):
    backend: str
    vocabulary: Vocabulary


class CompileJob(msgspec.Struct):
    spec_json: bytes  # JSON
    any_whitespace: bool
    cpu_seconds: float


class CompileResult(msgspec.Struct):
    source: bytes = b""
    slow_to_load: bool = False
    error: str | None = None


class GrammarCompiler:
    def __init__(self, backend: str, vocabulary: Vocabulary, *, any_whitespace: bool) -> None:
        self._backend, self._vocabulary, self._any_whitespace = backend, vocabulary, any_whitespace
        self._cache: OrderedDict[bytes, CompileResult] = OrderedDict()
        self._cached_bytes = 0
        self._closed = False
        self._running: dict[bytes, asyncio.Task[CompileResult]] = {}
        self._askers: Counter[bytes] = Counter()
        self._quick, self._slow = asyncio.Semaphore(QUICK_AT_ONCE), asyncio.Semaphore(SLOW_AT_ONCE)
        self._starting: asyncio.Task[socket.socket] | None = None
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def compile(self, format: GrammarSpec) -> CompiledGrammar:
        try:
            text = msgspec.json.encode(format)
        except RecursionError:
            raise RequestError("the grammar is nested too deeply") from None
        except UnicodeError:
            raise RequestError("the grammar holds a lone surrogate, which is not text") from None
        check_size(len(text), "the grammar")
        key = hashlib.sha256(bytes([self._any_whitespace]) + text).digest()[:16]
        if key in self._cache:
            self._cache.move_to_end(key)
        verdict = self._cache.get(key) or await self._share(key, text)
        if verdict.error is not None:
            raise RequestError(f"cannot use the grammar: {verdict.error}")
        return CompiledGrammar(key, verdict.source, verdict.slow_to_load)

    def close(self) -> None:
        self._closed = True
        if self._starting is not None:
            self._starting.cancel()
        self._stop_helper()

    async def _share(self, key: bytes, text: bytes) -> CompileResult:
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._judge(key, text))
        self._askers[key] += 1
        try:
            return await asyncio.shield(self._running[key])
        finally:
            self._askers[key] -= 1
            if not self._askers[key]:
                del self._askers[key]
                self._running.pop(key).cancel()

    async def _judge(self, key: bytes, text: bytes) -> CompileResult:
        async with self._quick:
            verdict = await self._try(CompileJob(text, self._any_whitespace, QUICK_SECONDS))
        if verdict is None:
            async with self._slow:
                verdict = await self._try(CompileJob(text, self._any_whitespace, MAX_SECONDS))
        limits = f"{MAX_SECONDS:g} s of CPU time or {MAX_MEMORY >> 30} GiB of memory"
        verdict = verdict or CompileResult(error=f"it is too deep, or needs more than {limits} to compile; simplify it")
        self._cache[key] = verdict
        self._cached_bytes += len(verdict.source)
        while len(self._cache) > CACHE_ENTRIES or self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1].source)
        return verdict

    async def _try(self, trial: CompileJob) -> CompileResult | None:
        """None if the grammar killed its process."""
        for _ in range(2):
            control = await self._control()
            ours, theirs = socket.socketpair()
            with theirs, contextlib.suppress(OSError):  # then `ours` is closed at once, which is handled below
                socket.send_fds(control, [b"!"], [theirs.fileno()])
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                writer.write(encode_frame(trial))
                answer = await read_frame(reader)
            finally:
                writer.transport.abort()
            if answer is not None:
                return msgspec.msgpack.decode(answer, type=CompileResult)
            if _is_open(control):
                return None
        raise RequestError("the process that compiles grammars keeps dying; see the worker's log", 503)

    async def _control(self) -> socket.socket:
        if self._closed:
            raise RequestError("the worker is stopping", 503)
        task = self._starting
        if task is None or (task.done() and (task.cancelled() or task.exception() or not _is_open(task.result()))):
            task = self._starting = asyncio.create_task(self._start_helper())
        return await asyncio.shield(task)

    async def _start_helper(self) -> socket.socket:
        self._stop_helper()
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "pdserve.grammars.sandbox.fork_server",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},  # it forks, so no threads
            )
        self._helper, loop = (process, control), asyncio.get_running_loop()
        control.setblocking(False)
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(control, encode_frame(SandboxSetup(self._backend, self._vocabulary)))
            if await loop.sock_recv(control, 1):
                return control
        raise RequestError(f"the grammar backend {self._backend} failed to start; see the worker's log", 503)

    def _stop_helper(self) -> None:
        if self._helper is not None:
            (process, control), self._helper = self._helper, None
            process.kill()
            process.wait()
            control.close()


def _is_open(control: socket.socket) -> bool:
    """The helper says nothing once it is ready, so anything to read is the end."""
    if control.fileno() < 0:
        return False
    poll = select.poll()
    poll.register(control, select.POLLIN)
    return not poll.poll(0)
