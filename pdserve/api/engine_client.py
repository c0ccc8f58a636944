"""The HTTP process's client of the engine process: sends it commands, and routes its outputs to each request."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from pdserve.api.acceptance import AcceptanceTotals
from pdserve.api.engine_process import EngineProcess
from pdserve.config import Role, WorkerConfig
from pdserve.errors import Failure, RequestError, StartupError
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.ipc.messages import (
    Cancel,
    CommandBatch,
    Drain,
    EngineCommand,
    EngineInfo,
    EngineReport,
    EngineUpdate,
    Fatal,
    HandoverList,
    ListHandovers,
    Pause,
    ProfilerResult,
    ReplicaLoad,
    Restart,
    SetGrammar,
    SetProfiler,
    SetVocabulary,
    StartEngine,
    SwitchRole,
)
from pdserve.ipc.request import EngineOutput, EngineRequest, RequestFailed
from pdserve.system.framing import encode_frame, read_frame
from pdserve.system.processes import describe_exit
from router.protocol import health

log = logging.getLogger(__name__)

QUEUE_SHARES = 4  # one request group counts for at most a quarter of --max-queued-requests
MAX_BATCH_COMMANDS = 64
MAX_BATCH_TOKENS = 1 << 16  # of their prompts. Steps wait while the engine takes a `CommandBatch` in.
WATCHDOG_INTERVAL_SECONDS = 0.25
METER_INTERVAL_SECONDS = 1.0

OutputQueue = asyncio.Queue[EngineOutput]
BatchedCommand = EngineRequest | Cancel | SetGrammar


class RoleSwitches(NamedTuple):
    """How often a worker has changed its role, and when and why it last did."""

    times: int = 0
    at: float = 0.0
    reason: str = ""


class _LargeGroup(NamedTuple):
    """A request group that exceeds its share of the queue. Whoever submitted it keeps these sets of ids up to date."""

    unstarted: AbstractSet[int]  # no output has come for them yet
    finished: AbstractSet[int]


class EngineClient:
    """Talks to the engine process over its socket, watches its health, and restarts it when it asks for that."""

    def __init__(self, config: WorkerConfig, process: EngineProcess, drain: asyncio.Event) -> None:
        self._config = config
        self._process = process
        self._writer: asyncio.StreamWriter | None = None
        self._last_heard = 0.0

        self.drain = drain  # set once the worker is to migrate its requests and exit
        self.num_replicas = config.dp_size
        self.role = config.role
        self.role_switches = RoleSwitches()
        self._info: EngineInfo | None = None  # while the engine has a model loaded
        self.first_ready = asyncio.Event()
        self.last_update = self._empty_update()
        self.meter = ThroughputMeter(config.dp_size, time.monotonic())

        self.request_ids = itertools.count()
        self._queues: dict[int, OutputQueue] = {}  # by request id
        self._queue_share = max(1, config.max_queued_requests // QUEUE_SHARES)
        self._large_groups: dict[int, _LargeGroup] = {}  # by the id of their first request

        self._vocabulary: Vocabulary | None = None
        self._last_grammar_key: bytes | None = None
        self._profiler_replies: deque[asyncio.Future[Failure | None]] = deque()
        self._handovers_reply: asyncio.Future[HandoverList] | None = None

    # Health and load

    @property
    def status(self) -> str:
        """Whether the worker is starting, ok, stuck or draining, as /health reports it."""
        if self._info is None:
            return health.DRAINING if self.drain.is_set() else health.STARTING
        if self._why_stuck() is not None:
            return health.STUCK
        is_draining = self.drain.is_set() or any(load.restart_pending for load in self.last_update.loads)
        return health.DRAINING if is_draining else health.OK

    @property
    def is_ready(self) -> bool:
        """Whether the engine has a model loaded, so that `info` is known."""
        return self._info is not None

    @property
    def info(self) -> EngineInfo:
        """The vocabulary size, context length and other limits of the engine. A 503 while it starts or restarts."""
        if self._info is None:
            raise RequestError(f"the {self.role} worker is {self.status}", 503)
        return self._info

    @property
    def num_queued(self) -> int:
        """The requests that count against --max-queued-requests. Those of one group fill only their share of it."""
        num_running = sum(load.num_requests - load.num_waiting for load in self.last_update.loads)
        num_exempt = sum(
            len(group.finished) + max(0, len(group.unstarted) - self._queue_share)
            for group in self._large_groups.values()
        )
        return len(self._queues) - num_running - num_exempt

    @property
    def is_idle(self) -> bool:
        return not self._queues

    def require_health(self) -> None:
        """Raises a 503 unless the worker takes new requests."""
        if self.status != health.OK:
            raise RequestError(f"the {self.role} worker is {self.status}", 503)

    # Requests

    @contextmanager
    def submit(
        self,
        requests: Sequence[EngineRequest | Pause],
        queue: OutputQueue | None = None,
        *,
        finished: AbstractSet[int] = frozenset(),
        unstarted: AbstractSet[int] = frozenset(),
    ) -> Iterator[OutputQueue]:
        """Sends one request group, and yields the queue that its outputs arrive in.

        The caller keeps `finished` and `unstarted` up to date with the ids of the requests that have ended, and of
        those that have had no output yet. Leaving the block, for whatever reason, cancels all that have not ended.
        """
        if queue is None:
            queue = asyncio.Queue()
        for request in requests:
            self._queues[request.id] = queue
        self._send_group(requests)
        is_large = len(requests) > self._queue_share
        if is_large:
            self._large_groups[requests[0].id] = _LargeGroup(unstarted, finished)
        try:
            yield queue
        finally:
            for request in requests:
                del self._queues[request.id]
            if is_large:
                del self._large_groups[requests[0].id]
            self.cancel([request.id for request in requests if request.id not in finished])

    def cancel(self, request_ids: list[int]) -> None:
        """Cancels these requests, the last first, or each cancellation would make room for the next to begin."""
        self._send_in_batches([Cancel(request_id) for request_id in reversed(request_ids)])

    def send(self, command: EngineCommand) -> None:
        """Sends a command. It is dropped if no engine is ready for it."""
        if self._info is not None and self._writer is not None and not self._writer.is_closing():
            self._writer.write(encode_frame(command))

    def _send_group(self, requests: Sequence[EngineRequest | Pause]) -> None:
        first_in_group = requests[0].id if len(requests) > 1 else None
        commands: list[BatchedCommand] = []
        for request in requests:
            if isinstance(request, Pause):
                self.send(request)
                continue
            # A grammar may be large, so it is sent once for all the consecutive requests that have it.
            if request.grammar is not None and request.grammar.key != self._last_grammar_key:
                self._last_grammar_key = request.grammar.key
                commands.append(SetGrammar(request.grammar))
            commands.append(msgspec.structs.replace(request, grammar=None, first_in_group=first_in_group))
        self._send_in_batches(commands)

    def _send_in_batches(self, commands: list[BatchedCommand]) -> None:
        batch: list[BatchedCommand] = []
        num_tokens = 0
        for command in commands:
            batch.append(command)
            if isinstance(command, EngineRequest):
                num_tokens += command.num_prefill_tokens
            if len(batch) == MAX_BATCH_COMMANDS or num_tokens >= MAX_BATCH_TOKENS:
                self.send(CommandBatch(batch))
                batch = []
                num_tokens = 0
        if batch:
            self.send(CommandBatch(batch))

    # Control

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Gives the tokens' bytes, which grammars need, to this engine and to any that replaces it."""
        self._vocabulary = vocabulary
        self.send(SetVocabulary(vocabulary))

    def switch_role(self, role: Role, reason: str) -> None:
        self.role = role
        self.role_switches = RoleSwitches(self.role_switches.times + 1, time.monotonic(), reason)
        self.send(SwitchRole(role))

    async def set_profiler(self, command: SetProfiler) -> Failure | None:
        """Starts or stops the profiler, and returns the engine's refusal if there is one."""
        self.require_health()
        reply = asyncio.Future[Failure | None]()
        self._profiler_replies.append(reply)
        self.send(command)
        return await asyncio.shield(reply)

    async def list_handovers(self) -> HandoverList:
        """The live hand-overs. It works on a worker that drains or is stuck, since that is when it is needed."""
        if self._info is None:
            return HandoverList([], 0)
        if self._handovers_reply is None:
            self._handovers_reply = asyncio.Future()
            self.send(ListHandovers())
        try:
            return await asyncio.wait_for(asyncio.shield(self._handovers_reply), self._config.heartbeat_timeout)
        except TimeoutError:
            raise RequestError(f"the engine of the {self.role} worker does not answer", 503) from None

    # The engine's lifetime

    async def run(self, start: StartEngine) -> None:
        """Has the engine load the model, and handles its reports. Raises StartupError when the engine dies."""
        while True:
            reader, self._writer = await asyncio.open_connection(sock=self._process.socket)
            self._writer.write(encode_frame(start))
            await self._read_until_restart(reader)
            log.warning("restarting the engine: over half of its pool is in quarantine")
            self.stop("the worker is restarting")
            self._process = EngineProcess(self._process.bootstrap_listener)

    def stop(self, reason: str) -> None:
        """Kills the engine, and fails all who wait for it with this reason."""
        self._fail_all(reason)
        self._info = None
        self.last_update = self._empty_update()
        self._last_grammar_key = None
        while self._profiler_replies:
            self._profiler_replies.popleft().set_result(Failure(503, reason))
        self._on_handover_list(HandoverList([], 0))
        if self._writer is not None:
            self._writer.close()
        self._process.kill()

    async def _read_until_restart(self, reader: asyncio.StreamReader) -> None:
        decoder = msgspec.msgpack.Decoder(EngineReport)
        watchdog = asyncio.create_task(self._run_watchdog())
        try:
            while (frame := await read_frame(reader)) is not None:
                self._last_heard = time.monotonic()
                match decoder.decode(frame):
                    case EngineUpdate() as update:
                        self._on_update(update)
                    case EngineInfo() as info:
                        self._on_ready(info)
                    case ProfilerResult() as result:
                        self._profiler_replies.popleft().set_result(result.failure)
                    case HandoverList() as handovers:
                        self._on_handover_list(handovers)
                    case Drain():
                        self.drain.set()
                    case Fatal() as fatal:
                        raise StartupError(fatal.message)
                    case Restart():
                        return
        finally:
            watchdog.cancel()
        exit_status = await asyncio.to_thread(self._process.wait)
        raise StartupError(f"the engine process {describe_exit(exit_status)}")

    def _on_update(self, update: EngineUpdate) -> None:
        """Puts each of a step's outputs in the queue of its request, unless that has been cancelled."""
        self.last_update = update
        self._last_heard -= update.rank_silence_seconds
        for output in update.outputs:
            queue = self._queues.get(output.request_id)
            if queue is not None:
                queue.put_nowait(output)

    def _on_ready(self, info: EngineInfo) -> None:
        self._info = info
        self.first_ready.set()
        # A restarted engine is told what its predecessor knew.
        if self._vocabulary is not None:
            self.set_vocabulary(self._vocabulary)
        if self.role_switches.times:
            self.send(SwitchRole(self.role))

    def _on_handover_list(self, handovers: HandoverList) -> None:
        if self._handovers_reply is not None:
            self._handovers_reply.set_result(handovers)
        self._handovers_reply = None

    async def _run_watchdog(self) -> None:
        """Fails all requests for as long as the engine is stuck, and keeps the meter up to date."""
        while True:
            await asyncio.sleep(WATCHDOG_INTERVAL_SECONDS)
            self.meter.measure(self.last_update, time.monotonic())
            if self.status == health.STUCK:
                await asyncio.sleep(0.05)  # it may be this process that stood still, with reports unread
            reason = self._why_stuck()
            if self._info is not None and reason is not None:
                self._fail_all(reason)

    def _why_stuck(self) -> str | None:
        if time.monotonic() - self._last_heard > self._config.heartbeat_timeout:
            return f"its engine or one of its ranks has been silent for {self._config.heartbeat_timeout:g} s"
        if self.last_update.oldest_step_seconds > self._config.watchdog_timeout:
            return f"a step has taken longer than its --watchdog-timeout of {self._config.watchdog_timeout:g} s"
        return None

    def _fail_all(self, reason: str) -> None:
        failure = Failure(503, f"the {self.role} worker failed: {reason}")
        for request_id, queue in self._queues.items():
            queue.put_nowait(RequestFailed(request_id, failure))

    def _empty_update(self) -> EngineUpdate:
        return EngineUpdate([], [ReplicaLoad()] * self.num_replicas)


class _MeterReading(NamedTuple):
    """The engine's running totals at one time."""

    time: float
    generated_tokens: list[int]  # by replica
    busy_seconds: float = 0.0
    num_token_gaps: int = 0
    token_gap_seconds: float = 0.0
    acceptance: AcceptanceTotals = AcceptanceTotals()


class ThroughputMeter:
    """How fast the engine has gone over the last second, from the differences of the totals that it reports."""

    def __init__(self, num_replicas: int, now: float) -> None:
        self.throughputs = [0.0] * num_replicas  # tokens a second, over the last second in which there were any
        self.busy = 0.0  # the share of the time with a step in flight
        self.seconds_per_token = 0.0
        self.acceptance = AcceptanceTotals()  # of drafts, over the last second in which there were tokens
        self._last = _MeterReading(now, [0] * num_replicas)

    def measure(self, update: EngineUpdate, now: float) -> None:
        old = self._last
        seconds = now - old.time
        if seconds < METER_INTERVAL_SECONDS:
            return
        new = self._last = _MeterReading(
            time=now,
            generated_tokens=[load.counts.get("generated_tokens", 0) for load in update.loads],
            busy_seconds=update.busy_seconds,
            num_token_gaps=sum(sum(load.inter_token_counts) for load in update.loads),
            token_gap_seconds=sum(load.inter_token_seconds for load in update.loads),
            acceptance=AcceptanceTotals.of(update.loads),
        )
        # A restarted engine counts from 0, so any difference may be negative.
        for replica, (before, after) in enumerate(zip(old.generated_tokens, new.generated_tokens, strict=False)):
            if after > before:
                self.throughputs[replica] = (after - before) / seconds
        acceptance = new.acceptance.since(old.acceptance)
        if acceptance.num_steps > 0 and 0 <= acceptance.num_accepted <= acceptance.num_drafts:
            self.acceptance = acceptance
        self.busy = min(1.0, max(0.0, (new.busy_seconds - old.busy_seconds) / seconds))
        num_gaps = new.num_token_gaps - old.num_token_gaps
        gap_seconds = max(0.0, new.token_gap_seconds - old.token_gap_seconds)
        self.seconds_per_token = gap_seconds / num_gaps if num_gaps > 0 else 0.0
