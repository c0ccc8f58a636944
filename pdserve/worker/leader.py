"""Rank 0's process, which also leads every replica, and speaks for the worker to its HTTP process and its peers."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence

import msgspec

from pdserve.grammars.interface import Grammar
from pdserve.handover.actions import Action, Close, Pair, Send
from pdserve.handover.bootstrap import BootstrapServer, Service
from pdserve.handover.census import census
from pdserve.handover.messages import PROTOCOL
from pdserve.network import named_host
from pdserve.parallel import world
from pdserve.parallel.shape import Shape
from pdserve.protocol import (
    Burst,
    Command,
    Fatal,
    Follow,
    Inspect,
    Inspected,
    Learn,
    Leave,
    Load,
    Profile,
    Profiled,
    Ready,
    Restart,
    Start,
    Switch,
    ToEngine,
    Update,
)
from pdserve.rank import orders as o
from pdserve.rank.rank import Rank
from pdserve.request import Cue, News, Output, Request
from pdserve.worker.crew import Crew, Member
from pdserve.worker.dispatch import cores_for
from pdserve.worker.guides import Guides
from pdserve.worker.loop import Loop, Replica
from pdserve.worker.muster import Muster, Node
from pdserve.worker.peers import Peers
from pdserve.worker.sizing import size
from pdserve.worker.surveys import Surveys

log = logging.getLogger(__name__)

MOST_LISTED = 1000  # hand-overs
TICK_SECONDS = 0.25
FAREWELL_SECONDS = 0.2  # for the last word to reach the other nodes


class Leader:
    def __init__(self, start: Start, report: Callable[[msgspec.Struct], None]) -> None:
        self._start, self._config, self._report = start, start.config, report
        self._shape, self._events = Shape.of(start.config), asyncio.get_running_loop()
        self._rank, self._muster = Rank(start, 0, self.notify), Muster(start.config, self.notify)
        self._peers: Peers | None = None
        self._reported: list[Load] | None = None
        self._guides = Guides(start.config.grammar_backend)
        self._grammar: Grammar | None = None
        self._last_request: Request | None = None  # of a batch
        self._ending, self._incarnation = False, secrets.token_hex(16)

    async def start(self, node: Node, bootstrap: socket.socket | None) -> None:
        config, shape, host = self._config, self._shape, await self._muster.gather(node)
        members: list[Member] = [self._rank, *(remote for _, remote in sorted(self._muster.remotes.items()))]
        self._store = world.open_store(host) if shape.ranks > 1 else None
        everyone = self._everyone = Crew(members)
        sizing = size(config, await everyone.gather(o.LoadModel(host, self._store.port if self._store else 0)))
        sizing.fingerprint["tokenizer"] = self._start.tokenizer_digest
        await everyone.gather(sizing.prepare)
        crews = [[members[rank] for rank in shape.of_replica(replica)] for replica in range(shape.replicas)]
        replicas = [Replica(sizing.core(), Crew(crew, len(crew) - shape.tp_size)) for crew in crews]
        self._loop = Loop(replicas, config.page_size, self._perform, self._guides, lockstep=config.enable_dp_attention)
        if bootstrap is not None:
            self._peers = Peers(sizing, self._start.keys, self._loop, self._incarnation)
            services: dict[str, Service] = {"/pair": self._peers.send_to, "/measure": Surveys(config, self._rank).serve}
            named, sizes = named_host(config.host, config.advertise_host), (shape.tp_size, shape.replicas, shape.stages)
            hosts = (*config.allowed_hosts, config.host) if config.api_key is None else ("*",)  # as on the HTTP port
            server = BootstrapServer(named, config.heartbeat_timeout, self._start.keys, services, sizes, hosts)
            await server.start(bootstrap)
        moves_bytes = all(backend.moves_bytes for backend in self._rank.backends.values())
        if not moves_bytes:
            log.warning("the %s backend moves no state, so answers are meaningless", config.transfer_backend)
        migrates = moves_bytes and self._peers is not None and all(b.both_ways for b in self._rank.backends.values())
        fingerprint = sizing.fingerprint | {"protocol version": str(PROTOCOL)}
        limits = sizing.vocab, sizing.context, sizing.longest
        self._report(
            Ready(*limits, moves_bytes, sizing.running, migrates, self._incarnation, fingerprint, sizing.footing)
        )
        self._tick()

    def command(self, command: ToEngine) -> None:
        match command:
            case Learn(vocabulary):
                self._guides.open(vocabulary)
            case Burst(commands):
                self._hand_to_cores(commands)
            case Profile():
                with self._loop.event():
                    self._everyone.ask(command, self._profiled)
            case Inspect():
                with self._loop.event() as now:
                    cores = enumerate(replica.core for replica in self._loop.replicas)
                    found = [each for at, core in cores for each in census(core.sender, core.receiver, at, now)]
                self._report(Inspected(sorted(found, key=lambda each: -each.age_seconds)[:MOST_LISTED], len(found)))
            case _:
                if isinstance(command, Leave):
                    self._tell_nodes(command)
                    if self._peers is not None:
                        self._peers.sends = True
                if isinstance(command, Switch) and self._peers is not None:
                    self._peers.switch(command.role)
                self._hand_to_cores([command])

    def _hand_to_cores(self, commands: Sequence[Command | Follow]) -> None:
        """As one event."""
        prepared: list[Command] = []
        for command in commands:
            if isinstance(command, Follow):
                self._guides.load(command.grammar)  # a decode worker has it by the time that the state has crossed
                self._grammar = command.grammar
                continue
            if isinstance(command, Request) and command.params.grammar:
                command = msgspec.structs.replace(command, grammar=self._grammar)
            if isinstance(command, Request) and command.batch is not None:
                command = self._last_request = _sharing(command, self._last_request)
            prepared.append(command)
        with self._loop.event() as now:
            cores = [replica.core for replica in self._loop.replicas]
            for command in prepared:
                for core in cores_for(command, cores):
                    core.command(command, now)

    def notify(self, notice: o.Notice) -> None:
        """From any thread."""
        if isinstance(notice, Fatal):
            self._events.call_soon_threadsafe(self._end, notice)
        elif isinstance(notice, Leave):
            self._events.call_soon_threadsafe(self._report, notice)
        elif isinstance(notice, o.Broken) and self._peers is not None:
            self._peers.end_sending(notice.session, notice.reason)

    def _profiled(self, answers: list[Profiled]) -> None:
        self._events.call_soon_threadsafe(self._report, max(answers, key=lambda answer: answer.failure is not None))

    def _end(self, last: Fatal | Restart) -> None:
        """The first cause counts. The HTTP process then kills this one, and its children die with it."""
        if not self._ending:
            self._ending = True
            self._tell_nodes(last)
            self._events.call_later(FAREWELL_SECONDS * (self._shape.nodes > 1), self._report, last)

    def _tell_nodes(self, message: Fatal | Restart | Leave) -> None:
        for rank, remote in self._muster.remotes.items():
            if rank % self._shape.per_node == 0:
                remote.send(message)

    def _tick(self) -> None:
        self._reported = None  # so that an update goes out as the heartbeat
        with self._loop.event() as now:
            for replica in self._loop.replicas:
                replica.core.tick(now)
        self._events.call_later(TICK_SECONDS, self._tick)

    def _perform(self, actions: list[tuple[Replica, Action]], loads: list[Load]) -> None:
        outputs: list[News] = []
        for replica, action in actions:
            if isinstance(action, Output | Cue) and (number := self._loop.replicas.index(replica)):
                outputs.append(msgspec.structs.replace(action, replica=number))
            elif isinstance(action, News):
                outputs.append(action)
            elif isinstance(action, Pair | Send | Close) and self._peers is not None:
                self._peers.perform(replica, action)
        if outputs or loads != self._reported:
            remotes, now = self._muster.remotes.values(), time.monotonic()
            staging = self._rank.staging_bytes + sum(remote.staging_bytes for remote in remotes)
            silence = max((now - remote.heard for remote in remotes), default=0.0)
            timing = self._loop.stalled(now), self._loop.prefill_rate, self._loop.sent, self._rank.kernel_seconds
            self._report(Update(outputs, loads, staging, silence, *timing, self._loop.busy_seconds(now)))
            self._reported = loads
        if any(load.draining for load in loads) and not any(load.requests for load in loads):
            self._end(Restart())


def _sharing(request: Request, earlier: Request | None) -> Request:
    """The same request, with one copy of what it has in common with the one before, as those of a batch often do."""
    if earlier is None:
        return request
    prompt = earlier.prompt if earlier.prompt == request.prompt else request.prompt
    params = earlier.params if earlier.params == request.params else request.params
    return msgspec.structs.replace(request, prompt=prompt, params=params)
