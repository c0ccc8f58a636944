"""A rank in a process of its own: it joins its leader, and then passes on orders and answers."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from pdserve import __version__
from pdserve.config import WorkerConfig, spelling
from pdserve.errors import RequestError
from pdserve.handover.calling import call
from pdserve.handover.channel import Channel
from pdserve.protocol import Fatal, Leave, Ready, Restart, Start, Update
from pdserve.rank import biases
from pdserve.rank import orders as o
from pdserve.rank.rank import Rank
from pdserve.request import Address

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25
JOIN_SECONDS = 1800.0  # nodes start in any order, and each may have to fetch the model
SILENT_SECONDS = 60.0  # after which a rank counts as dead. Before that, its worker only says that it is stuck.

SHARED = ("device", "tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention", "nnodes", "transfer_backend")


@dataclass
class Home:
    """The HTTP process of the rank's own node."""

    report: Callable[[msgspec.Struct], None]
    leaving: bool = False  # it has been told to drain, and the leader has yet to hear
    ready: bool = False

    def beat(self, ready: bool) -> None:
        self.report(Ready(0, 0, 0, moves_bytes=False) if ready and not self.ready else Update([], []))
        self.ready = ready


def shared_settings(config: WorkerConfig) -> dict[str, str]:
    flags = {spelling(name): str(vars(config)[name]) for name in SHARED}
    return {"pdserve version": __version__, "role": config.role, **flags}


def patience(config: WorkerConfig) -> float:
    return max(SILENT_SECONDS, config.heartbeat_timeout)


async def follow(start: Start, number: int, leader: Address, keys: tuple[bytes, ...], home: Home) -> Fatal | Restart:
    """Until the worker ends."""
    deadline, joined, said = time.monotonic() + JOIN_SECONDS, False, False
    while True:
        try:
            async with call(leader, "/join", keys, patience(start.config)) as channel:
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
        await asyncio.sleep(BEAT_SECONDS)


async def _serve(start: Start, number: int, channel: Channel, home: Home) -> Fatal | Restart:
    events = asyncio.get_running_loop()

    def send(message: msgspec.Struct) -> None:
        events.call_soon_threadsafe(channel.send, message)

    def answer(question: int, body: o.Reply) -> None:
        send(o.Answer(question, body))

    def tick() -> None:
        send(o.Beat(rank.staging_bytes))
        home.beat(rank.prepared)
        if home.leaving:
            home.leaving = False
            send(Leave())
        events.call_later(BEAT_SECONDS, tick)

    rank = Rank(start, number, send, channel.local_host if start.config.node_rank else None)
    channel.send(o.Join(number, shared_settings(start.config)))
    tick()
    while True:
        match await channel.receive(o.ToRank):
            case Fatal() | Restart() as last:
                return last
            case Leave() as leave:
                home.report(leave)
            case o.Question(question, o.Work() as work):
                rank.order(biases.put_back(work), partial(answer, question))
            case o.Question(question, order):
                rank.order(order, partial(answer, question))
            case order:
                rank.order(order)
