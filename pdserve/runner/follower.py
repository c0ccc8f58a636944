"""A rank in a process of its own: it joins its leader, and then passes on orders and answers."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from pdserve import __version__
from pdserve.config import WorkerConfig, flag_name
from pdserve.errors import RequestError
from pdserve.handover.control.channel import Channel
from pdserve.handover.control.client import open_channel
from pdserve.ipc.messages import Drain, EngineReady, EngineUpdate, Fatal, Restart, StartEngine
from pdserve.ipc.request import Address
from pdserve.runner import biases
from pdserve.runner import commands as o
from pdserve.runner.rank import Rank

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
JOIN_SECONDS = 1800.0  # nodes start in any order, and each may have to fetch the model
SILENT_SECONDS = 60.0  # after which a rank counts as dead. Before that, its worker only says that it is stuck.

SHARED_FLAGS = (
    "device",
    "tp_size",
    "pp_size",
    "dp_size",
    "ep_size",
    "enable_dp_attention",
    "nnodes",
    "transfer_backend",
)


@dataclass
class LocalHttpProcess:
    """The HTTP process of the rank's own node."""

    report: Callable[[msgspec.Struct], None]
    drain_requested: bool = False  # it has been told to drain, and the leader has yet to hear
    ready: bool = False

    def heartbeat(self, ready: bool) -> None:
        self.report(EngineReady(0, 0, 0, moves_bytes=False) if ready and not self.ready else EngineUpdate([], []))
        self.ready = ready


def shared_settings(config: WorkerConfig) -> dict[str, str]:
    flags = {flag_name(name): str(vars(config)[name]) for name in SHARED_FLAGS}
    return {"pdserve version": __version__, "role": config.role, **flags}


def rank_timeout(config: WorkerConfig) -> float:
    return max(SILENT_SECONDS, config.heartbeat_timeout)


async def follow(
    start: StartEngine, number: int, leader: Address, keys: tuple[bytes, ...], home: LocalHttpProcess
) -> Fatal | Restart:
    """Until the worker ends."""
    deadline, joined, said = time.monotonic() + JOIN_SECONDS, False, False
    while True:
        try:
            async with open_channel(leader, "/join", keys, rank_timeout(start.config)) as channel:
                joined = True
                return await _serve(start, number, channel, home)
        except RequestError as error:
            if joined:
                return Fatal(f"rank {number} has lost rank 0 at {leader}: {error}")
            if error.failure.status != 503 or time.monotonic() > deadline:
                return Fatal(f"cannot join node 0 at --dist-init-addr {leader}: {error}")
            if not said:
                log.warning("waiting for node 0 at %s: %s", leader, error)
            said = True
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _serve(start: StartEngine, number: int, channel: Channel, home: LocalHttpProcess) -> Fatal | Restart:
    events = asyncio.get_running_loop()

    def send(message: msgspec.Struct) -> None:
        events.call_soon_threadsafe(channel.send, message)

    def answer(question: int, body: o.RankReply) -> None:
        send(o.RpcReply(question, body))

    def tick() -> None:
        send(o.RankHeartbeat(rank.staging_bytes))
        home.heartbeat(rank.ready)
        if home.drain_requested:
            home.drain_requested = False
            send(Drain())
        events.call_later(HEARTBEAT_SECONDS, tick)

    rank = Rank(start, number, send, channel.local_host if start.config.node_rank else None)
    channel.send(o.Join(number, shared_settings(start.config)))
    tick()
    while True:
        match await channel.receive(o.ToRank):
            case Fatal() | Restart() as last:
                return last
            case Drain() as leave:
                home.report(leave)
            case o.RpcRequest(question, o.StepInput() as work):
                rank.submit(biases.put_back(work), partial(answer, question))
            case o.RpcRequest(question, order):
                rank.submit(order, partial(answer, question))
            case order:
                rank.submit(order)
