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
from pdserve.errors import StartupError
from pdserve.handover.bootstrap import BootstrapServer
from pdserve.handover.channel import Channel, ChannelError
from pdserve.network import WILDCARDS, listen
from pdserve.parallel.shape import Shape
from pdserve.processes import describe_exit, die_with_parent
from pdserve.protocol import Fatal
from pdserve.rank import orders as o
from pdserve.rank.follower import JOIN_SECONDS, patience, shared_settings
from pdserve.request import Address
from pdserve.worker.crew import Remote

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """This process's rank, and how it finds the others."""

    rank: int = 0
    door: Address | None = None
    keys: tuple[bytes, ...] = ()
    listener: socket.socket | None = None  # at the door, in the leader
    children: dict[int, int] = field(default_factory=dict)  # ranks by process id, in a node's first process


def fork_ranks(config: WorkerConfig, keys: tuple[bytes, ...]) -> Node:
    """Returns in each of this node's ranks. Forked before any thread starts, they share what has been imported."""
    shape, listener, door = Shape.of(config), None, config.dist_init_addr
    if shape.ranks == 1:
        return Node()
    if shape.nodes == 1 or door is None:
        listener, keys = listen("127.0.0.1", 0, "a port for its ranks"), (secrets.token_bytes(32),)
        door = Address(*listener.getsockname())
    elif config.node_rank == 0:
        listener = listen(config.host if config.host in WILDCARDS else door.host, door.port, "--dist-init-addr")
    first, parent, children = config.node_rank * shape.per_node, os.getpid(), {}
    for rank in range(first + 1, first + shape.per_node):
        if (child := os.fork()) == 0:
            die_with_parent(parent)
            if listener is not None:
                listener.close()
            return Node(rank, door, keys)
        children[child] = rank
    return Node(first, door, keys, listener, children)


def watch_children(node: Node, notify: Callable[[Fatal], None]) -> None:
    def wait(child: int, rank: int) -> None:
        notify(Fatal(f"rank {rank} {describe_exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))}"))

    for entry in node.children.items():
        threading.Thread(target=wait, args=entry, name="rank-watch", daemon=True).start()


class Muster:
    def __init__(self, config: WorkerConfig, notify: Callable[[o.Notice], None]) -> None:
        self._config, self._shape, self._notify = config, Shape.of(config), notify
        self.remotes: dict[int, Remote] = {}
        self._complete = asyncio.Event()

    async def gather(self, node: Node) -> str:
        """Wait for every other rank, and return the address at which they reach this node."""
        if node.listener is None:
            return "127.0.0.1"
        hosts = (node.door.host,) if node.door else ()
        server = BootstrapServer(None, patience(self._config), node.keys, {"/join": self._serve}, allowed_hosts=hosts)
        await server.start(node.listener)
        if self._shape.nodes > 1:
            log.info("waiting at %s for all %d nodes", node.door, self._shape.nodes)
        try:
            await asyncio.wait_for(self._complete.wait(), JOIN_SECONDS)
        except TimeoutError:
            missing = next(rank for rank in range(1, self._shape.ranks) if rank not in self.remotes)
            raise StartupError(f"{self._name(missing)} has not joined within {JOIN_SECONDS:g} s") from None
        return self.remotes[max(self.remotes)].channel.local_host.removeprefix("::ffff:")

    async def _serve(self, channel: Channel, _: str) -> None:
        join: o.Join = await channel.receive(o.Join)
        if (problem := self._objection(join)) is not None:
            log.warning("a node cannot join: %s", problem)
            channel.send(Fatal(problem))
            return
        remote = self.remotes[join.rank] = Remote(channel)
        if len(self.remotes) == self._shape.ranks - 1:
            self._complete.set()
        try:
            await remote.listen(self._notify)
        except ChannelError as error:
            if self._complete.is_set():
                await asyncio.sleep(0.1)  # if it is a child of ours, its exit says more
                self._notify(Fatal(f"{self._name(join.rank)} is lost: {error}"))
            else:
                del self.remotes[join.rank]  # its node may yet start again

    def _objection(self, join: o.Join) -> str | None:
        for name, value in shared_settings(self._config).items():
            if (theirs := join.settings.get(name)) != value:
                return f"the nodes differ in {name} ({value} on node 0, {theirs} on the other)"
        if join.rank in self.remotes or not 0 < join.rank < self._shape.ranks:
            return f"node 0 already has {self._name(join.rank)}. Give each node its own --node-rank."
        return None

    def _name(self, rank: int) -> str:
        return f"rank {rank}" + f" on node {rank // self._shape.per_node}" * (self._shape.nodes > 1)
