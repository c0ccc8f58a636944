"""Brings a worker's ranks together: forks those of this node, and waits for all to join the leader."""

import asyncio
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from pdserve.config import Address, WorkerConfig
from pdserve.engine.executor import RemoteRank
from pdserve.errors import StartupError
from pdserve.handover.control.bootstrap import BootstrapServer
from pdserve.handover.control.channel import Channel, ChannelError
from pdserve.ipc.messages import Fatal
from pdserve.runner.commands import Join, RankNotice
from pdserve.runner.follower import JOIN_SECONDS, rank_timeout, shared_settings
from pdserve.system.network import WILDCARDS, listen
from pdserve.system.processes import describe_exit, die_with_parent
from pdserve.system.topology import Topology

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankProcess:
    """This process's rank, and how it finds the others."""

    rank: int = 0
    dist_init_addr: Address | None = None  # where ranks join the leader
    keys: tuple[bytes, ...] = ()  # that they prove there
    listener: socket.socket | None = None  # on that address, in the leader
    children: dict[int, int] = field(default_factory=dict)  # ranks by process id, in a node's first process


def fork_ranks(config: WorkerConfig, keys: tuple[bytes, ...]) -> RankProcess:
    """Forks this node's ranks, and returns in each. Forked before any thread starts, they share all imports."""
    topology = Topology.from_config(config)
    if topology.world_size == 1:
        return RankProcess()

    address = config.dist_init_addr
    listener = None
    if topology.num_nodes == 1 or address is None:
        # All ranks are children of this process, so they meet on loopback, with a key that nobody else has.
        listener = listen("127.0.0.1", 0, "a port for its ranks")
        address = Address(*listener.getsockname())
        keys = (secrets.token_bytes(32),)
    elif config.node_rank == 0:
        listener = listen(config.host if config.host in WILDCARDS else address.host, address.port, "--dist-init-addr")

    first_rank = config.node_rank * topology.ranks_per_node
    parent_pid = os.getpid()
    children = {}
    for rank in range(first_rank + 1, first_rank + topology.ranks_per_node):
        child_pid = os.fork()
        if child_pid == 0:
            die_with_parent(parent_pid)
            if listener is not None:
                listener.close()
            return RankProcess(rank, address, keys)
        children[child_pid] = rank
    return RankProcess(first_rank, address, keys, listener, children)


def watch_children(process: RankProcess, notify: Callable[[Fatal], None]) -> None:
    """Reports the exit of any forked rank, from a thread that waits for it."""

    def wait(pid: int, rank: int) -> None:
        _, status = os.waitpid(pid, 0)
        notify(Fatal(f"rank {rank} {describe_exit(os.waitstatus_to_exitcode(status))}"))

    for pid, rank in process.children.items():
        threading.Thread(target=wait, args=(pid, rank), name="rank-watch", daemon=True).start()


class Rendezvous:
    """The leader's server that other ranks join. It then holds each one's channel for as long as the worker lives."""

    def __init__(self, config: WorkerConfig, notify: Callable[[RankNotice], None]) -> None:
        self._config = config
        self._topology = Topology.from_config(config)
        self._notify = notify
        self._all_joined = asyncio.Event()
        self.remote_ranks: dict[int, RemoteRank] = {}

    async def wait_for_ranks(self, process: RankProcess) -> str:
        """Waits for every other rank, and returns the address at which they reach this node."""
        if process.listener is None:
            return "127.0.0.1"
        hosts = (process.dist_init_addr.host,) if process.dist_init_addr else ()
        timeout = rank_timeout(self._config)
        server = BootstrapServer(None, timeout, process.keys, {"/join": self._serve}, allowed_hosts=hosts)
        await server.start(process.listener)
        if self._topology.num_nodes > 1:
            log.info("waiting at %s for all %d nodes", process.dist_init_addr, self._topology.num_nodes)
        try:
            await asyncio.wait_for(self._all_joined.wait(), JOIN_SECONDS)
        except TimeoutError:
            missing = next(rank for rank in range(1, self._topology.world_size) if rank not in self.remote_ranks)
            raise StartupError(f"{self._describe(missing)} has not joined within {JOIN_SECONDS:g} s") from None
        last_rank = self.remote_ranks[max(self.remote_ranks)]  # on another node, if there is one
        return last_rank.channel.local_host.removeprefix("::ffff:")

    async def _serve(self, channel: Channel, _: str) -> None:
        """Admits one rank, and listens to it until it is lost."""
        join: Join = await channel.receive(Join)
        refusal = self._refusal(join)
        if refusal is not None:
            log.warning("a node cannot join: %s", refusal)
            channel.send(Fatal(refusal))
            return
        remote = self.remote_ranks[join.rank] = RemoteRank(channel)
        if len(self.remote_ranks) == self._topology.world_size - 1:
            self._all_joined.set()
        try:
            await remote.listen(self._notify)
        except ChannelError as error:
            if self._all_joined.is_set():
                await asyncio.sleep(0.1)  # if it is a child of ours, its exit says more
                self._notify(Fatal(f"{self._describe(join.rank)} is lost: {error}"))
            else:
                del self.remote_ranks[join.rank]  # its node may yet start again

    def _refusal(self, join: Join) -> str | None:
        """Why a rank cannot join, if there is a reason."""
        for name, ours in shared_settings(self._config).items():
            theirs = join.settings.get(name)
            if theirs != ours:
                return f"the nodes differ in {name} ({ours} on node 0, {theirs} on the other)"
        if join.rank in self.remote_ranks or not 0 < join.rank < self._topology.world_size:
            return f"node 0 already has {self._describe(join.rank)}. Give each node its own --node-rank."
        return None

    def _describe(self, rank: int) -> str:
        if self._topology.num_nodes == 1:
            return f"rank {rank}"
        return f"rank {rank} on node {rank // self._topology.ranks_per_node}"
