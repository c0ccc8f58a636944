"""Brings a worker's ranks together: processes on this node, and the door at which all of them join the leader."""

import asyncio
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve.config import WorkerConfig
from pdserve.engine.executor import RemoteRank
from pdserve.errors import StartupError
from pdserve.handover.control.bootstrap import BootstrapServer
from pdserve.handover.control.channel import Channel, ChannelError
from pdserve.ipc.messages import Fatal
from pdserve.ipc.request import Address
from pdserve.parallel.topology import Topology
from pdserve.runner import commands as o
from pdserve.runner.follower import JOIN_SECONDS, rank_timeout, shared_settings
from pdserve.system.network import WILDCARDS, listen
from pdserve.system.processes import describe_exit, die_with_parent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankProcess:
    """This process's rank, and how it finds the others."""

    rank: int = 0
    dist_init_addr: Address | None = None
    keys: tuple[bytes, ...] = ()
    listener: socket.socket | None = None  # at the door, in the leader
    children: dict[int, int] = field(default_factory=dict)  # ranks by process id, in a node's first process


def fork_ranks(config: WorkerConfig, keys: tuple[bytes, ...]) -> RankProcess:
    """Returns in each of this node's ranks. Forked before any thread starts, they share what has been imported."""
    shape, listener, door = Topology.from_config(config), None, config.dist_init_addr
    if shape.world_size == 1:
        return RankProcess()
    if shape.num_nodes == 1 or door is None:
        listener, keys = listen("127.0.0.1", 0, "a port for its ranks"), (secrets.token_bytes(32),)
        door = Address(*listener.getsockname())
    elif config.node_rank == 0:
        listener = listen(config.host if config.host in WILDCARDS else door.host, door.port, "--dist-init-addr")
    first, parent, children = config.node_rank * shape.ranks_per_node, os.getpid(), {}
    for rank in range(first + 1, first + shape.ranks_per_node):
        if (child := os.fork()) == 0:
            die_with_parent(parent)
            if listener is not None:
                listener.close()
            return RankProcess(rank, door, keys)
        children[child] = rank
    return RankProcess(first, door, keys, listener, children)


def watch_children(node: RankProcess, notify: Callable[[Fatal], None]) -> None:
    def wait(child: int, rank: int) -> None:
        notify(Fatal(f"rank {rank} {describe_exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))}"))

    for entry in node.children.items():
        threading.Thread(target=wait, args=entry, name="rank-watch", daemon=True).start()


class Rendezvous:
    def __init__(self, config: WorkerConfig, notify: Callable[[o.RankNotice], None]) -> None:
        self._config, self._shape, self._notify = config, Topology.from_config(config), notify
        self.remote_ranks: dict[int, RemoteRank] = {}
        self._complete = asyncio.Event()

    async def wait_for_ranks(self, node: RankProcess) -> str:
        """Wait for every other rank, and return the address at which they reach this node."""
        if node.listener is None:
            return "127.0.0.1"
        hosts = (node.dist_init_addr.host,) if node.dist_init_addr else ()
        server = BootstrapServer(
            None, rank_timeout(self._config), node.keys, {"/join": self._serve}, allowed_hosts=hosts
        )
        await server.start(node.listener)
        if self._shape.num_nodes > 1:
            log.info("waiting at %s for all %d nodes", node.dist_init_addr, self._shape.num_nodes)
        try:
            await asyncio.wait_for(self._complete.wait(), JOIN_SECONDS)
        except TimeoutError:
            missing = next(rank for rank in range(1, self._shape.world_size) if rank not in self.remote_ranks)
            raise StartupError(f"{self._name(missing)} has not joined within {JOIN_SECONDS:g} s") from None
        return self.remote_ranks[max(self.remote_ranks)].channel.local_host.removeprefix("::ffff:")

    async def _serve(self, channel: Channel, _: str) -> None:
        join: o.Join = await channel.receive(o.Join)
        if (problem := self._objection(join)) is not None:
            log.warning("a node cannot join: %s", problem)
            channel.send(Fatal(problem))
            return
        remote = self.remote_ranks[join.rank] = RemoteRank(channel)
        if len(self.remote_ranks) == self._shape.world_size - 1:
            self._complete.set()
        try:
            await remote.listen(self._notify)
        except ChannelError as error:
            if self._complete.is_set():
                await asyncio.sleep(0.1)  # if it is a child of ours, its exit says more
                self._notify(Fatal(f"{self._name(join.rank)} is lost: {error}"))
            else:
                del self.remote_ranks[join.rank]  # its node may yet start again

    def _objection(self, join: o.Join) -> str | None:
        for name, value in shared_settings(self._config).items():
            if (theirs := join.settings.get(name)) != value:
                return f"the nodes differ in {name} ({value} on node 0, {theirs} on the other)"
        if join.rank in self.remote_ranks or not 0 < join.rank < self._shape.world_size:
            return f"node 0 already has {self._name(join.rank)}. Give each node its own --node-rank."
        return None

    def _name(self, rank: int) -> str:
        return f"rank {rank}" + f" on node {rank // self._shape.ranks_per_node}" * (self._shape.num_nodes > 1)
