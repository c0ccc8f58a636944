"""The engine process of rank 0. It starts the engine, and does its I/O with the HTTP process and with other workers."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence

import msgspec

from pdserve.doctor.link_probe.server import LinkProbeServer
from pdserve.engine.core import select_cores
from pdserve.engine.executor import Executor, RankHandle
from pdserve.engine.grammar_manager import GrammarManager
from pdserve.engine.loop import EngineLoop, Replica
from pdserve.engine.pool_sizing import EngineSizing, size_engine
from pdserve.engine.rendezvous import RankProcess, Rendezvous
from pdserve.grammars.interface import CompiledGrammar
from pdserve.handover.control.bootstrap import BootstrapServer, ChannelHandler
from pdserve.handover.control.sessions import SessionManager
from pdserve.handover.data.commands import LinkBroken
from pdserve.handover.protocol.actions import Action, CloseAction, PairAction, SendAction
from pdserve.handover.protocol.inspection import list_handovers
from pdserve.handover.protocol.messages import PROTOCOL_VERSION
from pdserve.ipc.messages import (
    CommandBatch,
    CoreCommand,
    Drain,
    EngineCommand,
    EngineInfo,
    EngineUpdate,
    Fatal,
    HandoverInfo,
    HandoverList,
    ListHandovers,
    ProfilerResult,
    ReplicaLoad,
    Restart,
    SetGrammar,
    SetProfiler,
    SetVocabulary,
    StartEngine,
    SwitchRole,
)
from pdserve.ipc.request import EngineOutput, EngineRequest, MigrationEvent, TokenOutput
from pdserve.parallel import distributed
from pdserve.runner.commands import LoadModel, RankNotice
from pdserve.runner.rank import Rank
from pdserve.system.network import advertised_host
from pdserve.system.topology import Topology

log = logging.getLogger(__name__)

MAX_LISTED_HANDOVERS = 1000
TICK_SECONDS = 0.25
FAREWELL_SECONDS = 0.2  # for the last message to reach the other nodes


class Leader:
    """Leads every replica of a worker. Commands come in at `handle_command`, and outputs go out in `_perform`.

    It runs on the event loop. Only `notify` may be called from other threads.
    """

    def __init__(self, start: StartEngine, report: Callable[[msgspec.Struct], None]) -> None:
        """`report` sends a message to the HTTP process."""
        self._start = start
        self._config = start.config
        self._report = report
        self._topology = Topology.from_config(start.config)
        self._event_loop = asyncio.get_running_loop()
        self._own_rank = Rank(start, 0, self.notify)
        self._rendezvous = Rendezvous(start.config, self.notify)
        self._grammars = GrammarManager(start.config.grammar_backend)
        self._incarnation = secrets.token_hex(16)
        self._sessions: SessionManager | None = None  # unless the worker hands nothing over
        self._reported_loads: list[ReplicaLoad] | None = None
        self._current_grammar: CompiledGrammar | None = None  # of the last `SetGrammar`
        self._last_grouped_request: EngineRequest | None = None
        self._ending = False

    # Commands from the HTTP process.

    def handle_command(self, command: EngineCommand) -> None:
        match command:
            case CommandBatch(commands):
                self._send_to_cores(commands)
            case SetVocabulary(vocabulary):
                self._grammars.set_vocabulary(vocabulary)
            case SetProfiler():
                with self._loop.event():
                    self._all_ranks.collective_rpc(command, self._on_profiler_results)
            case ListHandovers():
                self._report(self._list_handovers())
            case Drain():
                self._tell_other_nodes(command)
                if self._sessions is not None:
                    self._sessions.may_send = True  # to migrate its running requests
                self._send_to_cores([command])
            case SwitchRole(role):
                if self._sessions is not None:
                    self._sessions.switch_role(role)
                self._send_to_cores([command])
            case _:
                self._send_to_cores([command])

    def _send_to_cores(self, commands: Sequence[CoreCommand | SetGrammar]) -> None:
        """Gives commands to the replicas that they are for, as one event. All else is done first, outside the lock."""
        prepared: list[CoreCommand] = []
        for command in commands:
            if isinstance(command, SetGrammar):
                self._grammars.load(command.grammar)  # a decode worker has it by the time that the state has crossed
                self._current_grammar = command.grammar
            elif isinstance(command, EngineRequest):
                prepared.append(self._prepare_request(command))
            else:
                prepared.append(command)
        with self._loop.event() as now:
            cores = [replica.core for replica in self._loop.replicas]
            for command in prepared:
                for core in select_cores(command, cores):
                    core.handle_command(command, now)

    def _prepare_request(self, request: EngineRequest) -> EngineRequest:
        """Attaches its grammar, which came apart, and shares what it has in common with its request group."""
        if request.params.grammar_key:
            request = msgspec.structs.replace(request, grammar=self._current_grammar)
        if request.first_in_group is not None:
            request = self._last_grouped_request = _share_equal_parts(request, self._last_grouped_request)
        return request

    def _list_handovers(self) -> HandoverList:
        handovers: list[HandoverInfo] = []
        with self._loop.event() as now:
            for index, replica in enumerate(self._loop.replicas):
                handovers += list_handovers(replica.core.sender, replica.core.receiver, index, now)
        handovers.sort(key=lambda handover: -handover.age_seconds)
        return HandoverList(oldest=handovers[:MAX_LISTED_HANDOVERS], total=len(handovers))

    def _on_profiler_results(self, results: list[ProfilerResult]) -> None:
        first_failed = next((result for result in results if result.failure is not None), results[0])
        self._event_loop.call_soon_threadsafe(self._report, first_failed)

    # Outputs.

    def _perform(self, actions: list[tuple[Replica, Action]], loads: list[ReplicaLoad]) -> None:
        """Does the cores' I/O: hand-over messages go to other workers, and outputs to the HTTP process."""
        outputs: list[EngineOutput] = []
        for replica, action in actions:
            if isinstance(action, TokenOutput | MigrationEvent):
                index = self._loop.replicas.index(replica)  # a core does not know its own, and leaves it at 0
                outputs.append(msgspec.structs.replace(action, replica=index) if index else action)
            elif isinstance(action, EngineOutput):
                outputs.append(action)
            elif isinstance(action, PairAction | SendAction | CloseAction) and self._sessions is not None:
                self._sessions.perform(replica, action)
        if outputs or loads != self._reported_loads:
            self._report(self._make_update(outputs, loads))
            self._reported_loads = loads
        if any(load.restart_pending for load in loads) and not any(load.num_requests for load in loads):
            self._end(Restart())

    def _make_update(self, outputs: list[EngineOutput], loads: list[ReplicaLoad]) -> EngineUpdate:
        now = time.monotonic()
        remote_ranks = self._rendezvous.remote_ranks.values()
        return EngineUpdate(
            outputs=outputs,
            loads=loads,
            staging_bytes=self._own_rank.staging_bytes + sum(rank.staging_bytes for rank in remote_ranks),
            rank_silence_seconds=max((now - rank.last_heard for rank in remote_ranks), default=0.0),
            oldest_step_seconds=self._loop.oldest_step_seconds(now),
            prefill_rate=self._loop.prefill_rate,
            sent_by_backend=self._loop.sent_by_backend,
            kernel_seconds=self._own_rank.kernel_seconds,
            busy_seconds=self._loop.busy_seconds(now),
        )

    def _tick(self) -> None:
        """Runs the cores' timers, a few times a second."""
        self._reported_loads = None  # so that an update goes out as the heartbeat
        with self._loop.event() as now:
            for replica in self._loop.replicas:
                replica.core.tick(now)
        self._event_loop.call_later(TICK_SECONDS, self._tick)

    # Start and end.

    async def start(self, process: RankProcess, bootstrap: socket.socket | None) -> None:
        """Has all ranks load the model and allocate their pools, starts the loop, and reports `EngineInfo`."""
        host = await self._rendezvous.wait_for_ranks(process)
        remote_ranks = self._rendezvous.remote_ranks
        ranks: list[RankHandle] = [self._own_rank, *(remote_ranks[number] for number in sorted(remote_ranks))]
        self._all_ranks = Executor(ranks)
        self._store = distributed.open_store(host) if self._topology.world_size > 1 else None

        shards = await self._all_ranks.collective_rpc_async(LoadModel(host, self._store.port if self._store else 0))
        sizing = size_engine(self._config, shards)
        sizing.fingerprint["tokenizer"] = self._start.tokenizer_digest
        await self._all_ranks.collective_rpc_async(sizing.init_cache_command)

        replicas = []
        for index in range(self._topology.dp_size):
            own_ranks = [ranks[number] for number in self._topology.replica_ranks(index)]
            executor = Executor(own_ranks, sampler_index=len(own_ranks) - self._topology.tp_size)
            replicas.append(Replica(sizing.make_core(), executor))
        self._loop = EngineLoop(replicas, self._perform, self._grammars, lockstep=self._config.enable_dp_attention)
        if bootstrap is not None:
            await self._start_bootstrap_server(bootstrap, sizing)
        self._report_ready(sizing)
        self._tick()

    async def _start_bootstrap_server(self, listener: socket.socket, sizing: EngineSizing) -> None:
        """Lets other workers pair with this one, and `pdserve doctor` probe its links."""
        config = self._config
        self._sessions = SessionManager(sizing, self._start.keys, self._loop, self._incarnation)
        handlers: dict[str, ChannelHandler] = {
            "/pair": self._sessions.serve_receiver,
            "/measure": LinkProbeServer(config, self._own_rank).serve,
        }
        host = advertised_host(config.host, config.advertise_host)
        sizes = self._topology.tp_size, self._topology.dp_size, self._topology.pp_size
        allowed_hosts = (*config.allowed_hosts, config.host) if config.api_key is None else ("*",)  # as for HTTP
        server = BootstrapServer(host, config.heartbeat_timeout, self._start.keys, handlers, sizes, allowed_hosts)
        await server.start(listener)

    def _report_ready(self, sizing: EngineSizing) -> None:
        backends = self._own_rank.backends.values()
        transfers_kv = all(backend.moves_bytes for backend in backends)
        if not transfers_kv:
            log.warning("the %s backend moves no state, so answers are meaningless", self._config.transfer_backend)
        self._report(
            EngineInfo(
                vocab_size=sizing.vocab_size,
                context_length=sizing.context_length,
                max_request_tokens=sizing.max_request_tokens,
                transfers_kv=transfers_kv,
                max_running=sizing.max_running,
                can_migrate=transfers_kv and self._sessions is not None and all(each.both_ways for each in backends),
                incarnation=self._incarnation,
                fingerprint=sizing.fingerprint | {"protocol version": str(PROTOCOL_VERSION)},
                hardware_info=sizing.hardware_info,
                max_drafts=0 if sizing.speculation is None else sizing.speculation.max_drafts,
            )
        )

    def notify(self, notice: RankNotice) -> None:
        """Handles what a rank reports unasked. From any thread."""
        if isinstance(notice, Fatal):
            self._event_loop.call_soon_threadsafe(self._end, notice)
        elif isinstance(notice, Drain):
            self._event_loop.call_soon_threadsafe(self._report, notice)
        elif isinstance(notice, LinkBroken) and self._sessions is not None:
            self._sessions.end_sending(notice.session, notice.reason)

    def _end(self, cause: Fatal | Restart) -> None:
        """Reports the first cause to end the engine. The HTTP process then kills this one, and its children die too."""
        if self._ending:
            return
        self._ending = True
        self._tell_other_nodes(cause)
        delay = FAREWELL_SECONDS if self._topology.num_nodes > 1 else 0.0
        self._event_loop.call_later(delay, self._report, cause)

    def _tell_other_nodes(self, message: Fatal | Restart | Drain) -> None:
        """Sends a message to each other node's first rank, which passes it to that node's HTTP process."""
        for number, rank in self._rendezvous.remote_ranks.items():
            if number % self._topology.ranks_per_node == 0:
                rank.send(message)


def _share_equal_parts(request: EngineRequest, earlier: EngineRequest | None) -> EngineRequest:
    """The same request, with the earlier one's prompt and parameters where they are equal, so that one copy is kept."""
    if earlier is None:
        return request
    prompt = earlier.prompt if earlier.prompt == request.prompt else request.prompt
    params = earlier.params if earlier.params == request.params else request.params
    return msgspec.structs.replace(request, prompt=prompt, params=params)
