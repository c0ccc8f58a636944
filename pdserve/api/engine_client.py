"""The HTTP process's handle on its engine process."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import msgspec

from pdserve.api.output.memory_budget import ResponseMemoryBudget
from pdserve.api.pace import ThroughputMeter
from pdserve.config import Role, WorkerConfig
from pdserve.errors import Failure, RequestError, StartupError
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.ipc.framing import encode_frame, read_frame
from pdserve.ipc.messages import (
    Cancel,
    CommandBatch,
    Drain,
    EngineCommand,
    EngineReady,
    EngineReport,
    EngineUpdate,
    Fatal,
    HandoverList,
    ListHandovers,
    Pause,
    ProfilerResult,
    ReplicaLoad,
    SetGrammar,
    SetProfiler,
    SetVocabulary,
    StartEngine,
    SwitchRole,
)
from pdserve.ipc.request import EngineOutput, EngineRequest, MigrationEvent, RequestFailed
from pdserve.system import machine
from pdserve.system.processes import address_space_limit, describe_exit, die_with_parent

log = logging.getLogger(__name__)

QUEUE_SHARES = 4
BURST_COMMANDS = 64
BURST_TOKENS = 1 << 16  # of their prompts. The steps wait while the engine takes a burst in.

OutputQueue = asyncio.Queue[EngineOutput]


class RoleSwitches(NamedTuple):
    """How often a worker has changed its role, and when and why it last did."""

    times: int = 0
    at: float = 0.0
    reason: str = ""


class LargeBatch(NamedTuple):
    """A body with more requests than its share of the queue. Whoever follows them keeps these sets up to date."""

    unheard: AbstractSet[int]  # that have had no output yet
    finished: AbstractSet[int]


class EngineClient:
    def __init__(self, config: WorkerConfig, bootstrap: socket.socket | None, drain: asyncio.Event) -> None:
        self._config, self._bootstrap, self.drain = config, bootstrap, drain
        self.ready: EngineReady | None = None
        self.first_ready = asyncio.Event()
        self.last_update = EngineUpdate([], [ReplicaLoad()] * config.dp_size)  # the latest
        self.request_ids = itertools.count()
        self._inboxes: dict[int, OutputQueue] = {}
        self._queue_share = max(1, config.max_queued_requests // QUEUE_SHARES)
        self._batches: dict[int, LargeBatch] = {}  # by their first request
        self._writer: asyncio.StreamWriter | None = None
        self._heard = 0.0
        self._vocabulary: Vocabulary | None = None
        self._grammar: bytes | None = None  # the key of the last that the engine was given
        self._profiles: deque[asyncio.Future[Failure | None]] = deque()  # that await their answers
        self._inspection: asyncio.Future[HandoverList] | None = None
        self.holdings = ResponseMemoryBudget(
            min(machine.available_memory(), address_space_limit())
        )  # of the answers that its outputs go to
        self.meter = ThroughputMeter(config.dp_size, time.monotonic())
        self.role, self.role_switches = config.role, RoleSwitches()
        self._spawn()  # now, so that torch is imported while the model is found

    @property
    def status(self) -> str:
        if self.ready is None:
            return "draining" if self.drain.is_set() else "starting"
        if self._trouble() is not None:
            return "stuck"
        return "draining" if self.drain.is_set() or any(load.draining for load in self.last_update.loads) else "ok"

    @property
    def num_queued(self) -> int:
        """The requests that count against --max-queued-requests. Those of one body fill only their share of it."""
        running = sum(load.num_requests - load.num_waiting for load in self.last_update.loads)
        uncounted = sum(
            len(batch.finished) + max(0, len(batch.unheard) - self._queue_share) for batch in self._batches.values()
        )
        return len(self._inboxes) - running - uncounted

    @property
    def is_idle(self) -> bool:
        return not self._inboxes

    async def run(self, start: StartEngine) -> None:
        """Pass reports on until the engine dies, which raises. An engine that asks for a restart gets one."""
        while True:
            reader, self._writer = await asyncio.open_connection(sock=self._socket)
            self._writer.write(encode_frame(start))
            await self._follow(reader)
            log.warning("restarting the engine: over half of its pool is in quarantine")
            self.stop("the worker is restarting")
            self._spawn()

    def stop(self, reason: str) -> None:
        self._fail_all(reason)
        self.ready, self.last_update = None, EngineUpdate([], [ReplicaLoad()] * self._config.dp_size)
        self._grammar = None
        while self._profiles:
            self._profiles.popleft().set_result(Failure(503, reason))
        self._inspected(HandoverList([], 0))
        if self._writer is not None:
            self._writer.close()
        self._process.kill()
        self._process.wait()

    def send(self, command: EngineCommand) -> None:
        if self.ready is not None and self._writer is not None and not self._writer.is_closing():
            self._writer.write(encode_frame(command))

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """This engine, and any that replaces it."""
        self._vocabulary = vocabulary
        self.send(SetVocabulary(vocabulary))

    def switch_role(self, role: Role, reason: str) -> None:
        self.role, self.role_switches = role, RoleSwitches(self.role_switches.times + 1, time.monotonic(), reason)
        self.send(SwitchRole(role))

    async def profile(self, command: SetProfiler) -> Failure | None:
        self.require_health()
        answer = asyncio.Future[Failure | None]()
        self._profiles.append(answer)
        self.send(command)
        return await asyncio.shield(answer)

    async def inspect(self) -> HandoverList:
        """It works on a worker that drains or whose step is stuck, since that is when it is needed."""
        if self.ready is None:
            return HandoverList([], 0)
        if self._inspection is None:
            self._inspection = asyncio.Future()
            self.send(ListHandovers())
        try:
            return await asyncio.wait_for(asyncio.shield(self._inspection), self._config.heartbeat_timeout)
        except TimeoutError:
            raise RequestError(f"the engine of the {self.role} worker does not answer", 503) from None

    def _inspected(self, report: HandoverList) -> None:
        if self._inspection is not None:
            self._inspection.set_result(report)
        self._inspection = None

    def require_health(self) -> None:
        if self.status != "ok":
            raise RequestError(f"the {self.role} worker is {self.status}", 503)

    @contextmanager
    def submit(
        self,
        requests: Sequence[EngineRequest | Pause],
        finished: set[int],
        inbox: OutputQueue | None = None,
        unheard: AbstractSet[int] = frozenset(),
    ) -> Iterator[OutputQueue]:
        """The requests of one body. On the way out, for whatever reason, those not in `finished` are cancelled."""
        inbox = asyncio.Queue() if inbox is None else inbox
        batch = requests[0].id if len(requests) > 1 else None
        self._inboxes.update(dict.fromkeys((request.id for request in requests), inbox))
        commands: list[EngineRequest | Cancel | SetGrammar] = []
        for request in requests:
            if isinstance(request, Pause):
                self.send(request)
                continue
            if request.grammar is not None and request.grammar.key != self._grammar:
                self._grammar = request.grammar.key
                commands.append(SetGrammar(request.grammar))
            commands.append(msgspec.structs.replace(request, grammar=None, first_in_group=batch))
        self._send_in_bursts(commands)
        if is_large := len(requests) > self._queue_share:
            self._batches[requests[0].id] = LargeBatch(unheard, finished)
        try:
            yield inbox
        finally:
            for request in requests:
                del self._inboxes[request.id]
            if is_large:
                del self._batches[requests[0].id]
            self.cancel([request.id for request in requests if request.id not in finished])

    def cancel(self, requests: list[int]) -> None:
        """The last first, or each that is cancelled would make room for the next to begin."""
        self._send_in_bursts([Cancel(request) for request in reversed(requests)])

    def _send_in_bursts(self, commands: list[EngineRequest | Cancel | SetGrammar]) -> None:
        burst: list[EngineRequest | Cancel | SetGrammar] = []
        tokens = 0
        for command in commands:
            burst.append(command)
            tokens += command.num_prefill_tokens if isinstance(command, EngineRequest) else 0
            if len(burst) == BURST_COMMANDS or tokens >= BURST_TOKENS:
                self.send(CommandBatch(burst))
                burst, tokens = [], 0
        if burst:
            self.send(CommandBatch(burst))

    def _spawn(self) -> None:
        self._socket, theirs = socket.socketpair()
        descriptors = [end.fileno() for end in (theirs, self._bootstrap) if end is not None]
        with theirs:
            self._process = subprocess.Popen(
                # -P: a folder named like a module in the working directory must not shadow it.
                [sys.executable, "-P", "-m", "pdserve.engine", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for this process, which then stops the engine
                preexec_fn=partial(_detach, os.getpid()),
            )

    async def _follow(self, reader: asyncio.StreamReader) -> None:
        reports = msgspec.msgpack.Decoder(EngineReport)
        watchdog = asyncio.create_task(self._watch())
        try:
            while (data := await read_frame(reader)) is not None:
                report, self._heard = reports.decode(data), time.monotonic()
                if isinstance(report, EngineUpdate):
                    self.last_update, self._heard = report, self._heard - report.rank_silence_seconds
                    for output in report.outputs:
                        if (inbox := self._inboxes.get(output.request_id)) is not None:
                            inbox.put_nowait(output)
                elif isinstance(report, ProfilerResult):
                    self._profiles.popleft().set_result(report.failure)
                elif isinstance(report, HandoverList):
                    self._inspected(report)
                elif isinstance(report, EngineReady):
                    self.ready = report
                    self.first_ready.set()
                    if self._vocabulary is not None:
                        self.set_vocabulary(self._vocabulary)
                    if self.role_switches.times:
                        self.send(SwitchRole(self.role))
                elif isinstance(report, Drain):
                    self.drain.set()
                elif isinstance(report, Fatal):
                    raise StartupError(report.message)
                else:
                    return
        finally:
            watchdog.cancel()
        raise StartupError(f"the engine process {describe_exit(await asyncio.to_thread(self._process.wait))}")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self.meter.measure(self.last_update, time.monotonic())
            if self.status == "stuck":
                await asyncio.sleep(0.05)  # it may be this process that stood still, with reports unread
            if self.ready is not None and (trouble := self._trouble()) is not None:
                self._fail_all(trouble)

    def _trouble(self) -> str | None:
        if time.monotonic() - self._heard > self._config.heartbeat_timeout:
            return f"its engine or one of its ranks has been silent for {self._config.heartbeat_timeout:g} s"
        if self.last_update.oldest_step_seconds > self._config.watchdog_timeout:
            return f"a step has taken longer than its --watchdog-timeout of {self._config.watchdog_timeout:g} s"
        return None

    def _fail_all(self, reason: str) -> None:
        for request, inbox in self._inboxes.items():
            inbox.put_nowait(RequestFailed(request, Failure(503, f"the {self.role} worker failed: {reason}")))


def _detach(parent: int) -> None:
    """A SIGTERM to all of a worker's processes, as systemd sends it, is to drain the worker like any other."""
    die_with_parent(parent)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


async def wait_for_migration_events(inbox: OutputQueue, count: int) -> int:
    """Wait for so many cues of moves or holds. Returns the replica of the last."""
    replica = 0
    while count:
        if isinstance(news := await inbox.get(), RequestFailed):
            raise RequestError(news.failure.message, news.failure.status)
        if isinstance(news, MigrationEvent) and news.kind in ("moved", "held"):
            count, replica = count - 1, news.replica
    return replica
