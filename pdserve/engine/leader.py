"""Rank 0's process, which also leads every replica, and speaks for the worker to its HTTP process and its peers."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence

import msgspec

from pdserve.doctor.link_probe.server import LinkProbeServer
from pdserve.engine.dispatch import select_cores
from pdserve.engine.executor import Executor, RankHandle
from pdserve.engine.loop import EngineLoop, Replica
from pdserve.engine.pool_sizing import size_engine
from pdserve.engine.rendezvous import RankProcess, Rendezvous
from pdserve.grammars.interface import CompiledGrammar
from pdserve.grammars.masks import GrammarManager
from pdserve.handover.control.bootstrap import BootstrapServer, ChannelHandler
from pdserve.handover.control.sessions import SessionManager
from pdserve.handover.protocol.actions import Action, CloseAction, PairAction, SendAction
from pdserve.handover.protocol.inspection import list_handovers
from pdserve.handover.protocol.messages import PROTOCOL_VERSION
from pdserve.ipc.messages import (
    CommandBatch,
    CoreCommand,
    Drain,
    EngineCommand,
    EngineReady,
    EngineUpdate,
    Fatal,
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
from pdserve.parallel.topology import Topology
from pdserve.runner import commands as o
from pdserve.runner.rank import Rank
from pdserve.system.network import advertised_host

log = logging.getLogger(__name__)

MAX_LISTED_HANDOVERS = 1000  # hand-overs
TICK_SECONDS = 0.25
FAREWELL_SECONDS = 0.2  # for the last word to reach the other nodes


class Leader:
    def __init__(self, start: StartEngine, report: Callable[[msgspec.Struct], None]) -> None:
        self._start, self._config, self._report = start, start.config, report
        self._shape, self._events = Topology.from_config(start.config), asyncio.get_running_loop()
        self._rank, self._muster = Rank(start, 0, self.notify), Rendezvous(start.config, self.notify)
        self._peers: SessionManager | None = None
        self._reported: list[ReplicaLoad] | None = None
        self._guides = GrammarManager(start.config.grammar_backend)
        self._grammar: CompiledGrammar | None = None
        self._last_request: EngineRequest | None = None  # of a batch
        self._ending, self._incarnation = False, secrets.token_hex(16)

    async def start(self, node: RankProcess, bootstrap: socket.socket | None) -> None:
        config, shape, host = self._config, self._shape, await self._muster.wait_for_ranks(node)
        members: list[RankHandle] = [self._rank, *(remote for _, remote in sorted(self._muster.remote_ranks.items()))]
        self._store = distributed.open_store(host) if shape.world_size > 1 else None
        everyone = self._everyone = Executor(members)
        sizing = size_engine(
            config, await everyone.collective_rpc_async(o.LoadModel(host, self._store.port if self._store else 0))
        )
        sizing.fingerprint["tokenizer"] = self._start.tokenizer_digest
        await everyone.collective_rpc_async(sizing.init_cache_command)
        crews = [[members[rank] for rank in shape.replica_ranks(replica)] for replica in range(shape.dp_size)]
        replicas = [Replica(sizing.make_core(), Executor(crew, len(crew) - shape.tp_size)) for crew in crews]
        self._loop = EngineLoop(
            replicas, config.page_size, self._perform, self._guides, lockstep=config.enable_dp_attention
        )
        if bootstrap is not None:
            self._peers = SessionManager(sizing, self._start.keys, self._loop, self._incarnation)
            services: dict[str, ChannelHandler] = {
                "/pair": self._peers.serve_receiver,
                "/measure": LinkProbeServer(config, self._rank).serve,
            }
            named, sizes = (
                advertised_host(config.host, config.advertise_host),
                (shape.tp_size, shape.dp_size, shape.pp_size),
            )
            hosts = (*config.allowed_hosts, config.host) if config.api_key is None else ("*",)  # as on the HTTP port
            server = BootstrapServer(named, config.heartbeat_timeout, self._start.keys, services, sizes, hosts)
            await server.start(bootstrap)
        moves_bytes = all(backend.moves_bytes for backend in self._rank.backends.values())
        if not moves_bytes:
            log.warning("the %s backend moves no state, so answers are meaningless", config.transfer_backend)
        migrates = moves_bytes and self._peers is not None and all(b.both_ways for b in self._rank.backends.values())
        fingerprint = sizing.fingerprint | {"protocol version": str(PROTOCOL_VERSION)}
        limits = sizing.vocab_size, sizing.context_length, sizing.max_request_tokens
        self._report(
            EngineReady(
                *limits, moves_bytes, sizing.max_running, migrates, self._incarnation, fingerprint, sizing.hardware_info
            )
        )
        self._tick()

    def handle_command(self, command: EngineCommand) -> None:
        match command:
            case SetVocabulary(vocabulary):
                self._guides.set_vocabulary(vocabulary)
            case CommandBatch(commands):
                self._hand_to_cores(commands)
            case SetProfiler():
                with self._loop.event():
                    self._everyone.collective_rpc(command, self._profiled)
            case ListHandovers():
                with self._loop.event() as now:
                    cores = enumerate(replica.core for replica in self._loop.replicas)
                    found = [each for at, core in cores for each in list_handovers(core.sender, core.receiver, at, now)]
                self._report(
                    HandoverList(sorted(found, key=lambda each: -each.age_seconds)[:MAX_LISTED_HANDOVERS], len(found))
                )
            case _:
                if isinstance(command, Drain):
                    self._tell_nodes(command)
                    if self._peers is not None:
                        self._peers.may_send = True
                if isinstance(command, SwitchRole) and self._peers is not None:
                    self._peers.switch_role(command.role)
                self._hand_to_cores([command])

    def _hand_to_cores(self, commands: Sequence[CoreCommand | SetGrammar]) -> None:
        """As one event."""
        prepared: list[CoreCommand] = []
        for command in commands:
            if isinstance(command, SetGrammar):
                self._guides.load(command.grammar)  # a decode worker has it by the time that the state has crossed
                self._grammar = command.grammar
                continue
            if isinstance(command, EngineRequest) and command.params.grammar_key:
                command = msgspec.structs.replace(command, grammar=self._grammar)
            if isinstance(command, EngineRequest) and command.first_in_group is not None:
                command = self._last_request = _sharing(command, self._last_request)
            prepared.append(command)
        with self._loop.event() as now:
            cores = [replica.core for replica in self._loop.replicas]
            for command in prepared:
                for core in select_cores(command, cores):
                    core.handle_command(command, now)

    def notify(self, notice: o.RankNotice) -> None:
        """From any thread."""
        if isinstance(notice, Fatal):
            self._events.call_soon_threadsafe(self._end, notice)
        elif isinstance(notice, Drain):
            self._events.call_soon_threadsafe(self._report, notice)
        elif isinstance(notice, o.LinkBroken) and self._peers is not None:
            self._peers.end_sending(notice.session, notice.reason)

    def _profiled(self, answers: list[ProfilerResult]) -> None:
        self._events.call_soon_threadsafe(self._report, max(answers, key=lambda answer: answer.failure is not None))

    def _end(self, last: Fatal | Restart) -> None:
        """The first cause counts. The HTTP process then kills this one, and its children die with it."""
        if not self._ending:
            self._ending = True
            self._tell_nodes(last)
            self._events.call_later(FAREWELL_SECONDS * (self._shape.num_nodes > 1), self._report, last)

    def _tell_nodes(self, message: Fatal | Restart | Drain) -> None:
        for rank, remote in self._muster.remote_ranks.items():
            if rank % self._shape.ranks_per_node == 0:
                remote.send(message)

    def _tick(self) -> None:
        self._reported = None  # so that an update goes out as the heartbeat
        with self._loop.event() as now:
            for replica in self._loop.replicas:
                replica.core.tick(now)
        self._events.call_later(TICK_SECONDS, self._tick)

    def _perform(self, actions: list[tuple[Replica, Action]], loads: list[ReplicaLoad]) -> None:
        outputs: list[EngineOutput] = []
        for replica, action in actions:
            if isinstance(action, TokenOutput | MigrationEvent) and (number := self._loop.replicas.index(replica)):
                outputs.append(msgspec.structs.replace(action, replica=number))
            elif isinstance(action, EngineOutput):
                outputs.append(action)
            elif isinstance(action, PairAction | SendAction | CloseAction) and self._peers is not None:
                self._peers.perform(replica, action)
        if outputs or loads != self._reported:
            remotes, now = self._muster.remote_ranks.values(), time.monotonic()
            staging = self._rank.staging_bytes + sum(remote.staging_bytes for remote in remotes)
            silence = max((now - remote.last_heard for remote in remotes), default=0.0)
            timing = (
                self._loop.oldest_step_seconds(now),
                self._loop.prefill_rate,
                self._loop.sent_by_backend,
                self._rank.kernel_seconds,
            )
            self._report(EngineUpdate(outputs, loads, staging, silence, *timing, self._loop.busy_seconds(now)))
            self._reported = loads
        if any(load.draining for load in loads) and not any(load.num_requests for load in loads):
            self._end(Restart())


def _sharing(request: EngineRequest, earlier: EngineRequest | None) -> EngineRequest:
    """The same request, with one copy of what it has in common with the one before, as those of a batch often do."""
    if earlier is None:
        return request
    prompt = earlier.prompt if earlier.prompt == request.prompt else request.prompt
    params = earlier.params if earlier.params == request.params else request.params
    return msgspec.structs.replace(request, prompt=prompt, params=params)
